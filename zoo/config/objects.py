"""From a run's config to its model, its optimizer and the spec of their state."""

from typing import Any

import jax
import numpy as np
import optax
from flax import nnx
from jax.sharding import Mesh

from zoo.config import optimizers
from zoo.config.run import Run
from zoo.models import lora, weights
from zoo.state import Settings, StateSpec


def model_and_optimizer(run: Run) -> tuple[Any, optax.GradientTransformation]:
    """The model, with shapes in place of its arrays. `run.model` must be completed."""
    model = nnx.eval_shape(lambda model: adapted(run, model), weights.abstract(run.model))
    run.trained.check(weights.parameters(model))
    groups = run.model.layers + 1 if run.gradient_release else 1
    tx = optimizers.build(run.optimizer, run.steps, model, groups, run.trained)
    # collage_adamw rounds its own updates, so nothing may scale them after it.
    if run.lora.token_ids and run.optimizer.name != "collage_adamw":
        tx = lora.with_faster_rows(tx, run.optimizer.learning_rate, run.model.width)
    return weights.as_published(model), tx


def adapted(run: Run, model: Any, seed: Any = 0) -> Any:
    """`model` with the run's adapters, if it has any."""
    return lora.adapt(model, run.lora, jax.random.fold_in(jax.random.key(seed), 1))


def settings(run: Run, kernel: str = "auto") -> Settings:
    """`kernel` runs the update, as in `policy.wrap`, and may change when a run resumes."""
    shared = {key: getattr(run, key) for key in ("microbatches", "gradient_release", "offload")}
    # A model runs as many matmuls on one token as on a whole row.
    example = np.zeros((1, 1), np.int32)
    return Settings(run.policy, run.trained, kernel=kernel, example=example, **shared)


class RunSpec(StateSpec):
    """The spec of the state that a run's checkpoints hold."""

    def __init__(self, run: Run, mesh: Mesh) -> None:
        super().__init__(*model_and_optimizer(run), mesh, settings(run))
        self.run = run
