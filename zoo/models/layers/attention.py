"""Self-attention: causal, padded or packed, with grouped queries and a key-value cache."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx

from zoo.models import placement
from zoo.models.config import ModelConfig
from zoo.models.layers import common, dot_product, loops, rotary
from zoo.models.layers.caches import KeyValues
from zoo.models.layers.masks import Mask

if TYPE_CHECKING:
    from jaxtyping import Array, Float, Int


class Context(NamedTuple):
    """What a layer knows of its call, beside the activations."""

    indices: Int[Array, "*batch length"]  # where the tokens lie in their row, or in the cache
    positions: Int[Array, "*batch length"]  # where they lie in their own text
    mask: Mask
    is_token: Any = None  # in a decoder, booleans [batch, length] that are false at padding
    layer: Any = None  # its index, which `run_blocks` fills in
    tokens: Any = None  # the ids, if the family's blocks read them
    layer_input: Any = None  # arrays with a leading axis of layers, of which a block gets its own
    shared: Any = None  # the cache that the layer `Stacked.source_of(layer)` returned


class Attention(nnx.Module):
    """Self-attention. With other options than `Parts` has, a partial of it is a `Parts.mixer`.

    Args:
      config: the layer's shape.
      rngs: the random streams for the weights.
      out_std: the standard deviation to initialize the output projection with.
      bias: whether the projections have biases.
      out_bias: false to leave out the output projection's bias alone.
      norm: makes the norms of each head's query and key, as `norm(config, rngs, per_head=True)`.
      gated: whether each head's query is followed, in the same projection, by a gate. The gate's
        sigmoid multiplies that head's result.
      sinks: whether each head learns a score that takes a share of its softmax, and has no value.
    """

    def __init__(
        self,
        config: ModelConfig,
        rngs: nnx.Rngs,
        *,
        out_std: float,
        bias: bool = True,
        out_bias: bool = True,
        norm: Callable[..., nnx.Module] | None = None,
        gated: bool = False,
        sinks: bool = False,
    ) -> None:
        self.config, self.is_gated = config, gated
        queries = 2 * config.heads if gated else config.heads
        self.query, self.key, self.value = (
            common.linear({"embed": config.width, "heads": n * config.head_width}, rngs, bias=bias)
            for n in (queries, config.key_heads, config.key_heads)
        )
        outward = {"heads": config.heads * config.head_width, "embed": config.width}
        self.out = common.linear(outward, rngs, bias=bias and out_bias, std=out_std)
        self.has_norms = norm is not None
        if norm is not None:
            self.query_norm, self.key_norm = (norm(config, rngs, per_head=True) for _ in range(2))
        self.sinks = nnx.Param(jnp.zeros(config.heads), **common.axes("heads")) if sinks else None

    def __call__(
        self,
        x: Float[Array, "batch length embed"],
        dropout_key: jax.Array | None,
        context: Context,
        cache: KeyValues | None = None,
    ) -> tuple[jax.Array, Any]:
        config, sliding = self.config, _is_sliding(self.config, context.layer)
        project = functools.partial(self._project, sliding)
        positions = jnp.atleast_2d(context.positions)
        query, key, value, gate = loops.in_tiles(project, config, x, positions)
        seen, cache = self._remember(key, value, context, cache)
        is_cached = isinstance(seen, KeyValues)
        key, value = seen.read(query.shape[1]) if is_cached else seen
        if is_cached and common.shares_scales(self):
            # Otherwise the form would depend on the cache's capacity, and so on other rows.
            # A coarse format would magnify the difference in rounding.
            config = dataclasses.replace(config, attention="plain")

        sinks = None if self.sinks is None else jnp.tile(self.sinks[...], (len(x), 1))
        mask = context.mask.within(config.window, sliding, key.shape[1])
        attend = dot_product.choose(
            config,
            query.shape,
            mask,
            context.indices,
            dropout_key,
            cached=is_cached,
            has_sinks=sinks is not None,
        )
        attended = attend(query, key, value, mask, sinks)
        return loops.in_tiles(self._merge, config, attended, gate), cache

    def empty_cache(self, batch: int, capacity: int) -> KeyValues:
        """One layer's cache. Every mixer has this method, and its arrays start with the batch."""
        shape = (batch, self.config.key_heads, capacity, self.config.head_width)
        # The matmuls round keys and values to the compute dtype, so the cache needs no more.
        dtype = common.compute_dtype(self)
        return KeyValues(jnp.zeros(shape, dtype), jnp.zeros(shape, dtype))

    def _project(self, sliding: Any, x: jax.Array, positions: jax.Array) -> tuple[Any, ...]:
        """The scaled queries, the keys, the values, and the gates or None."""
        config = self.config
        query, key, value = (self._heads(layer(x)) for layer in (self.query, self.key, self.value))
        gate = None
        if self.is_gated:
            query, gate = jnp.split(query.reshape(*x.shape[:-1], config.heads, -1), 2, axis=-1)
        if self.has_norms:
            query, key = self.query_norm(query), self.key_norm(key)
        query, key = self._rotated(sliding, positions, query, key)
        return query * config.score_scale, key, value, gate

    def _heads(self, projected: jax.Array) -> jax.Array:
        projected = placement.constrain(projected, "batch", "length", "heads")
        return projected.reshape(*projected.shape[:-1], -1, self.config.head_width)

    def _rotated(self, sliding: Any, positions: jax.Array, *heads: jax.Array) -> list[jax.Array]:
        if self.config.positions != "rotary":
            return list(heads)
        return [rotary.rotated(self.config, sliding, y, positions) for y in heads]

    def _remember(self, key: Any, value: Any, context: Context, cache: Any) -> tuple[Any, Any]:
        """What the queries attend to, as a cache or as keys and values; and the cache to return."""
        if cache is None:
            return (key, value), None
        dtype = common.compute_dtype(self)
        key, value = key.astype(dtype), value.astype(dtype)
        cache = cache.written(key, value, context.indices, context.is_token)
        return cache, cache

    def _merge(self, attended: jax.Array, gate: jax.Array | None) -> jax.Array:
        if gate is not None:
            attended *= jax.nn.sigmoid(gate)
        attended = attended.reshape(*attended.shape[:2], -1)
        return self.out(placement.constrain(attended, "batch", "length", "heads"))


def _is_sliding(config: ModelConfig, layer: Any) -> jax.Array | bool:
    """Whether a layer is local. It is a traced value only where layers differ."""
    local = config.local_layers
    return local[0] if len(set(local)) == 1 else jnp.asarray(local)[layer]
