"""Loops: over a stack of layers, and over blocks of tokens."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from zoo.models.config import ModelConfig
from zoo.models.layers.common import axes_of, stream

# The `jax.checkpoint` policy for each `model.remat`: what a layer saves beside its input.
_KEPT = {"matmuls": jax.checkpoint_policies.dots_with_no_batch_dims_saveable, "full": None}


def stack(make: Callable[[nnx.Rngs], nnx.Module], count: int, rngs: nnx.Rngs) -> Any:
    """One block whose parameters hold `count` layers along a leading axis."""
    blocks = nnx.vmap(lambda key: make(nnx.Rngs(key)))(jax.random.split(rngs.params(), count))
    for _, param in nnx.iter_graph(blocks):
        if isinstance(param, nnx.Param):
            param.set_metadata(out_sharding=("layers", *axes_of(param)))
    return blocks


def scan(
    blocks: nnx.Module,
    config: ModelConfig,
    x: jax.Array,
    key: jax.Array | None,
    context: Any,
    caches: Any = None,
) -> tuple[jax.Array, Any]:
    """Runs `x, cache = block(x, key, context, cache)` for each layer of a stack."""
    graphdef, layers = nnx.split(blocks)
    keys = None if key is None else jax.random.split(key, config.layers)
    indices = jnp.arange(config.layers)

    def run(x: jax.Array, layer: Any) -> tuple[jax.Array, Any]:
        state, key, cache, index = layer
        x, cache = nnx.merge(graphdef, state)(stream(x), key, context._replace(layer=index), cache)
        return stream(x), cache

    if config.remat != "none":
        # A scan already keeps the compiler from sharing the recomputed work.
        run = jax.checkpoint(run, prevent_cse=False, policy=_KEPT[config.remat])
    # A loop of a few layers saves little compile time, and costs a CPU much in stacking values.
    unroll = config.layers <= 4 and config.remat == "none"
    return jax.lax.scan(run, stream(x), (layers, keys, caches, indices), unroll=unroll)


def in_blocks(fn: Callable[..., Any], size: int, *arrays: Any) -> Any:
    """Maps `fn(index, *blocks)` over `size` tokens at a time, recomputing it in the backward pass.

    Arrays and results are [batch, length, ...]. If one block holds them all, `index` is None.
    """
    length = arrays[0].shape[1]
    if length <= size:
        return fn(None, *arrays)
    count = -(-length // size)

    def cut(x: jax.Array) -> jax.Array:
        if missing := count * size - length:
            x = jnp.pad(x, [(0, missing * (axis == 1)) for axis in range(x.ndim)])
        return x.reshape(len(x), count, size, *x.shape[2:]).swapaxes(0, 1)

    def join(x: jax.Array) -> jax.Array:
        return x.swapaxes(0, 1).reshape(x.shape[1], count * size, *x.shape[3:])[:, :length]

    run = jax.checkpoint(lambda block: fn(*block), prevent_cse=False)
    return jax.tree.map(join, jax.lax.map(run, (jnp.arange(count), *jax.tree.map(cut, arrays))))
