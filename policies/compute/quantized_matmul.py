"""A matmul or a convolution on quantized operands, in both passes. A `Recipe` scales them."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from policies.compute.recipes.base import GRADIENT, LEFT, RIGHT, Recipe
from policies.errors import PolicyError
from policies.numerics import Axes, Quantized
from policies.spec import RECIPES, Fp8
from policies.tracing import Equation, interpreter


def matmul(
    settings: Fp8,
    eqn: Equation,
    left: jax.Array,
    right: jax.Array,
    row: jax.Array | None,
    rates: bool,
) -> jax.Array:
    """Runs `eqn` quantized, in both passes. `row` is the matmul's row of `StatsTable.table`."""
    name, recipe = eqn.primitive.name, RECIPES[settings.scaling](settings)
    if name != "dot_general" and (name != "conv_general_dilated" or recipe.depends_on_axes):
        raise PolicyError(
            f"{name} at {interpreter.user_line(eqn)} can't run under {settings}; "
            "scale by tensor if it is a convolution, or give it an Override with fp8=None"
        )
    product = (_Dot if name == "dot_general" else _Convolution)(recipe, eqn, left.dtype)

    def past(tensor: int, row: jax.Array | None) -> Any:
        return 0.0 if row is None else row[tensor, 0]

    def measure(tensor: int, x: jax.Array, row: jax.Array | None) -> Any:
        if row is None:
            return None
        peak = jnp.max(jnp.abs(x), initial=0).astype(jnp.float32)
        axes = product.contracted[tensor]
        shares = recipe.rates(tensor, x, axes, row[tensor, 0]) if rates else [0, 0]
        return jnp.stack([peak, *map(jnp.float32, shares)])

    @jax.custom_vjp
    def run(left: jax.Array, right: jax.Array, row: jax.Array) -> jax.Array:
        return forward(left, right, row)[0]

    def forward(left: jax.Array, right: jax.Array, row: jax.Array) -> Any:
        operands = [product.quantize(i, x, past(i, row)) for i, x in enumerate((left, right))]
        saved = (left, right) if recipe.depends_on_axes else operands
        stats = [measure(LEFT, left, row), measure(RIGHT, right, row)]
        return product.forward(*operands), (saved, row, stats)

    def backward(residuals: Any, gradient: jax.Array) -> Any:
        saved, row, stats = residuals
        grads = product.backward(saved, gradient, past(GRADIENT, row))
        stats = [*stats, measure(GRADIENT, gradient, row)]
        return *grads, None if row is None else jnp.stack(stats)

    run.defvjp(forward, backward)
    return run(left, right, row)


@dataclasses.dataclass
class _Product:
    recipe: Recipe
    eqn: Equation
    dtype: Any  # of the operands before they are quantized, and of all results

    @property
    def contracted(self) -> tuple[Any, Any, Any]:
        """The contracted axes of left, right and gradient, in the first matmul that reads each."""
        return (), (), ()

    def quantize(
        self, tensor: int, x: jax.Array, past: jax.Array, axes: Axes | None = None
    ) -> Quantized:
        axes = self.contracted[tensor] if axes is None else axes
        return self.recipe.quantize(tensor, x, axes, past)


class _Dot(_Product):
    @property
    def contracted(self) -> tuple[Any, Any, Any]:
        left, right = self.eqn.params["dimension_numbers"][0]
        return left, right, self._result_axes(1)

    def forward(self, left: Quantized, right: Quantized) -> jax.Array:
        numbers, sharding = self.eqn.params["dimension_numbers"], self.eqn.params["out_sharding"]
        return self.recipe.dot(left, right, numbers, sharding).astype(self.dtype)

    def backward(self, saved: Any, gradient: jax.Array, past: jax.Array) -> list[jax.Array]:
        contracted, batch = self.eqn.params["dimension_numbers"]
        anew = self.recipe.depends_on_axes
        shared = None if anew else self.quantize(GRADIENT, gradient, past)
        grads = []
        for side, other in ((0, 1), (1, 0)):
            axes = (self._result_axes(other), self._free(other))
            narrow = shared or self.quantize(GRADIENT, gradient, past, axes[0])
            partner = self.quantize(other, saved[other], past, axes[1]) if anew else saved[other]
            numbers = (axes, (tuple(range(len(batch[side]))), batch[other]))
            # The gradient's axes are: batch, this side's free, contracted in the other's order.
            summed = [contracted[side][i] for i in np.argsort(contracted[other])]
            order = [*batch[side], *self._free(side), *summed]
            grad = self.recipe.dot(narrow, partner, numbers, self._placement(side, order))
            grads.append(jnp.transpose(grad.astype(self.dtype), np.argsort(order).tolist()))
        return grads

    def _placement(self, side: int, order: list[int]) -> Any:
        if not jax.sharding.get_abstract_mesh().explicit_axes:
            return None
        return jax.P(*(self.eqn.invars[side].aval.sharding.spec[axis] for axis in order))

    def _free(self, side: int) -> tuple[int, ...]:
        contracted, batch = self.eqn.params["dimension_numbers"]
        used = (*contracted[side], *batch[side])
        return tuple(axis for axis in range(self.eqn.invars[side].aval.ndim) if axis not in used)

    def _result_axes(self, side: int) -> tuple[int, ...]:
        """Where an operand's free axes lie in the result."""
        first = len(self.eqn.params["dimension_numbers"][1][0]) + side * len(self._free(0))
        return tuple(range(first, first + len(self._free(side))))


class _Convolution(_Product):
    """XLA convolves operands of one dtype only, so the backward pass widens its fp8 values."""

    def forward(self, left: Quantized, right: Quantized) -> jax.Array:
        return self._scale(self._run(left.data, right.data), left, right)

    def backward(self, saved: Any, gradient: jax.Array, past: jax.Array) -> list[jax.Array]:
        narrow = self.quantize(GRADIENT, gradient, past)
        dtype = self.dtype if self.recipe.propagates else jnp.bfloat16
        left, right, gradient = (q.data.astype(dtype) for q in (*saved, narrow))
        grads = jax.vjp(lambda a, b: self._run(a, b, dtype), left, right)[1](gradient)
        return [
            self._scale(grad, narrow, other) for grad, other in zip(grads, saved[::-1], strict=True)
        ]

    def _run(self, left: jax.Array, right: jax.Array, result: DTypeLike | None = None) -> jax.Array:
        result = result or (self.dtype if self.recipe.propagates else jnp.float32)
        options = {"precision": None, "preferred_element_type": jnp.dtype(result)}
        return interpreter.bind(self.eqn, [left, right], **options)[0]

    def _scale(self, total: jax.Array, a: Quantized, b: Quantized) -> jax.Array:
        if self.recipe.propagates:
            return total
        return (total.astype(jnp.float32) * a.scale * b.scale).astype(self.dtype)
