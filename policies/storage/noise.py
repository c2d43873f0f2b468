"""Random bits for stochastic rounding.

Each element's bits are a hash of the seed, the step, the tensor's name and the element's global
index, so every replica and every mesh draws the same. A hash fuses into the update on every
back end, and costs a CPU half of what threefry does.
"""

import zlib

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

_GOLDEN_RATIO = 0x9E3779B9


def random_bits(seed: jax.Array, step: jax.Array, name: str, shape: tuple[int, ...]) -> jax.Array:
    """uint32 noise of `shape`."""
    stream = _mix(_mix(seed) ^ np.uint32(zlib.crc32(name.encode())))
    counter = jnp.broadcast_to(_mix(stream + step.astype(jnp.uint32)), shape)
    stride = _GOLDEN_RATIO
    for axis in reversed(range(len(shape))):
        counter += lax.broadcasted_iota(jnp.uint32, shape, axis) * np.uint32(stride)
        stride = stride * shape[axis] % 2**32
    return _mix(counter)


def uniform(noise: jax.Array) -> jax.Array:
    """float32 in [0, 1)."""
    return (noise >> 8).astype(jnp.int32).astype(jnp.float32) * 2.0**-24


def drop_bits(value: jax.Array, count: int, noise: jax.Array) -> jax.Array:
    """Clears the last `count` bits of a float32, rounding up with the odds that leave no bias."""
    bits = lax.bitcast_convert_type(value, jnp.uint32) + (noise >> (32 - count))
    rounded = lax.bitcast_convert_type(bits >> count << count, jnp.float32)
    # The carry could turn the largest numbers into infinity, or a NaN into a number.
    return jnp.where(jnp.abs(value) < float(jnp.finfo(jnp.bfloat16).max), rounded, value)


def _mix(bits: jax.Array) -> jax.Array:
    """Two rounds of shift and multiply, with MurmurHash3's constants."""
    bits = (bits ^ (bits >> 16)) * np.uint32(0x85EBCA6B)
    bits = (bits ^ (bits >> 13)) * np.uint32(0xC2B2AE35)
    return bits ^ (bits >> 16)
