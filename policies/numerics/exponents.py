"""Powers of two, held as integer exponents. Multiplying by a power of two is exact."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from policies.errors import check_choice
from policies.numerics.rounding import from_bits, to_bits

# An exponent is a Python int where it is known while tracing, and an int32 array otherwise.
Exponent = Any

# Both 2 ** e and 2 ** -e are normal float32 numbers. A tensor of zeros gets the lowest.
LOWEST, HIGHEST = -126, 126
NORMS = ("l1", "l2", "max")


def exponent_of(value: Any) -> Exponent:
    """floor(log2(|value|)), clamped to the bounds. Zero, infinity and NaN give `LOWEST`."""
    if isinstance(value, jax.Array):
        return _exponent_of(value)
    magnitude = abs(float(value))
    return bounded(math.frexp(magnitude)[1] - 1) if 0 < magnitude < math.inf else LOWEST


def power_of_two(exponent: Exponent) -> Any:
    if isinstance(exponent, int):
        return np.float32(2.0 ** bounded(exponent))
    return _power_of_two(exponent)


def times(value: Any, exponent: Exponent, *, inverse: bool = False) -> Any:
    """`value * 2 ** exponent`, or with `inverse` divided by that."""
    if not isinstance(exponent, int):
        return _times(value, exponent, inverse)
    return lax.mul(value, power_of_two(-exponent if inverse else exponent)) if exponent else value


def bounded(exponent: Exponent) -> Exponent:
    if isinstance(exponent, int):
        return min(max(exponent, LOWEST), HIGHEST)
    return lax.clamp(np.int32(LOWEST), exponent, np.int32(HIGHEST))


@jax.jit(static_argnames="norm")
def measure(value: jax.Array, norm: str = "l2") -> jax.Array:
    """The exponent of a tensor's mean magnitude, root mean square or maximum.

    Infinities and NaN don't count.
    """
    check_choice("norm", norm, NORMS)
    magnitude = jnp.abs(value.astype(jnp.float32))
    magnitude = jnp.where(jnp.isfinite(magnitude), magnitude, 0)
    peak = _exponent_of(jnp.max(magnitude, initial=0))
    if norm == "max":
        return peak
    # Near 1, squares neither overflow nor vanish.
    unit = magnitude * power_of_two(-peak)
    count = float(value.size or 1)
    size = jnp.sum(unit) / count if norm == "l1" else jnp.sqrt(jnp.sum(unit * unit) / count)
    return jnp.where(size == 0, LOWEST, bounded(_exponent_of(size) + peak))


# These are jitted to speed up tracing, which calls them thousands of times and reuses one jaxpr.
@jax.jit
def _exponent_of(value: jax.Array) -> jax.Array:
    bits = to_bits(lax.stop_gradient(value).astype(jnp.float32))
    biased = (bits >> 23) & 0xFF
    return jnp.where(biased == 0xFF, LOWEST, bounded(biased - 127))


@jax.jit(static_argnums=2)
def _times(value: jax.Array, exponent: jax.Array, inverse: bool) -> jax.Array:
    if not inverse:
        return value * _power_of_two(exponent)
    # XLA turns (8 * x) * factor into x * (8 * factor). A tensor of zeros has the lowest scale, so
    # that factor would overflow and make them NaN. Zeros therefore get a smaller one, which still
    # gives them their true derivative at any usual scale.
    factor = _power_of_two(-exponent)
    return value * jnp.where(value == 0, jnp.minimum(factor, 2.0**64), factor)


@jax.jit
def _power_of_two(exponent: jax.Array) -> jax.Array:
    return from_bits((bounded(exponent) + 127) << 23)
