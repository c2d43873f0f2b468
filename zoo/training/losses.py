"""The training objective."""

import jax
import jax.numpy as jnp
import optax
from flax import nnx

from zoo.data import Batch


def weight(batch: Batch, key: jax.Array | None = None) -> jax.Array:
    """How many targets count."""
    return batch["weights"].sum()


def loss(model: nnx.Module, batch: Batch, key: jax.Array | None = None) -> jax.Array:
    """The mean cross-entropy, in nats; 0 if no target counts."""
    logits = model(batch["inputs"], key=key).astype(jnp.float32)
    losses = optax.softmax_cross_entropy_with_integer_labels(logits, batch["targets"])
    return jnp.sum(losses * batch["weights"]) / jnp.maximum(weight(batch), 1)
