"""Ways to choose a block's scale in a served format, and to round its elements under that scale.

Every program on every chip must give the same bits. A chip's division is approximate, a compiler
may fuse a product into a sum, and a sum may run in any order. So here a comparison settles each
quotient, a product that feeds a sum is exact, and sums are of integers.

Each way takes float32 `blocks` that lie along `axis`, and the dtypes of the codes and of the stored
scales. It keeps that axis. A block that has been rounded once stays as it is, unless it is so
small that its stored scale is subnormal, or at the least that its tensor's scale allows.
"""

import functools
import math
from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from policies.numerics import exponents
from policies.numerics.rounding import from_bits, to_bits

# No scale is smaller, so that nothing here is subnormal in float32. Chips differ on those numbers.
LEAST = 2.0**-100
_MANTISSA = 23  # the bits of float32's
# A search over integer codes tries the plain scale divided by each of these. In Q4_0 they take the
# largest element to the code 8, to 7, and to 8.6, where it saturates.
_STRETCHES = (1.0, 7 / 8, 8.6 / 8)
# A fitted scale is at most this many times the plain one. The largest element then has one of the
# two outermost codes, so a second search finds the same scale.
_MOST_GROWTH = 1.2
# A search over fp4 codes tries the scales that lie this many places above the plain one. The last
# two take the largest element to the code 4 and not 6 ("Four over six", arXiv 2512.02010).
_PLACES = (0, -1, 4, 5)


def limits(dtype: str) -> tuple[float, float]:
    """The lowest and the highest code."""
    info: Any = (jnp.iinfo if jnp.issubdtype(dtype, jnp.integer) else jnp.finfo)(dtype)
    return float(info.min), float(info.max)


def peak(x: jax.Array, axis: Any) -> jax.Array:
    """The largest magnitude. It compares bits, since a maximum across devices may drop a NaN."""
    return from_bits(to_bits(jnp.abs(x)).max(axis, keepdims=True))


def by_peak(blocks: jax.Array, axis: int, codes: str, scales: str) -> jax.Array:
    """Takes the largest magnitude to the highest code, before the scale is rounded."""
    return peak(blocks, axis) * (1 / limits(codes)[1])


def by_signed_peak(blocks: jax.Array, axis: int, codes: str, scales: str) -> jax.Array:
    """Takes the element of the largest magnitude to the lowest code, whatever its sign."""
    bits = lax.bitcast_convert_type(blocks, jnp.uint32)
    # With the sign as their lowest bit, the elements are ordered by magnitude.
    top = (bits << 1 | bits >> 31).max(axis, keepdims=True)
    return lax.bitcast_convert_type(top >> 1 | top << 31, jnp.float32) * (1 / limits(codes)[0])


def by_range(blocks: jax.Array, axis: int, codes: str, scales: str) -> jax.Array:
    """The least positive scale under which no element saturates, with a stored scale's digits."""
    lowest, highest = limits(codes)
    if lowest == -highest:
        least = by_peak(blocks, axis, codes, scales)
    else:
        shares = jnp.where(blocks < 0, np.float32(1 / lowest), np.float32(1 / highest))
        least = peak(blocks * shares, axis)
    return lax.reduce_precision(least, 8, jnp.finfo(scales).nmant)


def fitted(
    blocks: jax.Array, axis: int, codes: str, scales: str, *, is_signed: bool = False
) -> jax.Array:
    """Fits a scale by least squares to each of a few choices of codes, and takes the best."""
    plain = at_least((by_signed_peak if is_signed else by_range)(blocks, axis, codes, scales))
    (lowest, highest), digits = limits(codes), jnp.finfo(scales).nmant
    # In this unit the elements are rounded to integers, which are as large as the sums allow.
    spare = _MANTISSA - math.ceil(math.log2(blocks.shape[axis] * lowest**2))
    unit = exponents.exponent_of(plain) - spare
    to_units = once(jnp.where(plain < 0, -1, 1) * exponents.power_of_two(-unit))
    x, step = jnp.round(blocks * to_units), plain * to_units
    largest = lax.reduce_precision(step * _MOST_GROWTH, 8, digits)

    def trial(stretch: float) -> tuple[jax.Array, jax.Array]:
        tried = jnp.clip(jnp.round(x * once(_quotient(stretch, step, 15))), lowest, highest)
        products, squares = _sum(tried * x, axis), _sum(tried * tried, axis)
        scale = jnp.minimum(_quotient(products, jnp.maximum(squares, 1), digits), largest)
        # This is the squared error, less the elements' own squares. It may wrap around, but the
        # difference between two trials is small, and so comes out exact.
        d, xq, qq = (each.astype(jnp.int32) for each in (scale, products, squares))
        return d * (d * qq - 2 * xq), scale

    trials = [trial(stretch) for stretch in _STRETCHES]
    best = _least((error - trials[0][0], scale) for error, scale in trials)
    best *= exponents.power_of_two(unit)
    return jnp.where(jnp.isfinite(plain), jnp.where(plain < 0, -best, best), jnp.nan)


