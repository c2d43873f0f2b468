"""Thresholds for stochastic rounding.

An element's first threshold is a hash of the seed, the tensor's name and the element's global
index, so every replica and every mesh draws the same. A hash fuses into the update on every back
end, and costs a CPU half of what threefry does.

For a sum, such as a weight, each step moves the threshold on by the golden ratio. It stays
uniform, so rounding has no bias; but successive ones spread evenly, so the errors of like steps
cancel, which halves the drift. What decays, such as a moment, changes by an amount that depends on
its earlier rounding, and is unbiased only if each step draws afresh.
"""

import math
import zlib
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

_GOLDEN_RATIO = 0x9E3779B9


def random_bits(
    seed: jax.Array,
    step: jax.Array,
    name: str,
    shape: tuple[int, ...],
    *,
    role: str = "",
    part: Any = 0,
    decays: bool = False,
) -> jax.Array:
    """uint32 noise of `shape`: the `part`-th such piece along the leading axis of a tensor.

    The tensors of one parameter share its `name`, and so the cost of a hash, and differ by `role`.
    """
    stream = _mix(_mix(seed) ^ np.uint32(zlib.crc32(name.encode())))
    stream += jnp.asarray(part, jnp.uint32) * np.uint32(_GOLDEN_RATIO * math.prod(shape) % 2**32)
    counter, stride = jnp.broadcast_to(stream, shape), _GOLDEN_RATIO
    for axis in reversed(range(len(shape))):
        counter += lax.broadcasted_iota(jnp.uint32, shape, axis) * np.uint32(stride)
        stride = stride * shape[axis] % 2**32
    first, by_role = _mix(counter), np.uint32(zlib.crc32(role.encode()) | 1)
    turn = step.astype(jnp.uint32) * np.uint32(_GOLDEN_RATIO)
    # One scalar serves both: a TPU splits a fusion that has too many operands.
    return _mix(first + turn) * by_role if decays else first * by_role + turn


def uniform(noise: jax.Array) -> jax.Array:
    """float32 in [0, 1)."""
    return (noise >> 8).astype(jnp.int32).astype(jnp.float32) * 2.0**-24


def drop_bits(value: jax.Array, count: int, noise: jax.Array) -> jax.Array:
    """Clears the last `count` bits of a float32, rounding up with the odds that leave no bias."""
    bits = lax.bitcast_convert_type(value, jnp.uint32) + (noise >> (32 - count))
    return unless_extreme(value, bits >> count << count)


def unless_extreme(value: jax.Array, bits: jax.Array) -> jax.Array:
    """`bits` as float32, except where a carry could have made infinity, or a number of a NaN."""
    rounded = lax.bitcast_convert_type(bits, jnp.float32)
    return jnp.where(jnp.abs(value) < float(jnp.finfo(jnp.bfloat16).max), rounded, value)


def _mix(bits: jax.Array) -> jax.Array:
    """Two rounds of shift and multiply, with MurmurHash3's constants."""
    bits = (bits ^ (bits >> 16)) * np.uint32(0x85EBCA6B)
    bits = (bits ^ (bits >> 13)) * np.uint32(0xC2B2AE35)
    return bits ^ (bits >> 16)
