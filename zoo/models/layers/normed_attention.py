"""Gemma 4's attention: with keys and values of its own, or with those of an earlier layer."""

from typing import Any

import jax
from flax import nnx

from zoo.models.config import ModelConfig
from zoo.models.layers.attention import Attention, Context
from zoo.models.layers.common import rms_norm


class NormedAttention(Attention):
    """Attention with norms on its queries, keys and values, and no factor on its scores.

    If later layers share its keys and values, it returns those even when it has no cache.
    """

    def __init__(self, config: ModelConfig, rngs: nnx.Rngs, *, out_std: float) -> None:
        super().__init__(config, rngs, out_std=out_std, bias=False, norm=rms_norm)
        self.value_norm = nnx.RMSNorm(
            config.head_width, epsilon=config.epsilon, use_scale=False, rngs=rngs
        )
        if config.keys_as_values:
            del self.value

    def _project(self, sliding: Any, x: jax.Array, positions: jax.Array) -> tuple[Any, ...]:
        query, key = self._heads(self.query(x)), self._heads(self.key(x))
        value = key if self.config.keys_as_values else self._heads(self.value(x))
        query, key = self._rotated(sliding, positions, self.query_norm(query), self.key_norm(key))
        return query, key, self.value_norm(value), None

    def _remember(self, key: Any, value: Any, context: Context, cache: Any) -> tuple[Any, Any]:
        seen, cache = super()._remember(key, value, context, cache)
        return seen, seen if self.config.kv_shared_layers else cache


class SharingAttention(Attention):
    """Attention to an earlier layer's keys and values. It has no cache of its own."""

    def __init__(self, config: ModelConfig, rngs: nnx.Rngs, *, out_std: float) -> None:
        super().__init__(config, rngs, out_std=out_std, bias=False, norm=rms_norm)
        del self.key, self.key_norm, self.value

    def empty_cache(self, batch: int, capacity: int) -> Any:
        return None

    def _project(self, sliding: Any, x: jax.Array, positions: jax.Array) -> tuple[Any, ...]:
        (query,) = self._rotated(sliding, positions, self.query_norm(self._heads(self.query(x))))
        return query, None, None, None

    def _remember(self, key: Any, value: Any, context: Context, cache: Any) -> tuple[Any, Any]:
        return context.shared, None
