"""The interface of a task."""

from collections.abc import Callable
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np

from zoo.data.batches import Batch, Data
from zoo.data.config import DataConfig
from zoo.models import ModelConfig, losses

Score = Callable[[jax.Array, jax.Array], Any]  # of logits and their targets


class Task:
    """What a model learns: how records become batches, and those a loss and metrics.

    A subclass sets `name` and writes `load`. The other defaults serve a batch of `inputs`,
    `targets` and `weights` with one of each for every token. `data.task=NAME` selects it.
    """

    name: ClassVar[str]

    def suits(self, config: DataConfig, model: ModelConfig) -> bool:
        """Whether it can train this model. A run that names no task gets the first that can."""
        return config.task == self.name

    def load(self, config: DataConfig, length: int, model: ModelConfig, whole: bool) -> Data:
        """Reads the source. With `whole`, all of it is given as held out."""
        raise NotImplementedError

    def batch_shapes(self, model: ModelConfig, rows: int, length: int) -> Batch:
        """A batch's shapes and dtypes, to compile a step without reading data."""
        tokens = jax.ShapeDtypeStruct((rows, length), np.int32)
        return {"inputs": tokens, "targets": tokens, "weights": tokens.update(dtype=np.float32)}

    def scores(self, score: Score, model: Any, batch: Batch, key: Any) -> dict[str, Any]:
        """`score` for each target, by the name of the head; the main one's is ""."""
        features = model.features(batch["inputs"], key=key, **masks(batch))
        return {"": losses.by_position(score, model, features, batch["targets"])}

    def weight(self, batch: Batch, key: jax.Array | None = None) -> jax.Array:
        """How many targets count."""
        return batch["weights"].sum()

    def loss(self, model: Any, batch: Batch, key: jax.Array | None = None) -> jax.Array:
        """The mean cross-entropy in nats, summed over heads; 0 if no target counts."""
        first, *others = self.scores(losses.cross_entropy, model, batch, key).values()
        return losses.mean(sum(others, first), batch["weights"])

    def sums(self, model: Any, batch: Batch) -> dict[str, jax.Array]:
        """The main head's loss and each head's accuracy, summed; and `targets`, their count."""

        def score(logits: jax.Array, targets: jax.Array) -> tuple[jax.Array, jax.Array]:
            return losses.cross_entropy(logits, targets), logits.argmax(-1) == targets

        heads = self.scores(score, model, batch, None)
        figures = {f"{head}_accuracy".lstrip("_"): right for head, (_, right) in heads.items()}
        figures["loss"] = heads[""][0]
        totals = {name: jnp.sum(values * batch["weights"]) for name, values in figures.items()}
        return {**totals, "targets": self.weight(batch)}

    def figures(self, means: dict[str, float]) -> dict[str, float]:
        """What `evaluate` shows, from the means of `sums`."""
        return {"loss": means["loss"], "perplexity": losses.perplexity(means["loss"]), **means}


def masks(batch: Batch) -> Batch:
    """What a model takes beside the tokens."""
    return {name: batch[name] for name in ("mask", "segments") if name in batch}
