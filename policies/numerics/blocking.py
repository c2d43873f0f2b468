"""Where a tensor's blocks lie. That depends on its shape alone, never on the mesh."""

import jax
import jax.numpy as jnp
from jax import lax

BLOCK = 32
MOST_LAYERS = 255


def block_axis(shape: tuple[int, ...]) -> int:
    """The axis that blocks run along.

    A TPU reduces over any axis but the last without moving data, so the latest such axis that
    fills a block comes first. A short leading axis may be a stack of layers, and isn't used.
    """
    for axis in reversed(range(len(shape) - 1)):
        if shape[axis] >= (BLOCK if axis else MOST_LAYERS + 1):
            return axis
    may_be_layers = len(shape) > 1 and (shape[0] <= MOST_LAYERS or shape[-1] >= BLOCK)
    return max(range(int(may_be_layers), len(shape)), key=shape.__getitem__)


def fold(array: jax.Array) -> tuple[jax.Array, tuple[int, ...]]:
    """`array` with the elements of each block on an axis of their own, and that axis.

    The last block is filled up with zeros. A scalar is its own block.
    """
    if array.ndim == 0 or array.size == 0:
        return array, ()
    axis, shape = block_axis(array.shape), array.shape
    size = min(BLOCK, shape[axis])
    if missing := -shape[axis] % size:
        array = jnp.pad(array, [(0, missing * (i == axis)) for i in range(array.ndim)])
    return array.reshape(*shape[:axis], -1, size, *shape[axis + 1 :]), (axis + 1,)


def spread(by_block: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    """One value for each block, as one for each element."""
    if all(count in (1, length) for count, length in zip(by_block.shape, shape, strict=True)):
        return jnp.broadcast_to(by_block, shape)
    axis = block_axis(shape)
    blocks = (*by_block.shape[: axis + 1], min(BLOCK, shape[axis]), *shape[axis + 1 :])
    repeated = jnp.broadcast_to(jnp.expand_dims(by_block, axis + 1), blocks)
    padded = repeated.reshape(*shape[:axis], -1, *shape[axis + 1 :])
    return lax.slice_in_dim(padded, 0, shape[axis], axis=axis)