def among_neighbours(blocks: jax.Array, axis: int, codes: str, scales: str) -> jax.Array:
    """Of a few stored scales near the plain one, that with the least squared error."""
    plain, magnitudes = once(at_least(by_range(blocks, axis, codes, scales))), jnp.abs(blocks)
    # An error is under four times the plain scale's power of two, so it has ten bits in this unit.
    to_units = once(exponents.power_of_two(8 - exponents.exponent_of(plain)))

    def trial(places: int) -> tuple[jax.Array, jax.Array]:
        scale = from_bits(to_bits(plain) + (places << (_MANTISSA - jnp.finfo(scales).nmant)))
        tried = jnp.minimum(_nearest_magnitude(magnitudes, scale, codes), limits(codes)[1])
        errors = jnp.round((magnitudes - tried * scale) * to_units)
        return _sum(errors * errors, axis), scale

    return jnp.where(jnp.isfinite(plain), _least(map(trial, _PLACES)), jnp.nan)


def once(by_block: Any) -> Any:
    """Keeps XLA from computing a block's values again for each of its elements."""
    return lax.optimization_barrier(by_block)


def at_least(scales: jax.Array) -> jax.Array:
    return jnp.where(jnp.abs(scales) < LEAST, LEAST, scales)


def nearest(x: jax.Array, scales: jax.Array, codes: str) -> jax.Array:
    """The code that is nearest to `x / scales`, as float32. A tie goes away from zero."""
    magnitude = _nearest_magnitude(jnp.abs(x), jnp.abs(scales), codes)
    return jnp.clip(jnp.where((x < 0) != (scales < 0), -magnitude, magnitude), *limits(codes))


def _nearest_magnitude(x: jax.Array, scales: jax.Array, codes: str) -> jax.Array:
    if not jnp.issubdtype(codes, jnp.integer):
        info = jnp.finfo(codes)
        return _quotient(x, scales, info.nmant, float(info.smallest_normal))
    below = jnp.floor(x * (1 / scales))
    return jnp.where(x >= (below + 0.5) * scales, below + 1, below)


def _quotient(x: Any, y: jax.Array, digits: int, least_normal: float = LEAST) -> jax.Array:
    """`x / y` with a mantissa of `digits` bits. Neither may be negative.

    The division only says which two numbers lie around it. Their midpoint then decides.
    """
    rough = x * (1 / y)
    binade = to_bits(jnp.maximum(rough, least_normal)) & (0xFF << _MANTISSA)
    bits = binade - (digits << _MANTISSA)
    spacing, reciprocal = from_bits(bits), from_bits((254 << _MANTISSA) - bits)
    below = jnp.floor(rough * reciprocal) * spacing
    return jnp.where(x >= (below + 0.5 * spacing) * y, below + spacing, below)


def _sum(integers: jax.Array, axis: int) -> jax.Array:
    """A sum up to 2²⁴. A CPU fuses it with its terms as int32, and would store them as floats."""
    return integers.astype(jnp.int32).sum(axis, keepdims=True).astype(jnp.float32)


def _least(trials: Iterable[tuple[jax.Array, jax.Array]]) -> jax.Array:
    """Of pairs of an error and a scale, the first scale that has the least error."""

    def better(first: Any, second: Any) -> Any:
        return tuple(
            jnp.where(second[0] < first[0], *pair) for pair in zip(second, first, strict=True)
        )

    return functools.reduce(better, trials)[1]
