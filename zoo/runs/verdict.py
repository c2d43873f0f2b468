"""Whether a run has helped: the model that its user takes away, against the one it began from.

Both are measured with no weight or matmul quantized, as a user of the model would measure them.
Under DPO or a teacher the loss is a comparison with another model, so the log's figures stand.
Under `serving` the log has the served model, which is compared with its source, wide and rounded.
"""

import functools
import math
from collections.abc import Callable, Collection, Mapping
from typing import Any

import jax
import numpy as np

import policies
from policies.extend import fitted, is_published
from zoo.checkpoints import parts, store, workdir
from zoo.errors import UserError
from zoo.models import Model, lazy, rounding, weights
from zoo.models.lazy import Lazy
from zoo.pretrained import narrowing, origins
from zoo.runs import capacity, feeding, imitation, metrics
from zoo.runs.job import Job
from zoo.runs.metrics import Record, cross_entropy
from zoo.runs.trainer import RunTrainer
from zoo.runtime import hosts
from zoo.training.evaluation import Evaluator
from zoo.training.objective import Objective

_REMEDY = "lower optimizer.learning_rate, train for less long, or check the data"
_ROOM = 0.85  # The weights may take this share of a device. The rest is for the evaluation.


class Verdict:
    """Follows a run's evaluations, and says what they come to. All hosts make each call."""

    def __init__(self, job: Job) -> None:
        self._job, self._run = job, job.trainer.run
        self._losses: dict[int, float] = {}
        # What the run quantizes and its export doesn't, so that the log understates the export.
        self._quantized = [f"frozen weights in {name}" for name in self._run.quantized]
        if self._run.policy.recipes:
            self._quantized.append("quantized matmuls")
        self._format = self._run.serving or "its served formats"
        # Without labels, the run's aim is to be like its teacher, and its own loss says if it is.
        self._is_served = self._run.policy.serves and bool(self._run.label_weight)
        self._has_imitated = self._is_served and imitation.has_run(job.root)

    def note(self, record: Record) -> None:
        """Takes an evaluation. After the first, it says what quantizing has cost."""
        step, loss, source = record["step"], record["eval_loss"], self._run.init_from
        self._losses[step] = loss
        serves = self._is_served
        if step or not source or self._run.is_dpo or (self._run.teacher and not serves):
            return
        causes = [*self._quantized, f"weights in {self._format}"] if serves else self._quantized
        if causes and (exact := self._source_loss) is not None:
            loss = cross_entropy(record)
            self._job.say(
                f"Quantizing costs {loss - exact:+.4f} of held-out loss: {source} has {exact:.4f}, "
                f"and {loss:.4f} with {' and '.join(causes)}"
                + (", after the imitation" if self._has_imitated else "")
            )

    def conclude(self, best: tuple[int, float] | None) -> str:
        """Gives a warning if the run hasn't helped. `best` is the best step and its loss."""
        run = self._run
        if best and best[0] == 0:
            return f"warning: training didn't help: step 0 has the lowest held-out loss; {_REMEDY}"
        if not self._losses:
            return ""
        step, after = best or (run.steps, self._losses[run.steps])
        before = self._losses.get(0)
        if not run.label_weight and before is not None and after > before:
            return (
                f"warning: the divergence from the teacher rose from {before:.4f} to {after:.4f}; "
                "lower imitation_rate, or in a run of its own optimizer.learning_rate"
            )
        if run.is_dpo:
            before = self._losses.get(0, self._job.start.first_loss)
        elif run.init_from and self._is_served:
            return self._conclude_served(step)
        # A resumed run may evaluate other examples than its step 0 did, so it measures both anew.
        elif run.init_from and not run.teacher and (self._quantized or before is None):
            before = self._source_loss
            if before is None:
                return ""
            if (exact := self._if_possible(lambda: loss_of_export(self._job, step))) is None:
                return ""
            after = exact
            self._job.say(
                f"Held-out loss: {after:.4f} for step {step} as it is exported, "
                f"and {before:.4f} for {run.init_from}"
            )
        return _warning(step, after, run.init_from or "step 0", before)

    def _conclude_served(self, step: int) -> str:
        """The run has helped if it beats what its user would get by only rounding the source."""
        job, source, format = self._job, self._run.init_from, self._format
        first, after = hosts.from_first(lambda: _logged(job, [0, step]))
        if after is None:
            return ""
        wide = self._source_loss
        rounded = first if 0 in self._losses and not self._has_imitated else None
        if wide is not None and (rounded is None or self._run.quantized):
            rounded = self._if_possible(lambda: loss_of_source(job, is_served=True))
        if wide is not None and rounded is not None:
            job.say(
                f"Held-out loss: {after:.4f} for step {step} in {format}. That is a gain of "
                f"{rounded - after:+.4f} on {source} in {format} ({rounded:.4f}), "
                f"and of {wide - after:+.4f} on it unrounded ({wide:.4f})"
            )
        return _warning(step, after, f"{source} in {format}", rounded)

    @functools.cached_property
    def _source_loss(self) -> float | None:
        return self._if_possible(lambda: loss_of_source(self._job))

    def _if_possible(self, measure: Callable[[], float | None]) -> float | None:
        """A run needs neither `init_from` nor room for a second model, so it goes on without."""
        try:
            with capacity.as_user_error():
                return measure()
        except UserError as error:
            self._job.say(f"The run isn't compared with {self._run.init_from}: {error.cause}")
            return None


