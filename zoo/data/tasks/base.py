"""The interface of a task."""

import dataclasses
from collections.abc import Callable, Sized
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np

from zoo.data.batches import Batch, Data
from zoo.data.config import DataConfig
from zoo.models import ModelConfig, losses

Score = Callable[[jax.Array, jax.Array], Any]  # takes logits and their targets


@dataclasses.dataclass(frozen=True)
class Task:
    """A training objective: how a source becomes batches, and a batch a loss and metrics.

    A subclass sets `name` and implements `load`. The other methods have defaults, which expect a
    batch of `inputs`, `targets` and `weights`, each `[batch, length]`. Once an instance is given
    to `register`, `data.task=NAME` selects it. For a task on plain text, subclass `Text`.

    Training calls `loss`, `weight` and `evaluation`, the `evaluate` command calls `sums` and
    `figures`, and `plan` calls `batch_shapes`. Both `loss` and `sums` run the model through
    `scores`, so a task with other heads need only override that. One that overrides `loss` must
    keep `sums` in step.

    Attributes:
      name: the value of `data.task` that selects it.
      is_default: whether a run that names no task gets this one, where it `suits`.
    """

    name: ClassVar[str]
    is_default: bool = False

    def suits(self, config: DataConfig, model: ModelConfig) -> bool:
        """Whether the task fits this data and model."""
        return True

    def load(self, config: DataConfig, length: int, model: ModelConfig, whole: bool) -> Data:
        """Reads the source as examples of `length` tokens. With `whole`, all are held out."""
        raise NotImplementedError

    def batch_shapes(self, model: ModelConfig, rows: int, length: int) -> Batch:
        """A batch's shapes and dtypes, to compile a step without reading data."""
        tokens = jax.ShapeDtypeStruct((rows, length), np.int32)
        return {"inputs": tokens, "targets": tokens, "weights": tokens.update(dtype=np.float32)}

    def scores(self, score: Score, model: Any, batch: Batch, key: Any) -> dict[str, Any]:
        """Runs the model, and scores each of its heads.

        Args:
          score: a function of logits and targets, such as cross-entropy.
          model: the model.
          batch: the batch.
          key: a PRNG key for dropout, or None.

        Returns:
          The result of `score` for each target, by the head's name. The main head's is empty.
        """
        features = model.features(batch["inputs"], key=key, **masks(batch))
        return {"": losses.by_position(score, model, features, batch["targets"])}

    def weight(self, batch: Batch, key: jax.Array | None = None) -> jax.Array:
        """How many targets count in the loss. Microbatches are weighted by it."""
        return batch["weights"].sum()

    def loss(self, model: Any, batch: Batch, key: jax.Array | None = None) -> jax.Array:
        """The mean cross-entropy in nats, summed over heads; 0 if no target counts."""
        first, *others = self.scores(losses.cross_entropy, model, batch, key).values()
        return losses.mean(sum(others, first), batch["weights"])

    def evaluation(self, model: Any, batch: Batch) -> tuple[jax.Array, dict[str, jax.Array]]:
        """A run's held-out loss, and the sums over the batch of any other metrics to log."""
        return self.loss(model, batch), {}

    def sums(self, model: Any, batch: Batch) -> dict[str, jax.Array]:
        """Metrics summed over the batch: `loss`, each head's accuracy, and the `targets` count."""
        heads = self.scores(loss_and_hit, model, batch, None)
        figures = {f"{head}_accuracy".lstrip("_"): right for head, (_, right) in heads.items()}
        figures["loss"] = heads[""][0]
        totals = {name: jnp.sum(values * batch["weights"]) for name, values in figures.items()}
        return {**totals, "targets": self.weight(batch)}

    def figures(self, means: dict[str, float]) -> dict[str, float]:
        """The metrics that `evaluate` shows, given `sums` averaged over all targets."""
        return {"loss": means["loss"], "perplexity": losses.perplexity(means["loss"]), **means}


def is_too_little(config: DataConfig, train: Sized, held_out: Sized, whole: bool) -> bool:
    """Whether a split that will be read has no examples."""
    needed = [held_out] if whole else [train, held_out] if config.holds_out else [train]
    return not all(map(len, needed))


def loss_and_hit(logits: jax.Array, targets: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Each target's cross-entropy, and whether it has the largest logit."""
    return losses.cross_entropy(logits, targets), logits.argmax(-1) == targets


def masks(batch: Batch) -> Batch:
    """The batch's padding mask and segment ids, if it has them, as a model's keyword arguments."""
    return {name: batch[name] for name in ("mask", "segments") if name in batch}
