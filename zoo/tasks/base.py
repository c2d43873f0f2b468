"""The interface of a task."""

import dataclasses
import functools
from collections.abc import Mapping, Sized
from typing import Any, ClassVar

import jax
import numpy as np
from flax import nnx

from zoo.data.batches import Batch, Data
from zoo.data.config import DataConfig
from zoo.models import Decoder, ModelConfig, losses


@dataclasses.dataclass(frozen=True)
class Task:
    """A training objective: how a source becomes batches, and a batch a loss and metrics.

    A subclass sets `name`, and overrides `load` for its batches or `loss` for its arithmetic. The
    defaults expect `inputs`, `targets` and `weights`, each `[batch, length]`. Once an instance is
    given to `register`, `data.task=NAME` selects it. For a task on plain text, subclass `Text`.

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

    def side_models(self, model: ModelConfig) -> Mapping[str, nnx.Module]:
        """Frozen models, such as a teacher, which `loss` gets as keyword arguments.

        They keep their own policies, lie on the run's mesh, and aren't saved.
        """
        return {}

    def loss(self, model: Any, batch: Batch, key: jax.Array | None = None) -> Any:
        """The one function that training, a run's evaluations and `evaluate` call.

        Args:
          model: the model.
          batch: the batch.
          key: a PRNG key in training. In evaluation it is None, and the loss leaves out any term
            that is only there to steer training, such as the routers' balance loss.

        Returns:
          The loss and a dict of metrics. Each is a mean over what `weight` counts.
        """
        return token_loss(model, batch, key)

    def weight(self, batch: Batch) -> Any:
        """How much a batch counts in a mean over several: its targets, or else its examples."""
        if isinstance(batch, Mapping) and "weights" in batch:
            return batch["weights"].sum()
        return next(len(array) for array in jax.tree.leaves(batch) if array.ndim)

    def figures(self, means: dict[str, float]) -> dict[str, float]:
        """What the `evaluate` command shows, given the means of the loss and its metrics."""
        return {"loss": means["loss"], "perplexity": losses.perplexity(means["loss"]), **means}


def is_too_little(config: DataConfig, train: Sized, held_out: Sized, whole: bool) -> bool:
    """Whether a split that will be read has no examples."""
    needed = [held_out] if whole else [train, held_out] if config.holds_out else [train]
    return not all(map(len, needed))


def token_loss(
    model: Any,
    batch: Batch,
    key: jax.Array | None,
    teacher: Decoder | None = None,
    kl_everywhere: bool = False,
) -> tuple[jax.Array, dict[str, jax.Array]]:
    """The targets' cross-entropy, as `Task.loss` gives it. A `teacher` adds the metric `kl`.

    That is a mean over the targets, or with `kl_everywhere` over all tokens but padding.
    """
    if isinstance(model, Decoder):
        features, routed = model.forward(batch["inputs"], key=key, **masks(batch))
    else:
        features, routed = model.features(batch["inputs"], key=key, **masks(batch)), {}
    score = functools.partial(scores, with_accuracy=key is None)
    beside = []
    if teacher is not None:
        beside.append((teacher, teacher.features(batch["inputs"], **masks(batch))))
    by_target = losses.by_position(score, model, features, batch["targets"], beside)
    metrics = means(by_target, batch)
    if kl_everywhere and "segments" in batch:
        metrics["kl"] = losses.mean(by_target["kl"], (batch["segments"] > 0).astype(np.float32))
    loss = metrics.pop("loss")
    if routed and key is not None:
        loss += routed["balance_loss"]
    return loss, metrics | routed


def scores(
    logits: jax.Array, targets: jax.Array, taught: jax.Array | None = None, *, with_accuracy: bool
) -> dict[str, jax.Array]:
    """Each target's cross-entropy in nats, and whether it has the largest logit.

    `taught` is a teacher's logits, and adds the KL divergence from those.
    """
    found = {"loss": losses.cross_entropy(logits, targets)}
    if taught is not None:
        found["kl"] = losses.kl_divergence(logits, taught)
    return found | {"accuracy": logits.argmax(-1) == targets} if with_accuracy else found


def means(by_target: Mapping[str, jax.Array], batch: Batch) -> dict[str, jax.Array]:
    """Each figure's mean over the targets that count; 0 if none does."""
    return {name: losses.mean(values, batch["weights"]) for name, values in by_target.items()}


def masks(batch: Batch) -> Batch:
    """The batch's padding mask and segment ids, if it has them, as a model's keyword arguments."""
    return {name: batch[name] for name in ("mask", "segments") if name in batch}
