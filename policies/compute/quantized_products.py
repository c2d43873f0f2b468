"""The two passes of each kind of quantized matmul."""

import dataclasses
import math
from collections.abc import Callable, Collection
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from policies.compute import layout
from policies.compute.recipes.base import GRADIENT, LEFT, RIGHT, Recipe, scaled
from policies.numerics import Axes, Quantized, hadamard
from policies.tracing import Equation, calls, interpreter

# By default an H100 sums fp8 products in a short accumulator. That suits only the forward pass,
# since a weight's gradient sums over every token.
FULL_ACCUMULATION = (jax.lax.Precision.HIGHEST,) * 2


@dataclasses.dataclass
class Product:
    """The two passes of one kind of matmul.

    Attributes:
      dtype: the dtype of the operands before they are quantized, and of all results.
      weights: the sides whose operands are weights.
      specs: the operands' shardings, which may differ from those that they were traced with.
      is_frozen: whether the right operand comes in a frozen format, and not as an array.
    """

    recipe: Recipe
    eqn: Equation
    dtype: Any
    weights: Collection[int]
    specs: list[jax.P]
    is_frozen: bool
    forward: ClassVar[Callable[..., jax.Array]]
    backward: ClassVar[Callable[..., list[jax.Array]]]

    @staticmethod
    def takes(recipe: Recipe) -> bool:
        """Whether this kind can run under `recipe`. Most have no rows or blocks to scale."""
        return not recipe.depends_on_axes

    @property
    def contracted(self) -> tuple[Any, Any, Any]:
        """The contracted axes of left, right and gradient, in the first matmul that reads each."""
        return (), (), ()

    def quantize(
        self, tensor: int, x: jax.Array, past: jax.Array, axes: Axes | None = None
    ) -> Quantized:
        """Quantizes `x` for a sum over `axes`; by default, for the first matmul that reads it."""
        first = self.contracted[tensor]
        if axes is None:
            x, axes = self._rotated(tensor, x), first
        if tensor in self.weights and self.recipe.square_weight_blocks:
            across = self._free(tensor) if axes == first else first
            return self.recipe.quantizer(tensor).in_squares(x, axes, across)
        return self.recipe.quantize(tensor, x, axes, past)

    def wide(self, *inputs: Any) -> jax.Array:
        """The result without quantizing."""
        return self.bind(list(inputs), self.dtype, self.wide_precision)

    @property
    def wide_precision(self) -> Any:
        """By default, accelerators round float32 operands to bfloat16 or TF32."""
        return FULL_ACCUMULATION if self.dtype == jnp.float32 else None

    def cleared(self, tensor: int, x: jax.Array, *groups: jax.Array) -> jax.Array:
        """`x`, with zeros where the matmul doesn't read it, so that those places set no scale."""
        return x

    def measure(self, tensor: int, x: jax.Array, past: jax.Array, rates: bool) -> jax.Array:
        """The `stats.FIGURES` of `x`. Without `rates`, all but its maximum are 0."""
        x = self._rotated(tensor, x)
        peak = jnp.max(jnp.abs(x), initial=0).astype(jnp.float32)
        shares = self.recipe.rates(tensor, x, self.contracted[tensor], past) if rates else [0, 0]
        return jnp.stack([peak, *map(jnp.float32, shares)])

    def bind(self, inputs: list[jax.Array], dtype: DTypeLike, precision: Any = None) -> jax.Array:
        """Runs the equation on `inputs`, with a result of `dtype`."""
        options = {"precision": precision, "preferred_element_type": jnp.dtype(dtype)}
        return interpreter.bind(self.eqn, inputs, **options)[0]

    def _free(self, side: int) -> tuple[int, ...]:
        """The axes of an operand that the backward pass sums over."""
        return ()

    def _rotated(self, tensor: int, x: jax.Array) -> jax.Array:
        """An operand after the forward pass's rotation."""
        if tensor == GRADIENT:
            return x
        return _rotated(x, self.contracted[tensor], self.recipe.forward_rotation, tensor)

    def _has_wide_gradient(self, side: int) -> bool:
        is_spared = side in self.weights and not self.recipe.narrows_weight_gradient
        return is_spared and self.recipe.depends_on_axes and not self.is_frozen

    def _widened(self, saved: Any) -> Any:
        return saved.dequantize().astype(self.dtype) if isinstance(saved, Quantized) else saved

    def _scale(self, total: jax.Array, a: Quantized, b: Quantized) -> jax.Array:
        """A product of elements, times their tensors' scales."""
        if self.recipe.propagates:
            return total.astype(self.dtype)
        return (total.astype(jnp.float32) * a.scale * b.scale).astype(self.dtype)


