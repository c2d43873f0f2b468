"""Self-attention: causal or padded, with grouped queries and a key-value cache."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx

from zoo.models import layers
from zoo.models.config import ModelConfig

# A layer's keys and values, each [batch, capacity, key heads, head width].
KeyValues = tuple[jax.Array, jax.Array]


class Context(NamedTuple):
    """What all layers of one call share."""

    positions: jax.Array  # [length]
    mask: jax.Array | None = None  # an encoder's: [batch, length], false at padding


class Attention(nnx.Module):
    def __init__(
        self, config: ModelConfig, rngs: nnx.Rngs, *, out_std: float, bias: bool = True
    ) -> None:
        self.config = config
        self.query, self.key, self.value = (
            layers.linear({"embed": config.width, "heads": n * config.head_width}, rngs, bias=bias)
            for n in (config.heads, config.key_heads, config.key_heads)
        )
        outward = {"heads": config.width, "embed": config.width}
        self.out = layers.linear(outward, rngs, bias=bias, std=out_std)

    def __call__(
        self,
        x: jax.Array,
        dropout_key: jax.Array | None,
        context: Context,
        cache: KeyValues | None = None,
    ) -> tuple[jax.Array, KeyValues | None]:
        config, positions = self.config, context.positions
        shape = (*x.shape[:-1], -1, config.head_width)
        query, key, value = (
            layer(x).reshape(shape) for layer in (self.query, self.key, self.value)
        )
        if config.positions == "rotary":
            query, key = (layers.rotate(y, positions, config.rotary_base) for y in (query, key))
        if cache is not None:
            key, value = cache = (
                _write(cache[0], key, positions),
                _write(cache[1], value, positions),
            )
        if (group := config.heads // config.key_heads) > 1:
            key, value = (jnp.repeat(y, group, axis=2) for y in (key, value))

        scores = jnp.einsum("bqhd,bkhd->bhqk", query * shape[-1] ** -0.5, key).astype(jnp.float32)
        if not config.is_encoder:
            scores = jnp.where(positions[:, None] >= jnp.arange(key.shape[1]), scores, -jnp.inf)
        elif context.mask is not None:
            scores = jnp.where(context.mask[:, None, None], scores, -jnp.inf)
        weights = jax.nn.softmax(scores).astype(value.dtype)
        weights = layers.dropout(weights, config.attention_dropout, dropout_key, 2)
        return self.out(jnp.einsum("bhqk,bkhd->bqhd", weights, value).reshape(x.shape)), cache


def _write(held: jax.Array, new: jax.Array, positions: jax.Array) -> jax.Array:
    return jax.lax.dynamic_update_slice_in_dim(held, new.astype(held.dtype), positions[0], axis=1)