def _warning(step: int, after: float, source: str, before: float | None) -> str:
    if before is None or after <= before:
        return ""
    return (
        f"warning: training didn't help: step {step} is worse than {source}, "
        f"with a held-out loss of {after:.4f} against {before:.4f}; {_REMEDY}"
    )


def _logged(job: Job, steps: list[int]) -> list[float | None]:
    """The held-out cross-entropy of each step, which may be from before the run resumed."""
    found = {x["step"]: cross_entropy(x) for x in metrics.read(job.root) if "eval_loss" in x}
    return [found.get(step) for step in steps]


def loss_of_source(job: Job, is_served: bool = False) -> float | None:
    """The loss of the model that the run began from; None if that lacks the run's head."""
    trainer, run = job.trainer, job.trainer.run
    with hosts.together():
        labels = origins.read(run.init_from).run.model.labels
    if labels != run.model.labels:
        return None
    source = origins.merged_weights(run.init_from, trainer.mesh, run.model)
    if not (names := weights.shapes(run.model).keys()) <= source.keys():
        return None
    placed = _placed(trainer, {name: source[name] for name in names}, unbiased=names)
    return _loss(job, lambda given: weights.into_model(run.model, given), placed, is_served)


def loss_of_export(job: Job, step: int) -> float:
    """The loss of the trained weights of `step`, beside the frozen ones that an export takes."""
    trainer, spec, run = job.trainer, job.trainer.spec, job.trainer.run
    state: Mapping[str, Any] = trainer.state
    if step != run.steps:
        path = job.root / workdir.CHECKPOINTS / str(step)
        state = parts.lazy_arrays(path, store.read_manifest(path), spec.shapes, on_mesh=True)
    wanted = spec.trained_weights(state)
    if run.quantized and (found := origins.unquantized_base(job.start.base)):
        source = origins.merged_weights(found, trainer.mesh, run.model)
        wanted |= {name: source[name] for name in spec.frozen}
    arrays = spec.frozen_weights(trainer.state) | _placed(trainer, wanted, unbiased=spec.frozen)
    return _loss(job, lambda given: weights.filled(spec.fresh, given), arrays)


def _policy(trainer: RunTrainer) -> policies.Policy:
    """bfloat16 where the run computes in it, since that takes half the memory of float32."""
    return policies.get("mixed_bf16" if trainer.run.policy.compute_dtype == "bfloat16" else "fp32")


def _placed(
    trainer: RunTrainer, source: Mapping[str, Lazy], unbiased: Collection[str]
) -> weights.Weights:
    """The weights on the mesh, in the dtype that they are computed with, if they fit.

    Those in `unbiased` may be an earlier fine-tune's, which rounding to nearest would undo. Those
    that were published quantized stay so.
    """
    dtype, shardings = np.dtype(_policy(trainer).compute_dtype), trainer.spec.weight_shardings

    def shape_of(name: str, weight: Lazy) -> Any:
        def on_mesh(x: Any) -> jax.ShapeDtypeStruct:
            return jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=fitted(shardings[name], x.shape))

        wide = jax.ShapeDtypeStruct(weight.shape, dtype)
        return jax.tree.map(on_mesh, weight.like if is_published(weight.like) else wide)

    def as_held(name: str, weight: Lazy) -> Lazy:
        weight = weight.placed(shardings[name])
        if is_published(weight.like):
            return weight
        if dtype == "bfloat16" and name in unbiased:
            return narrowing.on_the_grid(weight, trainer.run.seed, name)
        return weight.decoded()

    shapes = {name: shape_of(name, weight) for name, weight in source.items()}
    need = capacity.state_bytes(trainer)
    need += sum(capacity.shard_bytes(x, x.sharding) for x in jax.tree.leaves(shapes))
    with hosts.together():
        if need > _ROOM * (capacity.per_device(trainer.mesh) or math.inf):
            raise UserError("the unquantized model doesn't fit beside the run's state")
    return lazy.fill_all(shapes, {name: as_held(name, weight) for name, weight in source.items()})


def _loss(job: Job, build: Callable[[Any], Model], arrays: Any, is_served: bool = False) -> float:
    """The task's own loss, without any teacher."""
    trainer, dataset, policy = job.trainer, job.dataset, _policy(job.trainer)
    if is_served:
        policy = rounding.served_like(policy, trainer.run.policy)
    objective = Objective(trainer.run.task, trainer.spec.fresh, trainer.mesh)
    evaluator = Evaluator(build, objective, policy, trainer.mesh)
    return evaluator(arrays, feeding.eval_batches(dataset, trainer.run, trainer.mesh)).means["loss"]
