"""The pre-norm causal transformer that all families but the encoders are made from."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx

from zoo.errors import UserError
from zoo.models import layers
from zoo.models.config import ModelConfig
from zoo.models.layers import routing
from zoo.models.layers.attention import Attention, Context
from zoo.models.layers.masks import Mask, positions_in

if TYPE_CHECKING:
    from jaxtyping import Array, Float, Int


class Parts(NamedTuple):
    """The layers in which one `Decoder` differs from another.

    Attributes:
      norm: makes a normalization layer, as `norm(config, rngs)`.
      mlp: makes a block's feed-forward layer, as `mlp(config, rngs, out_std=...)`. `out_std` is
        the standard deviation to initialize its output projection with. A `MixtureOfExperts`, or a
        subclass, is called as `y, load = mlp(x, is_token)`, and any other as `y = mlp(x)`.
      attention_bias: whether attention's projections have biases.
      out_bias: false to leave out the bias of attention's output projection alone.
      query_key_norm: makes a norm for each head's query, and one for its key, as
        `norm(config, rngs, per_head=True)`.
      post_norms: whether the results of attention and of the MLP are normalized too.
      embedding_scale: multiplies the token embeddings, but not a tied head.
      mixer: makes a layer to use in place of attention, as `mixer(config, rngs, out_std=...)`. It
        is called as `y, cache = mixer(x, key, context, cache)`, and its `empty_cache(batch,
        capacity)` makes one layer's cache, of zeros. To make room for more tokens, `generate`
        copies each of its arrays into the start of a larger one.
      block: a subclass of `Block` to use in its place.
      config: the shape of this layer, where that isn't the model's.
    """

    norm: Callable[[ModelConfig, nnx.Rngs], nnx.Module]
    mlp: Callable[..., nnx.Module]
    attention_bias: bool
    out_bias: bool = True
    query_key_norm: Callable[..., nnx.Module] | None = None
    post_norms: bool = False
    embedding_scale: float = 1.0
    mixer: Callable[..., nnx.Module] | None = None
    block: type[Block] | None = None
    config: ModelConfig | None = None

    def decoder(self, config: ModelConfig, rngs: nnx.Rngs) -> Decoder:
        """A decoder whose every layer has these parts. It serves as a `Family`'s `model`."""
        return Decoder(config, self, rngs)


class Cache(NamedTuple):
    """What a decoder keeps of the tokens that it has read, for generating text.

    Attributes:
      layers: what each stack's mixer keeps, by the stack's first layer. Each mixer has a type of
        its own, whose arrays are `[layers, batch, ...]`. Attention keeps keys and values, and a
        call returns them in the compute dtype.
      length: how many tokens each row has cached, `[batch]`.
    """

    layers: Any
    length: jax.Array

    @classmethod
    def empty(cls, config: ModelConfig, batch: int, capacity: int) -> Cache:
        """A cache with room for `capacity` tokens in each of `batch` sequences."""
        model: Decoder = nnx.eval_shape(lambda: config.traits.model(config, nnx.Rngs(0)))
        return model.empty_cache(batch, capacity)

    def emptied(self, rows: Any) -> Cache:
        """This cache, with nothing in the rows where the booleans `rows` are true."""

        def cleared(array: jax.Array) -> jax.Array:
            return jnp.where(jnp.expand_dims(rows, range(1, array.ndim - 1)), 0, array)

        return Cache(jax.tree.map(cleared, self.layers), jnp.where(rows, 0, self.length))


