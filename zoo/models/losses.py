"""Cross-entropy that keeps few logits, and keeps those narrow."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp

from zoo.models import layers, placement

if TYPE_CHECKING:
    from jaxtyping import Array, Float, Int

# The most logits that a device holds at once: 512 MiB in bfloat16. Each further block sends the
# head's gradient over the network once more.
MOST_LOGITS = 2**28


def mean(losses: jax.Array, weights: jax.Array) -> jax.Array:
    """0 if no target counts."""
    return jnp.sum(losses * weights) / jnp.maximum(weights.sum(), 1)


def perplexity(loss: float) -> float:
    return math.inf if loss > 700 else math.exp(loss)


def by_position(score: Callable[..., Any], model: Any, features: jax.Array, targets: Any) -> Any:
    """`score(logits, targets)`, with the head run on as many positions at a time as fit."""
    size = _block_length(len(features), features.shape[1], model.config.vocabulary)
    return layers.in_blocks(lambda _, x, y: score(model.logits(x), y), size, features, targets)


def _block_length(rows: int, length: int, vocabulary: int) -> int:
    where = placement.current.value
    if where is not None and not where.may_loop:
        return length
    ways = 1 if where is None else where.ways("batch") * where.ways("vocabulary")
    most = max(MOST_LOGITS * ways // (rows * vocabulary), 1)
    return length if most >= length else 1 << (most.bit_length() - 1)


@jax.custom_vjp
def cross_entropy(logits: Float[Array, "*at classes"], targets: Int[Array, "*at"]) -> jax.Array:
    """In float32. The backward pass keeps only the logits, as narrow as they came."""
    return _forward(logits, targets)[0]


def _forward(logits: jax.Array, targets: jax.Array) -> tuple[jax.Array, Any]:
    wide = logits.astype(jnp.float32)
    normaliser = jax.nn.logsumexp(wide, axis=-1)
    chosen = jnp.where(_is_target(logits, targets), wide, 0).sum(-1)
    return normaliser - chosen, (logits, targets, normaliser)


def _backward(residuals: Any, gradient: jax.Array) -> tuple[jax.Array, None]:
    logits, targets, normaliser = residuals
    chances = jnp.exp(logits.astype(jnp.float32) - normaliser[..., None])
    errors = jnp.where(_is_target(logits, targets), chances - 1, chances)
    return (errors * gradient[..., None]).astype(logits.dtype), None


def _is_target(logits: jax.Array, targets: jax.Array) -> jax.Array:
    """A comparison fuses and splits over devices, where a lookup's gradient would do neither."""
    return targets[..., None] == jnp.arange(logits.shape[-1])


cross_entropy.defvjp(_forward, _backward)
