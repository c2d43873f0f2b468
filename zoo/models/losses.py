"""Cross-entropy and KL divergence, a block of logits at a time, saved in their own dtype."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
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
    """The weighted mean of `losses`; 0 if all weights are 0."""
    return jnp.sum(losses * weights) / jnp.maximum(weights.sum(), 1)


def perplexity(loss: float) -> float:
    return math.inf if loss > 700 else math.exp(loss)


def by_position(
    score: Callable[..., Any],
    model: Any,
    features: jax.Array,
    targets: Any,
    beside: Sequence[tuple[Any, jax.Array]] = (),
) -> Any:
    """`score(logits, targets)`, with the head run on as many positions at a time as fit.

    `beside` has other models with their features. `score` gets their logits too, last.
    """
    others, their_features = [each for each, _ in beside], [x for _, x in beside]

    def block(own: jax.Array, targets: Any, *theirs: jax.Array) -> Any:
        further = (other.logits(x) for other, x in zip(others, theirs, strict=True))
        return score(model.logits(own), targets, *further)

    width = sum(each.config.vocabulary for each in (model, *others))
    size = _block_length(len(features), features.shape[1], width)
    return layers.in_blocks(block, size, features, targets, *their_features)


def _block_length(rows: int, length: int, vocabulary: int) -> int:
    """The whole length if its logits fit, and otherwise the largest power of two that does."""
    where = placement.current.value
    ways = 1 if where is None else where.ways("batch") * where.ways("vocabulary")
    most = max(MOST_LOGITS * ways // (rows * vocabulary), 1)
    return length if most >= length else 2 ** math.floor(math.log2(most))


@jax.custom_vjp
def cross_entropy(logits: Float[Array, "*at classes"], targets: Int[Array, "*at"]) -> jax.Array:
    """Softmax cross-entropy in float32. The backward pass saves the logits in their own dtype."""
    return _forward(logits, targets)[0]


def _forward(logits: jax.Array, targets: jax.Array) -> tuple[jax.Array, Any]:
    wide = logits.astype(jnp.float32)
    normaliser = jax.nn.logsumexp(wide, axis=-1)
    chosen = jnp.where(_is_target(logits, targets), wide, 0).sum(-1)
    return normaliser - chosen, (logits, targets, normaliser)


def _backward(residuals: Any, gradient: jax.Array) -> tuple[jax.Array, None]:
    logits, targets, normaliser = residuals
    probabilities = jnp.exp(logits.astype(jnp.float32) - normaliser[..., None])
    errors = jnp.where(_is_target(logits, targets), probabilities - 1, probabilities)
    return (errors * gradient[..., None]).astype(logits.dtype), None


def _is_target(logits: jax.Array, targets: jax.Array) -> jax.Array:
    """A one-hot mask. Unlike a gather's gradient, it fuses and can be sharded."""
    return targets[..., None] == jnp.arange(logits.shape[-1])


cross_entropy.defvjp(_forward, _backward)


def kl_divergence(logits: jax.Array, taught: jax.Array) -> jax.Array:
    """KL(teacher ‖ student) in float32, from their logits. The teacher's get no gradient.

    The two tables may be padded differently. The teacher's further logits are left out, and the
    student's are tokens that the teacher never predicts.
    """
    return _kl(logits, jax.lax.stop_gradient(taught[..., : logits.shape[-1]]))


@jax.custom_vjp
def _kl(logits: jax.Array, taught: jax.Array) -> jax.Array:
    return _kl_forward(logits, taught)[0]


def _kl_forward(logits: jax.Array, taught: jax.Array) -> tuple[jax.Array, Any]:
    saved = [(x, jax.nn.logsumexp(x.astype(jnp.float32), axis=-1)) for x in (logits, taught)]
    ours, theirs = (_log_probabilities(*each) for each in saved)
    return jnp.sum(jnp.exp(theirs) * (theirs - ours[..., : taught.shape[-1]]), axis=-1), saved


def _kl_backward(saved: Any, gradient: jax.Array) -> tuple[jax.Array, None]:
    ours, theirs = (jnp.exp(_log_probabilities(*each)) for each in saved)
    if missing := ours.shape[-1] - theirs.shape[-1]:
        theirs = jnp.pad(theirs, [(0, 0)] * gradient.ndim + [(0, missing)])
    (logits, _), _ = saved
    return ((ours - theirs) * gradient[..., None]).astype(logits.dtype), None


def _log_probabilities(logits: jax.Array, normaliser: jax.Array) -> jax.Array:
    return logits.astype(jnp.float32) - normaliser[..., None]


_kl.defvjp(_kl_forward, _kl_backward)
