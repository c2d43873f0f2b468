"""The pre-norm causal transformer that all families but the encoders are made from."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx

from zoo.errors import UserError
from zoo.models import layers
from zoo.models.config import ModelConfig
from zoo.models.layers.attention import Attention, Context, KeyValues
from zoo.models.layers.masks import Mask, positions_in

if TYPE_CHECKING:
    from jaxtyping import Array, Float, Int


class Parts(NamedTuple):
    """The layers in which one `Decoder` differs from another.

    Attributes:
      norm: makes a normalization layer, as `norm(config, rngs)`.
      mlp: makes a block's feed-forward layer, as `mlp(config, rngs, out_std=...)`. `out_std` is
        the standard deviation to initialize its output projection with.
      attention_bias: whether attention's projections have biases.
      out_bias: false to leave out the bias of attention's output projection alone.
      query_key_norm: makes a norm for each head's query, and one for its key, as
        `norm(config, rngs, per_head=True)`.
      post_norms: whether the results of attention and of the MLP are normalized too.
      embedding_scale: multiplies the token embeddings, but not a tied head.
    """

    norm: Callable[[ModelConfig, nnx.Rngs], nnx.Module]
    mlp: Callable[..., nnx.Module]
    attention_bias: bool
    out_bias: bool = True
    query_key_norm: Callable[..., nnx.Module] | None = None
    post_norms: bool = False
    embedding_scale: float = 1.0


class Cache(NamedTuple):
    """A decoder's key-value cache, for generating text.

    Attributes:
      layers: the keys and the values, each `[layers, batch, capacity, key heads, head width]`.
      length: how many tokens are cached. Entries past them are masked out.
    """

    layers: KeyValues
    length: jax.Array

    @classmethod
    def empty(cls, config: ModelConfig, batch: int, capacity: int) -> Cache:
        """A cache with room for `capacity` tokens in each of `batch` sequences."""
        layers.check_length(config, capacity)
        shape = (config.layers, batch, capacity, config.key_heads, config.head_width)
        return cls((jnp.zeros(shape), jnp.zeros(shape)), jnp.int32(0))


class Block(nnx.Module):
    def __init__(self, config: ModelConfig, parts: Parts, rngs: nnx.Rngs) -> None:
        out_std = layers.INIT_STD / (2 * config.layers) ** 0.5
        self.dropout, self.is_parallel = config.dropout, config.parallel_residual
        self.attention_norm = parts.norm(config, rngs)
        self.attention = Attention(
            config,
            rngs,
            out_std=out_std,
            bias=parts.attention_bias,
            out_bias=parts.out_bias,
            norm=parts.query_key_norm,
        )
        self.mlp_norm = parts.norm(config, rngs)
        self.mlp = parts.mlp(config, rngs, out_std=out_std)
        self.has_post_norms = parts.post_norms
        if parts.post_norms:
            self.post_attention_norm = parts.norm(config, rngs)
            self.post_mlp_norm = parts.norm(config, rngs)

    def __call__(
        self, x: jax.Array, key: jax.Array | None, context: Context, cache: KeyValues | None
    ) -> tuple[jax.Array, KeyValues | None]:
        attended, cache = self.attention(self.attention_norm(x), key, context, cache)
        if self.has_post_norms:
            attended = self.post_attention_norm(layers.stream(attended))
        halfway = layers.stream(x + layers.dropout(attended, self.dropout, key, 0))
        fed = self.mlp(self.mlp_norm(x if self.is_parallel else halfway))
        if self.has_post_norms:
            fed = self.post_mlp_norm(layers.stream(fed))
        return halfway + layers.dropout(fed, self.dropout, key, 1), cache


class Decoder(nnx.Module):
    """A pre-norm causal transformer. A new decoder family gives it other `Parts`.

    The blocks are one module, `blocks`, whose parameters have a leading axis of layers.

    Args:
      config: the model's shape, completed.
      parts: the norm, the MLP, and the other layers in which families differ.
      rngs: the random streams for the weights.

    Examples:
      >>> import jax.numpy as jnp
      >>> from flax import nnx
      >>> from zoo.models import Decoder, ModelConfig, Parts, layers
      >>> config = ModelConfig(layers=1, width=16).completed(vocabulary=32, length=8)
      >>> parts = Parts(layers.rms_norm, layers.MLP, attention_bias=False)
      >>> model = Decoder(config, parts, nnx.Rngs(0))
      >>> model(jnp.zeros((2, 8), int)).shape
      (2, 8, 32)
    """

    def __init__(self, config: ModelConfig, parts: Parts, rngs: nnx.Rngs) -> None:
        self.config, width = config, config.width
        self.embedding_scale = parts.embedding_scale
        self.embed = layers.embedding("vocabulary", config.vocabulary, width, rngs)
        if config.positions == "learned":
            self.position_embed = layers.embedding("position", config.max_length, width, rngs)
        self.blocks = layers.stack(lambda rngs: Block(config, parts, rngs), config.layers, rngs)
        self.final_norm = parts.norm(config, rngs)
        self.head = layers.Head(config, rngs)

    def __call__(
        self,
        tokens: Int[Array, "batch length"],
        *,
        key: Array | None = None,
        cache: Cache | None = None,
        segments: Int[Array, "batch length"] | None = None,
    ) -> Any:
        """Computes the logits of each next token.

        Args:
          tokens: the ids, `[batch, length]`.
          key: a PRNG key, which turns dropout on.
          cache: the tokens before `tokens`. It must have room for these too.
          segments: for rows packed with several texts, `[batch, length]`: 1 for the first text's
            tokens, 2 for the next one's and so on, and 0 for padding at the end. Each text gets
            the logits that it would have alone.

        Returns:
          Logits `[batch, length, vocabulary]`, or with a cache `(logits, new_cache)`.
        """
        features, cache = self._run(tokens, key, cache, segments)
        return self.logits(features) if cache is None else (self.logits(features), cache)

    def features(
        self,
        tokens: Int[Array, "batch length"],
        *,
        key: Array | None = None,
        segments: Int[Array, "batch length"] | None = None,
    ) -> Float[Array, "batch length embed"]:
        """The final hidden states, which `logits` takes. The arguments are `__call__`'s."""
        return self._run(tokens, key, None, segments)[0]

    def logits(self, features: Float[Array, "*at embed"]) -> Float[Array, "*at vocabulary"]:
        """Applies the output layer to `features`. A loss may do so a few positions at a time."""
        return self.head(layers.stream(features), self.embed)

    def _run(
        self, tokens: jax.Array, key: jax.Array | None, cache: Cache | None, segments: Any
    ) -> tuple[jax.Array, Cache | None]:
        config, length = self.config, tokens.shape[1]
        layers.check_length(config, length)
        if segments is not None and cache is not None:
            raise UserError("a cache holds one text in each row; give it no segments")
        indices = jnp.arange(length) if cache is None else cache.length + jnp.arange(length)
        segments = None if segments is None else jnp.asarray(segments, jnp.int32)
        positions = indices if segments is None else positions_in(segments)
        context = Context(indices, positions, Mask(causal=True, segments=segments))
        x = self.embed(tokens)
        if self.embedding_scale != 1:
            x *= self.embedding_scale
        if config.positions == "learned":
            x += self.position_embed(positions)
        x = layers.dropout(x, config.dropout, key, config.layers)
        held = None if cache is None else cache.layers
        x, held = layers.scan(self.blocks, config, x, key, context, held)
        return self.final_norm(x), None if cache is None else Cache(held, cache.length + length)
