"""A weight plus what its adapter adds, with the same bits in every program and on every chip.

The sum is rounded to a served format, where its last bit may decide a code. A plain matmul's last
bits depend on the order of its sums, so the matmuls here are exact ones.
"""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from policies.numerics import exponents
from policies.numerics.served import as_float32

_DIGITS = 24  # the binary digits of a float32


def plus_low_rank(kernel: Any, a: Any, b: Any, *, scale: Any = 1.0) -> jax.Array:
    """`kernel + scale * a @ b` in float32. At rank 16 the product has about 20 bits."""
    # The rounding keeps a compiler from fusing this product into a later sum.
    a, b = as_float32(a), lax.reduce_precision(as_float32(b) * scale, 8, _DIGITS - 2)
    digits = (_DIGITS - math.ceil(math.log2(a.shape[-1]))) // 2
    (a_high, a_low), (b_high, b_low) = _two_parts(a, -1, digits), _two_parts(b, -2, digits)
    high = jnp.matmul(a_high, b_high, precision="highest")
    lefts, rights = jnp.concatenate([a_high, a_low], -1), jnp.concatenate([b_low, b_high], -2)
    return _unfused(kernel) + (high + jnp.matmul(lefts, rights, precision="highest"))


def plus_rows(table: Any, rows: Any, *, ids: Sequence[int], axis: int = 0) -> jax.Array:
    """`table` in float32, with `rows` added at the distinct `ids` along `axis`, 0 or 1."""
    # A scatter would store the whole sum. A gather fuses into whatever reads it.
    added = added_at(rows, ids, jnp.arange(table.shape[axis]))
    return plus(table, added.T if axis else added)


def added_at(rows: Any, ids: Sequence[int], tokens: jax.Array) -> jax.Array:
    """What `plus_rows` adds for each of `tokens`: one of `rows`, or zeros."""
    places = jnp.where(tokens[..., None] == jnp.array(ids), jnp.arange(len(ids)), len(ids)).min(-1)
    return jnp.pad(rows[...], [(0, 1), (0, 0)]).at[places].get(mode="promise_in_bounds")


def plus(weight: Any, added: Any) -> jax.Array:
    return _unfused(weight) + as_float32(added)


def _two_parts(x: jax.Array, axis: int, digits: int) -> tuple[jax.Array, jax.Array]:
    """`x` as a sum of two. Along `axis`, each is a power of two times integers of few `digits`."""
    peak = jnp.maximum(jnp.abs(x).max(axis, keepdims=True), 2.0**-40)
    unit = exponents.exponent_of(peak) + 1 - digits

    def on_grid(x: jax.Array, unit: jax.Array) -> jax.Array:
        return jnp.round(x * exponents.power_of_two(-unit)) * exponents.power_of_two(unit)

    high = on_grid(x, unit)
    return high, on_grid(x - high, unit - digits)


def _unfused(weight: Any) -> jax.Array:
    """A weight's value. A frozen one's is a product, which the select keeps out of a fused sum."""
    value = as_float32(weight)
    return jnp.where(jnp.isfinite(value), value, jnp.nan)