class Dot(Product):
    @staticmethod
    def takes(recipe: Recipe) -> bool:
        return True

    @property
    def contracted(self) -> tuple[Any, Any, Any]:
        left, right = self.eqn.params["dimension_numbers"][0]
        return left, right, self._result_axes(1)

    def forward(self, left: Quantized, right: Quantized) -> jax.Array:
        numbers, sharding = self.eqn.params["dimension_numbers"], self.eqn.params["out_sharding"]
        return self.recipe.dot(left, right, numbers, sharding).astype(self.dtype)

    def backward(self, saved: Any, gradient: jax.Array, past: jax.Array) -> list[jax.Array]:
        contracted, batch = self.eqn.params["dimension_numbers"]
        shared = None if self.recipe.depends_on_axes else self._for_both_sums(gradient, past)
        grads = []
        for side, other in ((0, 1), (1, 0)):
            axes = (self._result_axes(other), self._free(other))
            numbers = (axes, (tuple(range(len(batch[side]))), batch[other]))
            # The result has the batch axes, this side's free axes, and then the axes that the
            # forward pass contracted, in the order that the other operand has them.
            summed = [contracted[side][i] for i in np.argsort(contracted[other])]
            order = [*batch[side], *self._free(side), *summed]
            place = self._placement(side, order)
            if self._has_wide_gradient(side):
                wide, precision = self._widened(saved[other]), self.wide_precision
                grad = jax.lax.dot_general(gradient, wide, numbers, precision, out_sharding=place)
            elif self.recipe.reuses_operands:
                grad = self._with_reused(saved, other, gradient, past, numbers, place)
            elif shared is None:
                grad = self._quantized_again(saved, other, gradient, past, numbers, place)
            else:
                grad = self.recipe.dot(shared, saved[other], numbers, place, FULL_ACCUMULATION)
            grads.append(jnp.transpose(grad.astype(self.dtype), np.argsort(order).tolist()))
        return grads

    def _for_both_sums(self, gradient: jax.Array, past: jax.Array) -> Quantized:
        """Quantizes the gradient once, for both matmuls of the backward pass."""
        axes = None
        # Integer codes must be small enough that the longer of the two sums can't overflow.
        if self.recipe.quantizer(GRADIENT).is_integer:
            axes = max(map(self._result_axes, (0, 1)), key=lambda axes: _count(gradient, axes))
        narrow = self.quantize(GRADIENT, gradient, past, axes)
        return narrow.replace(data=layout.keep_rows(narrow.data))

    def _quantized_again(
        self, saved: Any, side: int, gradient: jax.Array, past: Any, numbers: Any, place: Any
    ) -> jax.Array:
        """The gradient times the operand on `side`, both quantized along the axes of this sum."""
        block = self.recipe.weight_gradient_rotation if 1 - side in self.weights else 1
        first, second = numbers[0]
        narrow = self.quantize(GRADIENT, _rotated(gradient, first, block, LEFT), past, first)
        partner = self.quantize(side, _rotated(saved[side], second, block, RIGHT), past, second)
        return self.recipe.dot(narrow, partner, numbers, place, FULL_ACCUMULATION)

    def _with_reused(
        self, saved: Any, side: int, gradient: jax.Array, past: Any, numbers: Any, place: Any
    ) -> jax.Array:
        """The gradient times the operand on `side`, whose scales now lie along the summed axes."""
        operand = saved[side]
        gradient = scaled(gradient, operand.scale, side, self.eqn.params["dimension_numbers"])
        narrow = self.quantize(GRADIENT, gradient, past, numbers[0][0])
        bare = operand.replace(scale=jnp.float32(1))
        return self.recipe.dot(narrow, bare, numbers, place, FULL_ACCUMULATION)

    def _placement(self, side: int, order: list[int]) -> Any:
        if not jax.sharding.get_abstract_mesh().explicit_axes:
            return None
        return jax.P(*(self.specs[side][axis] for axis in order))

    def _free(self, side: int) -> tuple[int, ...]:
        contracted, batch = self.eqn.params["dimension_numbers"]
        used = (*contracted[side], *batch[side])
        return tuple(axis for axis in range(self.eqn.invars[side].aval.ndim) if axis not in used)

    def _result_axes(self, side: int) -> tuple[int, ...]:
        """Where an operand's free axes lie in the result."""
        first = len(self.eqn.params["dimension_numbers"][1][0]) + side * len(self._free(0))
        return tuple(range(first, first + len(self._free(side))))