class Block(nnx.Module):
    def __init__(self, config: ModelConfig, parts: Parts, rngs: nnx.Rngs) -> None:
        out_std = layers.INIT_STD / (2 * config.layers) ** 0.5
        self.dropout, self.is_parallel = config.dropout, config.parallel_residual
        self.multiplier = config.residual_multiplier
        self.attention_norm = parts.norm(config, rngs)
        attention = functools.partial(
            Attention, bias=parts.attention_bias, out_bias=parts.out_bias, norm=parts.query_key_norm
        )
        self.attention = (parts.mixer or attention)(config, rngs, out_std=out_std)
        self.mlp_norm = parts.norm(config, rngs)
        self.mlp = parts.mlp(config, rngs, out_std=out_std)
        self.has_post_norms = parts.post_norms
        if parts.post_norms:
            self.post_attention_norm = parts.norm(config, rngs)
            self.post_mlp_norm = parts.norm(config, rngs)

    def __call__(
        self, x: jax.Array, key: jax.Array | None, context: Context, cache: Any
    ) -> tuple[jax.Array, Any, layers.Load | None]:
        attended, cache = self.attention(self.attention_norm(x), key, context, cache)
        if self.has_post_norms:
            attended = self.post_attention_norm(layers.stream(attended))
        halfway = layers.stream(x + self._branch(attended, key, 0))
        fed, load = self._feed(x if self.is_parallel else halfway, context)
        if self.has_post_norms:
            fed = self.post_mlp_norm(layers.stream(fed))
        return halfway + self._branch(fed, key, 1), cache, load

    def _feed(self, x: jax.Array, context: Context) -> tuple[jax.Array, layers.Load | None]:
        """The MLP's result for the residual stream `x`, and its router's load."""
        if isinstance(self.mlp, layers.MixtureOfExperts):
            return self.mlp(self.mlp_norm(x), context.is_token)
        return self.mlp(self.mlp_norm(x)), None

    def _branch(self, y: jax.Array, key: jax.Array | None, site: int) -> jax.Array:
        """What a branch's result adds to the residual stream."""
        return layers.scaled(layers.dropout(y, self.dropout, key, site), self.multiplier)


