"""Layers that the families share.

Every parameter names its axes: layers, vocabulary, position, embed, heads and mlp, and in encoders
segment, hidden and classes. Sharding, weight decay and figures by layer all go by those names.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from policies import scaling
from zoo.errors import UserError
from zoo.models.config import ModelConfig
from zoo.models.placement import constrain

INIT_STD = 0.02
ACTIVATIONS: dict[str, Callable[[jax.Array], jax.Array]] = {
    "gelu": functools.partial(jax.nn.gelu, approximate=False),
    "gelu_tanh": jax.nn.gelu,
    "relu": jax.nn.relu,
    "silu": jax.nn.silu,
}
# What a layer keeps for the backward pass, beside its input.
_KEPT = {"matmuls": jax.checkpoint_policies.dots_with_no_batch_dims_saveable, "full": None}


def axes(*names: str) -> dict[str, Any]:
    """A parameter's metadata. The trainer maps the names to a mesh, so a model needs none."""
    return {"out_sharding": names, "eager_sharding": False}


def axes_of(param: nnx.Variable[Any]) -> tuple[str, ...]:
    return tuple(param.get_metadata()["out_sharding"])


class Dense(nnx.Linear):
    def __call__(self, inputs: jax.Array, out_sharding: Any = None) -> jax.Array:
        return _on_rows(super().__call__, inputs)


def _on_rows(product: Callable[[jax.Array], jax.Array], x: jax.Array) -> jax.Array:
    """With two axes of tokens, a CPU makes a transposed copy for each weight's gradient."""
    return product(x.reshape(-1, x.shape[-1])).reshape(*x.shape[:-1], -1)


def linear(
    sizes: dict[str, int], rngs: nnx.Rngs, *, bias: bool = True, std: float = INIT_STD
) -> nnx.Linear:
    """A dense layer from the first axis in `sizes` to the second."""
    (first, inputs), (second, outputs) = sizes.items()
    return Dense(
        inputs,
        outputs,
        use_bias=bias,
        kernel_init=nnx.initializers.normal(std),
        kernel_metadata=axes(first, second),
        bias_metadata=axes(second),
        rngs=rngs,
    )


def embedding(name: str, count: int, width: int, rngs: nnx.Rngs) -> nnx.Embed:
    init = nnx.initializers.normal(INIT_STD)
    return nnx.Embed(
        count, width, embedding_init=init, embedding_metadata=axes(name, "embed"), rngs=rngs
    )


def layer_norm(config: ModelConfig, rngs: nnx.Rngs) -> nnx.LayerNorm:
    return nnx.LayerNorm(
        config.width,
        epsilon=config.epsilon,
        use_fast_variance=False,
        scale_metadata=axes("embed"),
        bias_metadata=axes("embed"),
        rngs=rngs,
    )


def rms_norm(config: ModelConfig, rngs: nnx.Rngs) -> nnx.RMSNorm:
    return nnx.RMSNorm(
        config.width, epsilon=config.epsilon, scale_metadata=axes("embed"), rngs=rngs
    )


def check_length(config: ModelConfig, length: int) -> None:
    """A lookup past the end of the position table would give NaN."""
    if config.positions == "learned" and length > config.max_length:
        raise UserError(f"the model has {config.max_length} positions, not {length}; give fewer")


def activate(name: str, x: jax.Array) -> jax.Array:
    return scaling.activation(ACTIVATIONS[name])(x)


def dropout(x: jax.Array, rate: float, key: jax.Array | None, site: int) -> jax.Array:
    """Does nothing without a key. `site` tells apart the places that share one."""
    if key is None or not rate:
        return x
    keep = jax.random.bernoulli(jax.random.fold_in(key, site), 1 - rate, x.shape)
    return jnp.where(keep, x / (1 - rate), 0)


def stream(x: jax.Array) -> jax.Array:
    """Places the residual stream: split by row, and whole on each device of the tensor axis."""
    return constrain(x, "batch", "length", "embed")


def in_blocks(fn: Callable[..., Any], size: int, *arrays: Any) -> Any:
    """`fn(index, *blocks)` on `size` tokens at a time, keeping only its inputs for the gradient.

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


def rotate(x: jax.Array, positions: jax.Array, base: float = 10_000.0) -> jax.Array:
    """Rotary positions for `x` of shape [batch, length, heads, head width]."""
    half = x.shape[-1] // 2
    frequencies = jnp.asarray([base ** (-i / half) for i in range(half)], jnp.float32)
    angles = positions.astype(jnp.float32)[..., None, None] * frequencies
    cos, sin = jnp.cos(angles), jnp.sin(angles)
    first, second = jnp.split(x, 2, axis=-1)
    return jnp.concatenate([first * cos - second * sin, second * cos + first * sin], -1).astype(
        x.dtype
    )


class MLP(nnx.Module):
    def __init__(self, config: ModelConfig, rngs: nnx.Rngs, *, out_std: float) -> None:
        self.activation = config.activation_name
        self.up = linear({"embed": config.width, "mlp": config.mlp_width}, rngs)
        self.down = linear({"mlp": config.mlp_width, "embed": config.width}, rngs, std=out_std)

    def __call__(self, x: jax.Array) -> jax.Array:
        hidden = constrain(self.up(x), "batch", "length", "mlp")
        return self.down(activate(self.activation, hidden))


class Head(nnx.Module):
    """Logits over the vocabulary. A module even when tied, so that an override can name it."""

    def __init__(self, config: ModelConfig, rngs: nnx.Rngs) -> None:
        sizes = {"embed": config.width, "vocabulary": config.vocabulary}
        self.dense = None if config.tied_head else linear(sizes, rngs, bias=False)

    def __call__(self, x: jax.Array, embed: nnx.Embed) -> jax.Array:
        logits = _on_rows(embed.attend, x) if self.dense is None else self.dense(x)
        return constrain(logits, "batch", "length", "vocabulary")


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

    def run(x: jax.Array, layer: Any) -> tuple[jax.Array, Any]:
        state, key, cache = layer
        x, cache = nnx.merge(graphdef, state)(stream(x), key, context, cache)
        return stream(x), cache

    if config.remat != "none":
        # A scan already keeps the compiler from sharing the recomputed work.
        run = jax.checkpoint(run, prevent_cse=False, policy=_KEPT[config.remat])
    # A loop of a few layers saves little compile time, and costs a CPU much in stacking values.
    unroll = config.layers <= 4 and config.remat == "none"
    return jax.lax.scan(run, stream(x), (layers, keys, caches), unroll=unroll)