class Convolution(Product):
    """XLA convolves operands of one dtype only, so the backward pass widens its fp8 values."""

    def forward(self, left: Quantized, right: Quantized) -> jax.Array:
        dtype = self.dtype if self.recipe.propagates else jnp.float32
        return self._scale(self.bind([left.data, right.data], dtype), left, right)

    def backward(self, saved: Any, gradient: jax.Array, past: jax.Array) -> list[jax.Array]:
        narrow = self.quantize(GRADIENT, gradient, past)
        dtype = self.dtype if self.recipe.propagates else jnp.bfloat16
        left, right, gradient = (q.data.astype(dtype) for q in (*saved, narrow))
        grads = jax.vjp(lambda a, b: self.bind([a, b], dtype), left, right)[1](gradient)
        return [self._scale(g, narrow, other) for g, other in zip(grads, saved[::-1], strict=True)]


class Ragged(Product):
    """A `ragged_dot_general` that `grouped` doesn't adopt. All its groups share one scale."""

    def forward(self, left: Quantized, right: Quantized, sizes: jax.Array) -> jax.Array:
        return self._scale(self.bind([left.data, right.data, sizes], jnp.float32), left, right)

    def backward(
        self, saved: Any, gradient: jax.Array, past: jax.Array, sizes: jax.Array
    ) -> list[jax.Array]:
        def pull(left: jax.Array, right: jax.Array, gradient: jax.Array, sizes: jax.Array) -> Any:
            def product(left: jax.Array, right: jax.Array) -> jax.Array:
                return self.bind([left, right, sizes], jnp.float32, FULL_ACCUMULATION)

            (for_left,) = jax.linear_transpose(lambda x: product(x, right), left)(gradient)
            (for_right,) = jax.linear_transpose(lambda x: product(left, x), right)(gradient)
            return for_left, for_right

        # We let JAX derive the two transposed matmuls for float32, and run them on fp8 elements.
        narrow = self.quantize(GRADIENT, gradient, past)
        data = [q.data for q in (*saved, narrow)]
        jaxpr = jax.make_jaxpr(pull)(*map(calls.as_float32, data), sizes)
        grads = interpreter.evaluate(interpreter.Rules(), jaxpr, [*data, sizes])
        return [self._scale(g, narrow, other) for g, other in zip(grads, saved[::-1], strict=True)]


def _rotated(x: jax.Array, axes: Axes, block: int, side: int) -> jax.Array:
    """`x`, rotated along the last of those `axes` that take the largest blocks."""
    if block == 1 or not axes:
        return x
    axis = max(reversed(axes), key=lambda axis: hadamard.block_for(x.shape[axis], block))
    return hadamard.rotated(x, axis, block, side)


def _count(x: jax.Array, axes: Axes) -> int:
    return math.prod(x.shape[axis] for axis in axes)
