"""The two passes of a quantized grouped matmul.

The recipe quantizes the rows as it would a dense layer's, and each expert's kernel as a tensor of
its own. In the kernels' gradient, scales along the rows are shared by all the groups. No
rotation runs along the rows, since it would mix those of different groups.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from policies.compute import grouped
from policies.compute.grouped import tiles
from policies.compute.grouped.forms import Form, Operand
from policies.compute.quantized_products import FULL_ACCUMULATION, Product
from policies.compute.recipes.base import GRADIENT, LEFT, RIGHT, Recipe
from policies.numerics import Axes, Quantized
from policies.tracing import manual


class Grouped(Product):
    @staticmethod
    def takes(recipe: Recipe) -> bool:
        # We multiply the elements here, which would pass over a recipe's own way to do that.
        return recipe.propagates or type(recipe).dot is Recipe.dot

    @property
    def form(self) -> Form:
        return self.eqn.params["form"]  # type: ignore[no-any-return]

    @property
    def tensors(self) -> tuple[Form, Form, Form]:
        """What the left operand, the right one and the gradient are."""
        return *self.form.operands, self.form

    @property
    def contracted(self) -> tuple[Any, Any, Any]:
        first = self.tensors[LEFT]
        return (
            self._axes(LEFT, self.form),
            self._axes(RIGHT, self.form),
            self._axes(GRADIENT, first),
        )

    def cleared(self, tensor: int, x: jax.Array, *groups: jax.Array) -> jax.Array:
        return x if self.tensors[tensor] is Form.KERNELS else tiles.only_grouped(x, *groups)

    def measure(self, tensor: int, x: jax.Array, past: jax.Array, rates: bool) -> jax.Array:
        one = functools.partial(super().measure, tensor, past=past, rates=rates)
        if self.tensors[tensor] is not Form.KERNELS:
            return one(x)
        figures = self._by_expert(one, x)
        return jnp.concatenate([figures[:, :1].max(0), figures[:, 1:].mean(0)])

    def quantize(
        self, tensor: int, x: jax.Array, past: jax.Array, axes: Axes | None = None
    ) -> Quantized:
        summed = self.contracted[tensor] if axes is None else axes

        def one(matrix: jax.Array) -> Quantized:
            quantized = Product.quantize(self, tensor, matrix, past, axes)
            if quantized.axis is not None:  # The quantizer has moved the blocks' axis last.
                return quantized.transposed((1, 0)) if 0 in summed else quantized
            return quantized.replace(scale=jax.tree.map(jnp.atleast_2d, quantized.scale))

        return self._by_expert(one, x) if self.tensors[tensor] is Form.KERNELS else one(x)

    def bind(self, inputs: list[jax.Array], dtype: DTypeLike, precision: Any = None) -> jax.Array:
        return grouped.bind(self.eqn, inputs, dtype, precision)

    def forward(self, left: Quantized, right: Quantized, sizes: jax.Array) -> jax.Array:
        return self._product(self.form, {LEFT: left, RIGHT: right}, sizes)

    def backward(
        self, saved: Any, gradient: jax.Array, past: jax.Array, sizes: jax.Array
    ) -> list[Any]:
        def of(side: int) -> jax.Array:
            return self._gradient(side, saved[1 - side], gradient, past, sizes)

        return [of(LEFT), None if self.is_frozen else of(RIGHT)]

    def _gradient(
        self, side: int, partner: Any, gradient: jax.Array, past: jax.Array, sizes: jax.Array
    ) -> jax.Array:
        """The gradient of the operand on `side`, from what was saved of the other one."""
        form, other = self.tensors[side], 1 - side
        if self._has_wide_gradient(side):
            left, right = self._ordered(form, {GRADIENT: gradient, other: self._widened(partner)})
            return grouped.product(form, left, right, sizes, self.dtype, self.wide_precision)
        if self.recipe.reuses_operands:
            # The partner's scales now lie along the summed axis, so the gradient takes them.
            gradient = _scaled(gradient, partner.scale, self.form, other, sizes)
            partner = partner.replace(scale=None)
        elif self.recipe.depends_on_axes:
            partner = self.quantize(other, partner, past, self._axes(other, form))
        narrow = self.quantize(GRADIENT, gradient, past, self._axes(GRADIENT, form))
        return self._product(form, {GRADIENT: narrow, other: partner}, sizes, FULL_ACCUMULATION)

    def _product(
        self, form: Form, operands: dict[int, Quantized], sizes: jax.Array, precision: Any = None
    ) -> jax.Array:
        left, right = self._ordered(form, operands)
        multiply = functools.partial(
            grouped.product, form, sizes=sizes, precision=precision, is_frozen=self.is_frozen
        )
        if left.axis is not None:  # Scales by block can't wait until after the sum.
            return multiply(left, right, dtype=self.dtype)
        dtype = self.dtype if self.recipe.propagates else self.recipe.unscaled_dtype
        total = _scaled(multiply(left.data, right.data, dtype=dtype), left.scale, form, LEFT, sizes)
        return _scaled(total, right.scale, form, RIGHT, sizes).astype(self.dtype)

    def _free(self, side: int) -> tuple[int, ...]:
        return (1 - self.contracted[side][0],)

    def _rotated(self, tensor: int, x: jax.Array) -> jax.Array:
        return x if self.form is Form.KERNELS else super()._rotated(tensor, x)

    def _ordered(self, form: Form, operands: dict[int, Any]) -> tuple[Any, Any]:
        left, right = (operands[self.tensors.index(tensor)] for tensor in form.operands)
        return left, right

    def _axes(self, tensor: int, form: Form) -> Axes:
        """The axes of `tensor` that the product `form` sums over."""
        return (form.contracted[form.operands.index(self.tensors[tensor])],)

    def _by_expert(self, fn: Callable[[jax.Array], Any], kernels: Operand) -> Any:
        if not isinstance(kernels, Quantized):
            return jax.vmap(fn)(kernels)

        def one(expert: jax.Array) -> Any:
            kernel = jax.tree.map(lambda array: array[expert], kernels)
            return fn(kernel.dequantize().astype(self.dtype))

        return _in_turn(one, kernels.data)


def _in_turn(fn: Callable[[jax.Array], Any], like: jax.Array) -> Any:
    """`fn` of each index of `like`, stacked. From a scan, JAX would hoist NF4's 16 levels."""

    def step(carry: tuple[jax.Array, Any]) -> tuple[jax.Array, Any]:
        index, stacks = carry
        return index + 1, jax.tree.map(lambda stack, x: stack.at[index].set(x), stacks, fn(index))

    def empty(x: jax.ShapeDtypeStruct) -> jax.Array:
        return manual.varying_like(jnp.ones((len(like), *x.shape), x.dtype), like)

    start = jnp.int32(0), jax.tree.map(empty, jax.eval_shape(fn, 0))
    return jax.lax.while_loop(lambda carry: carry[0] < len(like), step, start)[1]


def _scaled(result: jax.Array, scale: Any, form: Form, side: int, sizes: jax.Array) -> jax.Array:
    """An array shaped like the result of `form`, times the scales of its operand on `side`."""
    if scale is None:
        return result
    if form.operands[side] is Form.KERNELS:
        scale = tiles.take(scale.reshape(len(sizes), -1), tiles.owners(sizes, result.shape[0]))
    elif form is Form.KERNELS and side == LEFT:
        scale = scale.T
    return result.astype(jnp.float32) * scale
