"""Distillation: next-token prediction, plus the KL divergence from a frozen teacher."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import jax
from flax import nnx

from policies.extend import paths
from zoo.data.batches import Batch
from zoo.models import Decoder, ModelConfig
from zoo.models.weights import parameters
from zoo.tasks.base import Task, token_loss


class FirstWeights(nnx.Module):
    """The first values of the weights that a model trains.

    As a teacher, it stands for that model as it began. The frozen weights are the student's own, so
    under LoRA it holds only adapters.
    """

    def __init__(self, model: Decoder, trained: nnx.filterlib.Filter) -> None:
        self.config, self.graphdef = model.config, nnx.static(nnx.graphdef(model))
        # A policy and the mesh treat a weight by its path and its metadata, so it keeps both.
        for path, param in nnx.to_flat_state(nnx.state(model, trained)):
            setattr(self, "/".join(map(str, path)), param)

    def put_into(self, student: Decoder) -> Decoder:
        """A copy of `student` with these weights, under the policy of the model that gave them."""
        state, first = nnx.state(student), parameters(self)
        state = jax.tree.map_with_path(lambda path, x: first.get(paths.name_of(path), x), state)
        return nnx.merge(self.graphdef, state, copy=True)


Teacher = Decoder | FirstWeights


@dataclasses.dataclass(frozen=True, kw_only=True)
class Distillation(Task):
    """The loss of the text and chat tasks under a teacher. They still make the batches.

    Attributes:
      teacher: it may have shapes in place of its arrays.
      kl_weight: multiplies the divergence in the loss.
      label_weight: multiplies the cross-entropy. At 0 no token needs a label, so the divergence
        counts at the prompts' tokens too.
    """

    name = "distillation"
    teacher: Teacher
    kl_weight: float
    label_weight: float = 1.0

    def side_models(self, model: ModelConfig) -> Mapping[str, nnx.Module]:
        return {"teacher": self.teacher}

    def loss(
        self, model: Any, batch: Batch, key: jax.Array | None = None, teacher: Teacher | None = None
    ) -> Any:
        """The held-out loss has the divergence too, since it picks a run's best checkpoint."""
        assert teacher is not None, "the teacher's weights aren't loaded"
        if isinstance(teacher, FirstWeights):
            teacher = teacher.put_into(model)
        loss, metrics = token_loss(model, batch, key, teacher, kl_everywhere=not self.label_weight)
        if key is None:
            metrics["cross_entropy"] = loss
        # `loss` has the routers' balance loss too. Without labels, the teacher is the only aim.
        labelled = self.label_weight * loss if self.label_weight else 0
        return labelled + self.kl_weight * metrics["kl"], metrics
