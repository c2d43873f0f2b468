"""Error-free arithmetic on pairs of narrow floats. Its public name is `policies.mcf`."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike, DTypeLike

from policies.errors import PolicyError, unknown
from policies.numerics.rounding import round_to, widen

__all__ = ["Pair", "fast_two_sum", "grow", "merge", "multiply", "scale", "split", "two_prod"]
__all__ += ["COMPONENT_DTYPES", "two_sum"]

COMPONENT_DTYPES = ("bfloat16", "float16", "float8_e4m3fn", "float8_e5m2")


class Pair(NamedTuple):
    """The value `high + low`."""

    high: jax.Array
    low: jax.Array


def split(value: ArrayLike, dtype: DTypeLike = jnp.bfloat16) -> Pair:
    """The nearest word to a float32 `value`, and the nearest word to what is left."""
    _check_component(dtype)
    value = jnp.asarray(value).astype(jnp.float32)
    return Pair(value.astype(dtype), (value - round_to(value, dtype)).astype(dtype))


def merge(pair: Pair) -> jax.Array:
    """`high + low`, as float32."""
    high, low = _operands(*pair)
    return widen(high) + widen(low)


def fast_two_sum(a: jax.Array, b: jax.Array) -> Pair:
    """The rounded sum and its exact error, provided that |a| >= |b|."""
    a, b = _operands(a, b)
    total = _add(a, b)
    return Pair(total, _subtract(b, _subtract(total, a)))


def two_sum(a: jax.Array, b: jax.Array) -> Pair:
    """The rounded sum and its exact error, for operands in any order."""
    a, b = _operands(a, b)
    # Sorting, unlike the six-operation form, can't overflow on the way to a finite sum.
    in_order = jnp.abs(widen(a)) >= jnp.abs(widen(b))
    return fast_two_sum(jnp.where(in_order, a, b), jnp.where(in_order, b, a))


def two_prod(a: jax.Array, b: jax.Array) -> Pair:
    """The rounded product and its exact error."""
    a, b = _operands(a, b)
    # Float32 holds the product of two narrow words exactly, as a fused multiply-add would.
    return split(widen(a) * widen(b), a.dtype)


def grow(pair: Pair, addend: jax.Array) -> Pair:
    """`pair + addend`. The addend may be the larger, as an update to a weight near zero is."""
    high, low, addend = _operands(*pair, addend)
    total, error = two_sum(high, addend)
    return fast_two_sum(total, _add(low, error))


def scale(pair: Pair, factor: jax.Array) -> Pair:
    """`pair * factor`, for a single word `factor`."""
    high, low, factor = _operands(*pair, factor)
    product, error = two_prod(high, factor)
    return fast_two_sum(product, _add(error, _multiply(low, factor)))


def multiply(a: Pair, b: Pair) -> Pair:
    """`a * b`, without the product of the two low words."""
    a_high, a_low, b_high, b_low = _operands(*a, *b)
    product, error = two_prod(a_high, b_high)
    cross = _add(_multiply(a_high, b_low), _multiply(a_low, b_high))
    return fast_two_sum(product, _add(error, cross))


# Each result is rounded for certain when the next operation widens it.
def _add(a: jax.Array, b: jax.Array) -> jax.Array:
    return (widen(a) + widen(b)).astype(a.dtype)


def _subtract(a: jax.Array, b: jax.Array) -> jax.Array:
    return (widen(a) - widen(b)).astype(a.dtype)


def _multiply(a: jax.Array, b: jax.Array) -> jax.Array:
    return (widen(a) * widen(b)).astype(a.dtype)


def _operands(*words: jax.Array) -> list[jax.Array]:
    arrays = [jnp.asarray(word) for word in words]
    dtypes = sorted({array.dtype.name for array in arrays})
    if len(dtypes) > 1:
        raise PolicyError(f"the words have dtypes {' and '.join(dtypes)}; cast them to one")
    _check_component(dtypes[0])
    return arrays


def _check_component(dtype: DTypeLike) -> None:
    name = jnp.dtype(dtype).name
    if name not in COMPONENT_DTYPES:
        raise PolicyError(unknown("component dtype", name, COMPONENT_DTYPES))
