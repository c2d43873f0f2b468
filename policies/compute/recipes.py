"""How each fp8 recipe scales a tensor, and multiplies two."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from policies.numerics import exponents
from policies.numerics.rounding import round_to, saturate
from policies.scaling import hints
from policies.spec.fields import Fp8

BLOCK = 32

Axes = Sequence[int]


class Quantised(NamedTuple):
    """fp8 data, and float32 scales: one, or one for each row, or one for each block."""

    data: jax.Array
    scale: Any


def quantise(recipe: Fp8, x: jax.Array, dtype: Any, contracted: Axes, past: jax.Array) -> Quantised:
    """`x` for a matmul over its `contracted` axes. `past` is the maximum that it has had, or 0."""
    if recipe.scaling == "propagate":
        return Quantised(hints.cast(x, dtype), None)
    x, scale = _scaled(recipe, x, dtype, contracted, past)
    data = saturate(x * (1 / scale), dtype)
    if recipe.scaling == "block":  # blocks lie along a last, flattened axis
        return Quantised(
            data.reshape(*data.shape[:-2], -1), scale[..., 0].astype(jnp.float8_e8m0fnu)
        )
    return Quantised(data, scale)


def rates(
    recipe: Fp8, x: jax.Array, dtype: Any, contracted: Axes, past: jax.Array
) -> list[jax.Array]:
    """The shares of the non-zero elements of `x` that round to zero, and that saturate."""
    if recipe.scaling == "propagate":
        x, scale = x.astype(jnp.float32), hints.get_scale(x)
    else:
        x, scale = _scaled(recipe, x, dtype, contracted, past)
    data = jnp.abs(x) * (1 / scale)
    lost = (x != 0) & (round_to(data, dtype) == 0)
    count = jnp.maximum(jnp.sum(x != 0), 1)
    return [jnp.sum(lost) / count, jnp.sum(data > float(jnp.finfo(dtype).max)) / count]


def depends_on_axes(recipe: Fp8) -> bool:
    """Whether a tensor must be quantised anew for each matmul that reads it."""
    return recipe.scaling == "block" or recipe.granularity == "row"


def dot(recipe: Fp8, left: Quantised, right: Quantised, numbers: Any, placement: Any) -> jax.Array:
    """`lax.dot_general` on fp8 operands, accumulated in float32 and then scaled.

    Scaling the operands first would compile to a bfloat16 matmul. `placement` is the result's
    sharding, on a mesh with explicit axes.
    """
    if recipe.scaling == "propagate":
        return lax.dot_general(left.data, right.data, numbers, out_sharding=placement)
    contracted, batch = numbers
    if recipe.scaling == "block":
        return _block_dot(left, right, contracted, batch)
    total = lax.dot_general(
        left.data, right.data, numbers, preferred_element_type=jnp.float32, out_sharding=placement
    )
    if recipe.granularity == "tensor":
        return total * left.scale * right.scale
    free = left.data.ndim - len(contracted[0]) - len(batch[0])
    for side, scale in enumerate((left.scale, right.scale)):
        kept = [a for a in range(scale.ndim) if a not in (*contracted[side], *batch[side])]
        scale = jnp.transpose(scale, [*batch[side], *kept, *contracted[side]])
        first = len(batch[side]) + side * free
        places = [*range(len(batch[side])), *range(first, first + len(kept))]
        total *= lax.broadcast_in_dim(
            scale.reshape(scale.shape[: len(places)]), total.shape, places
        )
    return total


def _block_dot(left: Quantised, right: Quantised, contracted: Any, batch: Any) -> jax.Array:
    """JAX's MXFP8 matmul, on operands of the one layout that its fast path takes."""
    operands, shapes = [], []
    for side, operand in enumerate((left, right)):
        # The contracted axes were moved last, which moved the batch axes forward.
        shared = [axis - sum(c < axis for c in contracted[side]) for axis in batch[side]]
        moved = [jnp.moveaxis(array, shared, range(len(shared))) for array in operand]
        leading, free = moved[0].shape[: len(shared)], moved[0].shape[len(shared) : -1]
        operands.append(
            Quantised(*(x.reshape(math.prod(leading), math.prod(free), -1) for x in moved))
        )
        shapes.append(free)
    total = lax.scaled_dot(
        operands[0].data,
        operands[1].data,
        lhs_scale=operands[0].scale,
        rhs_scale=operands[1].scale,
        dimension_numbers=(((2,), (2,)), ((0,), (0,))),
        preferred_element_type=jnp.float32,
    )
    return total.reshape((*leading, *shapes[0], *shapes[1]))


def _scaled(recipe: Fp8, x: jax.Array, dtype: Any, contracted: Axes, past: jax.Array) -> Any:
    """`x` as float32, in the layout that the recipe works in, and its scales."""
    x = x.astype(jnp.float32)
    if recipe.scaling == "block":
        x = _in_blocks(x, contracted)
        peak = jnp.max(jnp.abs(x), -1, keepdims=True)
    elif recipe.granularity == "row":
        peak = jnp.max(jnp.abs(x), tuple(contracted), keepdims=True, initial=0)
    elif recipe.scaling == "delayed":
        # A branch, so that only a tensor without a past waits for its own maximum.
        peak = lax.cond(past > 0, lambda: past, lambda: jnp.max(jnp.abs(x), initial=0))
    else:
        peak = jnp.max(jnp.abs(x), initial=0)
    # The smallest power of two under which the peak doesn't saturate.
    below = peak * ((1 - 2.0**-23) / float(jnp.finfo(dtype).max))
    return x, exponents.power_of_two(exponents.exponent_of(below) + 1)


def _in_blocks(x: jax.Array, contracted: Axes) -> jax.Array:
    """`x` with its contracted axes last, as [..., blocks, 32]. Zeros fill the last block."""
    kept = [axis for axis in range(x.ndim) if axis not in contracted]
    length = math.prod(x.shape[axis] for axis in contracted)
    rows = jnp.transpose(x, [*kept, *contracted]).reshape(*(x.shape[a] for a in kept), length)
    rows = jnp.pad(rows, [(0, 0)] * len(kept) + [(0, -length % BLOCK)])
    return rows.reshape(*rows.shape[:-1], -1, BLOCK)
