"""Loops over blocks of tokens, which keep a long row's temporary arrays small."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from policies.extend import over_tiles
from zoo.models import placement
from zoo.models.config import ModelConfig

TILE = 2**26  # a device's hidden values of the MLP in one tile of tokens: 128 MiB in bfloat16
FEWEST_TILES = 6


def in_tiles(fn: Callable[..., Any], config: ModelConfig, x: jax.Array, *others: jax.Array) -> Any:
    """`fn(x, *others)`, a tile of tokens at a time if that lowers a layer's peak of memory.

    `fn` must treat each token alone. The backward pass computes each tile again. That is free under
    `remat=full`, which would compute them all again, and the other settings promise not to.
    """
    if x.ndim < 3 or any(map(jax.export.is_symbolic_dim, x.shape)):
        return fn(x, *others)
    rows, length, hidden = len(x), x.shape[1], config.mlp_width
    if (where := placement.current.value) is not None:
        rows, hidden = math.ceil(rows / where.ways("batch")), math.ceil(hidden / where.ways("mlp"))
    return in_blocks(fn, tile_length(config, rows, length, hidden), x, *others)


def tile_length(config: ModelConfig, rows: int, length: int, hidden: int) -> int:
    """How much of a device's `rows` to take at a time, if each token has `hidden` values."""
    # The loop sums the weights' gradients in float32. That takes as much memory as tiles save on
    # about six times `width` tokens, so a shorter row is left whole.
    most = max(max(TILE // hidden, config.width) // rows, 1)
    if config.remat != "full" or length <= FEWEST_TILES * most:
        return length
    return int(2 ** math.floor(math.log2(most)))


def in_blocks(fn: Callable[..., Any], size: int, *arrays: Any, kept: Any = None) -> Any:
    """Maps `fn(*blocks)` over `size` tokens at a time, recomputing it in the backward pass.

    Arrays and results are [batch, length, ...]. `kept` is a `jax.checkpoint` policy, for values
    that are saved instead.
    """
    if arrays[0].shape[1] <= size:
        return fn(*arrays)
    return scan_blocks(lambda _, *blocks: (None, fn(*blocks)), size, None, *arrays, kept=kept)[1]


def scan_blocks(
    fn: Callable[..., Any], size: int, carry: Any, *arrays: Any, kept: Any = None
) -> tuple[Any, Any]:
    """As `in_blocks`, for `carry, results = fn(carry, *blocks)`. Zeros fill the last block."""
    length = jax.tree.leaves(arrays)[0].shape[1]
    count = (length + size - 1) // size

    def cut(x: jax.Array) -> jax.Array:
        if (missing := count * size - length) != 0:
            x = jnp.pad(x, [(0, 0), (0, missing), *[(0, 0)] * (x.ndim - 2)])
        return x.reshape(x.shape[0], count, size, *x.shape[2:]).swapaxes(0, 1)

    def join(x: jax.Array) -> jax.Array:
        return x.swapaxes(0, 1).reshape(x.shape[1], count * size, *x.shape[3:])[:, :length]

    run = jax.checkpoint(lambda carry, blocks: fn(carry, *blocks), prevent_cse=False, policy=kept)
    with over_tiles():
        carry, results = jax.lax.scan(run, carry, jax.tree.map(cut, arrays))
        return carry, jax.tree.map(join, results)
