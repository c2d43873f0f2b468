"""Direct preference optimization (DPO; Rafailov et al., arXiv 2305.18290) on packed pairs."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from zoo.data.batches import Batch
from zoo.errors import UserError
from zoo.models import ModelConfig, losses
from zoo.runtime.settings import Section
from zoo.tasks.chat import Pairs

_OWN = 1.0  # No log-probability is positive, so as a reference this stands for the model's own.


@dataclasses.dataclass(frozen=True)
class DpoConfig(Section):
    """The `dpo.*` keys, which docs/preferences.md describes."""

    prefix = "dpo."

    beta: float = 0.1
    ipo: bool = False
    sft_weight: float = 0.0

    def check(self) -> None:
        if self.beta <= 0:
            raise self.error("beta", "must be more than 0")
        self.require_at_least(0, "sft_weight")


@dataclasses.dataclass(frozen=True, kw_only=True)
class Preference(Pairs):
    """DPO. Each pair counts once, in the loss and in its metrics. Dropout stays off.

    In a batch, segments 2k - 1 and 2k of a row are the chosen and the rejected side of its k-th
    pair. `Trainer.with_reference` adds the reference's log-probabilities.

    Experts are balanced, but that term isn't in the loss that is logged.

    Attributes:
      beta: multiplies an answer's log-probability, less the reference's, to give its reward.
      ipo: whether to use IPO's squared loss (Azar et al., arXiv 2310.12036), on means over tokens.
      sft_weight: the weight of an added term, each chosen answer's mean cross-entropy.

    Examples:
      >>> from zoo import data
      >>> data.Preference(beta=0.2).name
      'preference'
    """

    beta: float = DpoConfig.beta
    ipo: bool = DpoConfig.ipo
    sft_weight: float = DpoConfig.sft_weight

    def __post_init__(self) -> None:
        DpoConfig(self.beta, self.ipo, self.sft_weight)  # This checks them.

    def batch_shapes(self, model: ModelConfig, rows: int, length: int) -> Batch:
        """As for conversations, with the reference's log-probabilities."""
        reference = jax.ShapeDtypeStruct((rows, length // 2, 2), np.float32)
        return super().batch_shapes(model, rows, length) | {"reference": reference}

    def loss(self, model: Any, batch: Batch, key: jax.Array | None = None) -> Any:
        """The loss, with `margin`, `accuracy`, `chosen_reward` and `rejected_reward`."""
        if "reference" not in batch:
            raise UserError("DPO's batches lack their reference; use trainer.with_reference")
        own, routed = log_probabilities(model, batch)
        is_pair, lengths = _is_pair(batch), jnp.maximum(_by_side(batch["weights"], batch), 1)
        reference = batch["reference"]
        ratios = own - jnp.where(reference == _OWN, jax.lax.stop_gradient(own), reference)
        margin = self.beta * _difference(ratios)
        if self.ipo:
            loss = (_difference(ratios / lengths) - 1 / (2 * self.beta)) ** 2
        else:
            loss = -jax.nn.log_sigmoid(margin)
        by_pair = {
            "loss": loss - self.sft_weight * (own / lengths)[..., 0],
            "margin": margin,
            "accuracy": (jnp.sign(margin) + 1) / 2,  # A tie, as at the start, counts as half.
            "chosen_reward": self.beta * ratios[..., 0],
            "rejected_reward": self.beta * ratios[..., 1],
        }
        metrics = {name: losses.mean(values, is_pair) for name, values in by_pair.items()}
        loss = metrics.pop("loss")
        if routed and key is not None:
            # The routers get their gradient, and the logged loss still starts at ln 2.
            loss += routed["balance_loss"] - jax.lax.stop_gradient(routed["balance_loss"])
        return loss, metrics | routed

    def weight(self, batch: Batch) -> Any:
        """The number of pairs."""
        return _is_pair(batch).sum()

    def figures(self, means: dict[str, float]) -> dict[str, float]:
        """The means as they are, since this loss has no perplexity."""
        return means


TASKS = [Preference()]


def log_probabilities(model: Any, batch: Batch) -> tuple[jax.Array, dict[str, jax.Array]]:
    """Each answer's log-probability, as `_by_side` lays them out, and the routers' metrics."""
    features, routed = model.forward(batch["inputs"], segments=batch["segments"])
    by_target = losses.by_position(losses.cross_entropy, model, features, batch["targets"])
    return _by_side(-by_target * batch["weights"], batch), routed


def against_itself(batch: Batch) -> Batch:
    """`batch` for the first step, in which the model still is its own reference.

    A step and the program that scored the batch may add in different orders. In bfloat16 that
    flips roundings, and moves a margin by a few hundredths.
    """
    return batch | {"reference": np.full(batch["reference"].shape, _OWN, np.float32)}


def _by_side(by_target: jax.Array, batch: Batch) -> jax.Array:
    """Sums each segment into `[rows, length // 2, 2]`: a row's pairs, and a pair's two sides.

    This is no product with a one-hot matrix, since a policy would run that in its compute dtype.
    """
    rows, length = by_target.shape
    add_up = jax.vmap(lambda row, segments: jax.ops.segment_sum(row, segments, length + 1))
    sums = add_up(by_target.astype(jnp.float32), batch["segments"])
    return sums[:, 1 : length // 2 * 2 + 1].reshape(rows, -1, 2)


def _is_pair(batch: Batch) -> jax.Array:
    """1 for each place in a row that holds a pair with targets, and otherwise 0."""
    return (_by_side(batch["weights"], batch) > 0).any(axis=-1).astype(jnp.float32)


def _difference(by_side: jax.Array) -> jax.Array:
    return by_side[..., 0] - by_side[..., 1]
