"""The `Trainer` that a run's config describes, and its first state."""

import copy
import dataclasses
from collections.abc import Mapping
from typing import Any

from jax.sharding import Mesh

from zoo.config import Run, objects
from zoo.models import lazy, lora
from zoo.models.weights import Weights
from zoo.runs import teacher
from zoo.runs.first_state import FirstState
from zoo.state import State
from zoo.training import Metrics, Trainer


class RunTrainer(Trainer):
    """A trainer that has no state until one from `start`, or from a checkpoint, is assigned."""

    def __init__(
        self, run: Run, mesh: Mesh, kernel: str = "auto", may_download: bool = True
    ) -> None:
        model, tx = objects.model_and_optimizer(run)
        # The run's policy has been chosen for its devices already.
        settings: dict[str, Any] = vars(objects.settings(run, kernel)) | {"auto_float16": False}
        task = teacher.task_of(run, model, mesh, may_download)
        super().__init__(model, tx, loss=task, mesh=mesh, edq=run.log_edq, **settings)
        self.run, self.first_state = run, FirstState(run, self.spec)
        self._starts_as_reference = run.is_dpo

    def with_start(self, **keys: Any) -> "RunTrainer":
        """A copy that shares the compiled programs, and has no state.

        `keys`, such as `seed`, set its start.
        """
        other = copy.copy(self)
        other.run, other._state = dataclasses.replace(self.run, **keys), {}
        return other

    def rebuilt(self, **keys: Any) -> "RunTrainer":
        """The trainer for other `keys`, such as `steps`, that change the compiled programs."""
        run = dataclasses.replace(self.run, **keys)
        if run == self.run:
            return self
        other = RunTrainer(run, self.mesh, self.spec.settings.kernel)
        other.objective.lent = self.objective.lent
        return other

    def step(self, batch: Any, *, measure: bool = True) -> Metrics:
        self.follow_schedule()
        return super().step(batch, measure=measure)

    def follow_schedule(self) -> None:
        """Widens the forward pass if the next step is one of the run's `wide_forward_steps`."""
        is_late = self.run.wide_forward_steps >= max(self.run.steps - self.steps, 1)
        if is_late and self.policy.recipes:
            self.widen_forward()

    def weights(self, state: State) -> Weights:
        """The float32 weights on the host, with their low words and their adapters merged in."""
        return lazy.read_all(lora.merged(self.spec.held_weights(state), self.run.lora))

    def start(self, seed: int, weights: Mapping[str, Any] | None = None) -> State:
        """The state before the first step. Any weight that `weights` lacks is a fresh one.

        A weight is an array or a `Lazy`. It isn't dithered here.
        """
        return self.first_state(seed, weights or {})
