"""The training objectives. A batch's keys say which one applies."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp

from zoo.models import layers, placement

if TYPE_CHECKING:  # benchmarks.accelerator runs without the packages that this imports
    from zoo.data import Batch

# The most logits that a device holds at once: 512 MiB in bfloat16. Each further block sends the
# head's gradient over the network once more.
MOST_LOGITS = 2**28


def weight(batch: Batch, key: jax.Array | None = None) -> jax.Array:
    """How many targets count."""
    return batch["weights"].sum()


def loss(model: Any, batch: Batch, key: jax.Array | None = None) -> jax.Array:
    """The mean cross-entropy in nats, plus that of next sentences; 0 if no target counts."""
    losses, sentence_logits = _by_target(cross_entropy, model, batch, key)
    if sentence_logits is not None:
        # Once for each target of its row, so that microbatches add up to the whole batch.
        losses += cross_entropy(sentence_logits, batch["next_sentence"])[:, None]
    return jnp.sum(losses * batch["weights"]) / jnp.maximum(weight(batch), 1)


def sums(model: Any, batch: Batch) -> dict[str, jax.Array]:
    """The targets' count, and sums over them to divide by it."""

    def measure(logits: jax.Array, targets: jax.Array) -> dict[str, jax.Array]:
        return {"loss": cross_entropy(logits, targets), "accuracy": logits.argmax(-1) == targets}

    figures, sentence_logits = _by_target(measure, model, batch, None)
    if sentence_logits is not None:
        right = sentence_logits.argmax(-1) == batch["next_sentence"]
        figures["next_sentence_accuracy"] = right[:, None]
    totals = {name: jnp.sum(values * batch["weights"]) for name, values in figures.items()}
    return {**totals, "targets": weight(batch)}


def _by_target(
    measure: Callable[[jax.Array, jax.Array], Any], model: Any, batch: Batch, key: jax.Array | None
) -> tuple[Any, jax.Array | None]:
    """`measure(logits, targets)`, and the logits of next sentences if the batch has them."""
    extras = {name: batch[name] for name in ("mask", "segments") if name in batch}
    if model.config.labels:
        return measure(model(batch["inputs"], key=key, **extras), batch["targets"]), None
    features = model.features(batch["inputs"], key=key, **extras)
    figures = layers.in_blocks(
        lambda _, x, targets: measure(model.logits(x), targets),
        _block_length(len(features), features.shape[1], model.config.vocabulary),
        features,
        batch["targets"],
    )
    return figures, model.sentence_logits(features) if "next_sentence" in batch else None


def _block_length(rows: int, length: int, vocabulary: int) -> int:
    where = placement.current.value
    if where is not None and not where.may_loop:
        return length
    ways = 1 if where is None else where.ways("batch") * where.ways("vocabulary")
    most = max(MOST_LOGITS * ways // (rows * vocabulary), 1)
    return length if most >= length else 1 << (most.bit_length() - 1)


@jax.custom_vjp
def cross_entropy(logits: jax.Array, targets: jax.Array) -> jax.Array:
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
