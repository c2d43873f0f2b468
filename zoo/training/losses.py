"""The training objectives. A batch's keys say which one applies."""

from typing import Any

import jax
import jax.numpy as jnp
import optax
from flax import nnx

from zoo.data import Batch


def weight(batch: Batch, key: jax.Array | None = None) -> jax.Array:
    """How many targets count."""
    return batch["weights"].sum()


def loss(model: nnx.Module, batch: Batch, key: jax.Array | None = None) -> jax.Array:
    """The mean cross-entropy in nats, plus that of next sentences; 0 if no target counts."""
    logits, sentence_logits = _logits(model, batch, key)
    losses = _cross_entropy(logits, batch["targets"])
    if sentence_logits is not None:
        # Once for each target of its row, so that microbatches add up to the whole batch.
        losses += _cross_entropy(sentence_logits, batch["next_sentence"])[:, None]
    return jnp.sum(losses * batch["weights"]) / jnp.maximum(weight(batch), 1)


def sums(model: nnx.Module, batch: Batch) -> dict[str, jax.Array]:
    """The targets' count, and sums over them to divide by it."""
    logits, sentence_logits = _logits(model, batch, None)
    figures = {
        "loss": _cross_entropy(logits, batch["targets"]),
        "accuracy": logits.argmax(-1) == batch["targets"],
    }
    if sentence_logits is not None:
        right = sentence_logits.argmax(-1) == batch["next_sentence"]
        figures["next_sentence_accuracy"] = right[:, None]
    totals = {name: jnp.sum(values * batch["weights"]) for name, values in figures.items()}
    return {**totals, "targets": weight(batch)}


def _logits(model: nnx.Module, batch: Batch, key: jax.Array | None) -> Any:
    extras = {name: batch[name] for name in ("mask", "segments") if name in batch}
    if "next_sentence" in batch:
        return model(batch["inputs"], key=key, next_sentence=True, **extras)
    return model(batch["inputs"], key=key, **extras), None


def _cross_entropy(logits: jax.Array, targets: jax.Array) -> jax.Array:
    return optax.softmax_cross_entropy_with_integer_labels(logits.astype(jnp.float32), targets)
