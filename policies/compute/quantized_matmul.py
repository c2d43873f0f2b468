"""Matmuls and convolutions on quantized operands, in both passes. A `Recipe` scales them."""

from collections.abc import Collection
from typing import Any

import jax
import jax.numpy as jnp

from policies.compute import higher_order, layout
from policies.compute.quantized_groups import Grouped
from policies.compute.quantized_products import Convolution, Dot, Product, Ragged
from policies.compute.recipes.base import GRADIENT, LEFT, RIGHT, Recipe
from policies.numerics import Quantized
from policies.spec import RECIPES, Fp8
from policies.tracing import Equation, manual

Groups = list[jax.Array]
_PRODUCTS: dict[str, type[Product]] = {
    "dot_general": Dot,
    "conv_general_dilated": Convolution,
    "ragged_dot_general": Ragged,
    "grouped_matmul": Grouped,
}


def takes(settings: Fp8, eqn: Equation) -> bool:
    """Whether the recipe can quantize `eqn`."""
    name = eqn.primitive.name
    return name in _PRODUCTS and _PRODUCTS[name].takes(_recipe_for(name, settings))


def _recipe_for(name: str, settings: Fp8) -> Recipe:
    recipe: Recipe = RECIPES[settings.scaling](settings)
    if recipe.without_rows and not _PRODUCTS[name].takes(recipe):
        return _recipe_for(name, Fp8(scaling=recipe.without_rows))
    return recipe


def matmul(
    settings: Fp8,
    eqn: Equation,
    inputs: list[Any],
    weights: Collection[int],
    row: jax.Array | None = None,
    rates: bool = False,
    straight_through: bool = False,
    wide_forward: bool = False,
) -> jax.Array:
    """Runs `eqn` quantized, in both passes; with `straight_through`, in the forward pass alone.

    With `wide_forward`, the forward pass isn't quantized.

    `row` is the matmul's row of `StatsTable.table`. `weights` are the sides that are weights.
    The kernels of a grouped matmul may be frozen ones that are still `Quantized`.
    """
    name, recipe = eqn.primitive.name, _recipe_for(eqn.primitive.name, settings)
    left, right, *groups = inputs  # A grouped matmul also has the sizes of its groups.
    recipe.dtype, is_frozen = left.dtype, isinstance(right, Quantized)
    arrays = [jax.tree.leaves(x)[0] for x in (left, right)]
    specs = [jax.typeof(x).sharding.spec for x in arrays]
    product = _PRODUCTS[name](recipe, eqn, left.dtype, weights, specs, is_frozen)
    if row is not None:
        row = manual.varying_like(row, *arrays)

    def past(tensor: int, row: jax.Array | None) -> Any:
        return 0.0 if row is None else row[tensor, 0]

    def measure(tensor: int, x: jax.Array, row: jax.Array | None) -> Any:
        return None if row is None else product.measure(tensor, x, row[tensor, 0], rates)

    @jax.custom_vjp
    def run(left: jax.Array, right: jax.Array, row: jax.Array, groups: Groups) -> jax.Array:
        # Without a backward pass, XLA would transpose a whole stack of weights for this matmul.
        return forward(left, right, row, groups, pinned=weights)[0]

    def forward(
        left: jax.Array,
        right: jax.Array,
        row: jax.Array,
        groups: Groups,
        pinned: Collection[int] = (),
    ) -> Any:
        left, right = map(higher_order.not_differentiated, (left, right))
        left, right = product.cleared(LEFT, left, *groups), product.cleared(RIGHT, right, *groups)
        operands = [product.quantize(i, x, past(i, row)) for i, x in enumerate((left, right))]
        for side in pinned:
            operands[side] = operands[side].replace(data=layout.keep_rows(operands[side].data))
        # The backward pass contracts other axes, so scales by row or by block don't suit it.
        quantizes_again = recipe.depends_on_axes and not recipe.reuses_operands
        saved = (left, right) if quantizes_again else operands
        stats = [measure(LEFT, left, row), measure(RIGHT, right, row)]
        result = (
            product.wide(left, right, *groups)
            if wide_forward
            else product.forward(*operands, *groups)
        )
        return result, (saved, row, stats, groups)

    def backward(residuals: Any, gradient: jax.Array) -> Any:
        saved, row, stats, groups = residuals
        gradient = product.cleared(GRADIENT, higher_order.not_differentiated(gradient), *groups)
        grads = product.backward(saved, gradient, past(GRADIENT, row), *groups)
        stats = [*stats, measure(GRADIENT, gradient, row)]
        return *grads, None if row is None else jnp.stack(stats), None

    run.defvjp(forward, backward)
    if straight_through and not recipe.propagates:
        quantized = run(*jax.lax.stop_gradient((left, right, row)), groups)
        return higher_order.straight_through(quantized, product.wide(*inputs))
    if not is_frozen:
        right = higher_order.reverse_only(right)
    return run(higher_order.reverse_only(left), right, row, groups)
