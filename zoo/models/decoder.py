"""The pre-norm causal transformer that GPT and LLaMA are made from."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx

from zoo.models import layers
from zoo.models.config import ModelConfig
from zoo.models.layers.attention import Attention, Context, KeyValues

if TYPE_CHECKING:
    from jaxtyping import Array, Float, Int


class Parts(NamedTuple):
    """What a family chooses."""

    norm: Callable[[ModelConfig, nnx.Rngs], nnx.Module]
    mlp: Callable[..., nnx.Module]
    attention_bias: bool


class Cache(NamedTuple):
    """The keys and values of the first `length` tokens. Whatever lies past them is never read."""

    layers: KeyValues  # with a leading axis of layers
    length: jax.Array

    @classmethod
    def empty(cls, config: ModelConfig, batch: int, capacity: int) -> Cache:
        layers.check_length(config, capacity)
        shape = (config.layers, batch, capacity, config.key_heads, config.head_width)
        return cls((jnp.zeros(shape), jnp.zeros(shape)), jnp.int32(0))


class Block(nnx.Module):
    def __init__(self, config: ModelConfig, parts: Parts, rngs: nnx.Rngs) -> None:
        out_std = layers.INIT_STD / (2 * config.layers) ** 0.5
        self.dropout = config.dropout
        self.attention_norm = parts.norm(config, rngs)
        self.attention = Attention(config, rngs, out_std=out_std, bias=parts.attention_bias)
        self.mlp_norm = parts.norm(config, rngs)
        self.mlp = parts.mlp(config, rngs, out_std=out_std)

    def __call__(
        self, x: jax.Array, key: jax.Array | None, context: Context, cache: KeyValues | None
    ) -> tuple[jax.Array, KeyValues | None]:
        attended, cache = self.attention(self.attention_norm(x), key, context, cache)
        x = layers.stream(x + layers.dropout(attended, self.dropout, key, 0))
        return x + layers.dropout(self.mlp(self.mlp_norm(x)), self.dropout, key, 1), cache


class Decoder(nnx.Module):
    def __init__(self, config: ModelConfig, parts: Parts, rngs: nnx.Rngs) -> None:
        self.config = config
        self.embed = layers.embedding("vocabulary", config.vocabulary, config.width, rngs)
        if config.positions == "learned":
            self.position_embed = layers.embedding(
                "position", config.max_length, config.width, rngs
            )
        self.blocks = layers.stack(lambda rngs: Block(config, parts, rngs), config.layers, rngs)
        self.final_norm = parts.norm(config, rngs)
        self.head = layers.Head(config, rngs)

    def __call__(
        self,
        tokens: Int[Array, "batch length"],
        *,
        key: Array | None = None,
        cache: Cache | None = None,
    ) -> Any:
        """Logits [batch, length, vocabulary] for `tokens` [batch, length].

        `key` turns dropout on. With a `cache` that has room for them, `tokens` follow those
        that it holds, and the result is `(logits, cache)`.
        """
        features, cache = self._run(tokens, key, cache)
        return self.logits(features) if cache is None else (self.logits(features), cache)

    def features(
        self, tokens: Int[Array, "batch length"], *, key: Array | None = None
    ) -> Float[Array, "batch length embed"]:
        """What the head reads."""
        return self._run(tokens, key, None)[0]

    def logits(self, features: Float[Array, "*at embed"]) -> Float[Array, "*at vocabulary"]:
        return self.head(layers.stream(features), self.embed)

    def _run(
        self, tokens: jax.Array, key: jax.Array | None, cache: Cache | None
    ) -> tuple[jax.Array, Cache | None]:
        config, length = self.config, tokens.shape[1]
        layers.check_length(config, length)
        positions = jnp.arange(length) if cache is None else cache.length + jnp.arange(length)
        x = self.embed(tokens)
        if config.positions == "learned":
            x += self.position_embed(positions)
        x = layers.dropout(x, config.dropout, key, config.layers)
        held = None if cache is None else cache.layers
        x, held = layers.scan(self.blocks, config, x, key, Context(positions), held)
        return self.final_norm(x), None if cache is None else Cache(held, cache.length + length)
