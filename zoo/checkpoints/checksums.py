"""Checksums of arrays that don't depend on the mesh.

An array's checksum is the sum, modulo 2³², of a hash of each element's bits and global index. A sum
has no order, so devices add their own parts. The hash is one-to-one in the bits, so damage to one
element always shows. Checkpoints hold these numbers: the function must never change.
"""

from collections.abc import Mapping

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from policies.optimizers import host


def checksums(arrays: Mapping[str, jax.Array]) -> dict[str, int]:
    # This compiles once for each shape and dtype, and a state has only a few of those.
    # One at a time: on JAX 0.10, many collectives in flight can deadlock a process's CPU devices.
    return {name: int(_checksum(array)) for name, array in arrays.items()}


@jax.jit
def _checksum(array: jax.Array) -> jax.Array:
    array = host.fetch(array)
    width = jax.dtypes.itemsize_bits(array.dtype)
    bits = lax.bitcast_convert_type(array, f"uint{width}").astype(jnp.uint32)
    index = jnp.zeros(array.shape, jnp.uint32)
    for axis, length in enumerate(array.shape):
        index = index * np.uint32(length) + lax.broadcasted_iota(jnp.uint32, array.shape, axis)
    mixed = bits ^ ((index + 1) * np.uint32(0x9E3779B1))
    for multiplier in (0x7FEB352D, 0x846CA68B):
        mixed = (mixed ^ (mixed >> 16)) * np.uint32(multiplier)
    return jnp.sum(mixed ^ (mixed >> 16), dtype=jnp.uint32)