class Decoder(layers.Stacked):
    """A pre-norm causal transformer. A new decoder family gives it other `Parts`.

    The blocks are one module, `blocks`, whose parameters have a leading axis of layers. If the
    layers differ, `blocks` holds such a stack for each group of like layers.

    Args:
      config: the model's shape, completed.
      parts: the norm, the MLP, and the other layers in which families differ; or a list, with
        those of each layer. The first also gives the embedding's scale and the final norm.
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

    def __init__(self, config: ModelConfig, parts: Parts | Sequence[Parts], rngs: nnx.Rngs) -> None:
        by_layer = [parts] * config.layers if isinstance(parts, Parts) else parts
        if len(by_layer) != config.layers:
            raise config.error("layers", f"needs as many Parts, and there are {len(by_layer)}")
        self.config, width = config, config.width
        self.embedding_scale = by_layer[0].embedding_scale * config.embedding_multiplier
        self.embed = layers.token_embedding(config, rngs)
        if config.positions == "learned":
            self.position_embed = layers.embedding("position", config.max_length, width, rngs)

        def block(parts: Parts, rngs: nnx.Rngs) -> Block:
            return (parts.block or Block)(parts.config or config, parts, rngs)

        self.build_blocks(block, by_layer, rngs)
        self.final_norm = by_layer[0].norm(config, rngs)
        self.head = layers.Head(config, rngs)

    def __call__(
        self,
        tokens: Int[Array, "batch length"],
        *,
        key: Array | None = None,
        cache: Cache | None = None,
        segments: Int[Array, "batch length"] | None = None,
        lengths: Int[Array, " batch"] | None = None,
    ) -> Any:
        """Computes the logits of each next token.

        Args:
          tokens: the ids, `[batch, length]`.
          key: a PRNG key, which turns dropout on.
          cache: the tokens before `tokens`. It must have room for these too.
          segments: for rows packed with several texts, `[batch, length]`: 1 for the first text's
            tokens, 2 for the next one's and so on, and 0 for padding at the end. Each text gets
            the logits that it would have alone.
          lengths: with a cache, how many of each row's tokens are real, `[batch]`. The others are
            padding, and aren't cached.

        Returns:
          Logits `[batch, length, vocabulary]`, or with a cache `(logits, new_cache)`.
        """
        features, cache, _ = self._run(tokens, key, cache, segments, lengths)
        return self.logits(features) if cache is None else (self.logits(features), cache)

    def features(
        self,
        tokens: Int[Array, "batch length"],
        *,
        key: Array | None = None,
        segments: Int[Array, "batch length"] | None = None,
    ) -> Float[Array, "batch length embed"]:
        """The final hidden states, which `logits` takes. The arguments are `__call__`'s."""
        return self.forward(tokens, key=key, segments=segments)[0]

    def forward(
        self, tokens: jax.Array, *, key: jax.Array | None = None, segments: jax.Array | None = None
    ) -> tuple[jax.Array, dict[str, jax.Array]]:
        """As `features`, and also the routers' metrics, which are empty for a dense model.

        They are `balance_loss`, which has its coefficient and is to be added to a training loss,
        `expert_load` and `idle_experts`. Padding, where `segments` is 0, counts in none.
        """
        features, _, load = self._run(tokens, key, None, segments)
        return features, {} if load is None else routing.balance_metrics(self.config, load)

    def logits(self, features: Float[Array, "*at embed"]) -> Float[Array, "*at vocabulary"]:
        """Applies the output layer to `features`. A loss may do so a few positions at a time."""
        return self.head(layers.stream(features), self.embed)

    def empty_cache(self, batch: int, capacity: int) -> Cache:
        """As `Cache.empty`, but in the dtypes of this model's policy from the start."""
        layers.check_length(self.config, capacity)

        def repeated(count: int, one: Any) -> Any:
            return jax.tree.map(lambda x: jnp.broadcast_to(x, (count, *x.shape)), one)

        held = {
            its.start: repeated(len(its), stack.attention.empty_cache(batch, capacity))
            for its, stack in self.stacks().items()
        }
        return Cache(held, jnp.zeros(batch, jnp.int32))

    def _run(
        self, tokens: jax.Array, key: Any, cache: Cache | None, segments: Any, lengths: Any = None
    ) -> tuple[jax.Array, Cache | None, layers.Load | None]:
        config = self.config
        layers.check_length(config, tokens.shape[1])
        x, context = self._embedded(tokens, _context(tokens, cache, segments, lengths))
        x = layers.dropout(x, config.dropout, key, config.layers)
        held = None if cache is None else self._in_own_dtypes(cache.layers)
        x, held, load = self.run_blocks(x, key, context, held)
        if cache is not None:
            cache = Cache(held, cache.length + context.is_token.sum(axis=1))
        return self.final_norm(x), cache, load

    def _embedded(self, tokens: jax.Array, context: Context) -> tuple[jax.Array, Context]:
        """The first block's input, and the context that all blocks get."""
        x = layers.scaled(self.embed(tokens), self.embedding_scale)
        if self.config.positions == "learned":
            x += self.position_embed(context.positions)
        return x, context

    def _in_own_dtypes(self, held: Any) -> Any:
        """`Cache.empty` knows no policy, and a scan can't change the dtypes that it carries."""

        def cast(array: jax.Array, own: Any) -> jax.Array:
            return array.astype(own.dtype) if jnp.issubdtype(array.dtype, jnp.floating) else array

        return jax.tree.map(cast, held, jax.eval_shape(lambda: self.empty_cache(1, 1).layers))


def _context(tokens: jax.Array, cache: Cache | None, segments: Any, lengths: Any) -> Context:
    """Where the tokens lie, and which of them are padding."""
    if segments is not None and cache is not None:
        raise UserError("a cache holds one text in each row; give it no segments")
    if lengths is not None and cache is None:
        raise UserError("lengths are for a call with a cache; mark other padding with segments")
    indices, is_token = jnp.arange(tokens.shape[1]), jnp.ones(tokens.shape, bool)
    if segments is not None:
        segments = jnp.asarray(segments, jnp.int32)
        mask = Mask(causal=True, segments=segments)
        return Context(indices, positions_in(segments), mask, segments != 0)
    if lengths is not None:
        is_token = indices < lengths[:, None]
    if cache is not None:
        # Padding takes position 0, since its own might lie past the end of the position table.
        indices = jnp.where(is_token, cache.length[:, None] + indices, 0)
    return Context(indices, indices, Mask(causal=True), is_token)
