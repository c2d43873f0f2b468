"""A run's checkpoints: when one is saved, what it records, and which are the best."""

import dataclasses
import functools
import math
from typing import Any

from etils import epath

from zoo import data
from zoo.checkpoints import best, transfers, workdir
from zoo.checkpoints.writer import Writer
from zoo.config import Run
from zoo.config.checkpoint import CheckpointConfig
from zoo.runs import health
from zoo.runs.due import Due
from zoo.runs.health import Health
from zoo.runs.job import Job
from zoo.runs.metrics import Log, Record
from zoo.runtime import hosts


class Checkpoints:
    """The callback that saves a run's good states, and stops a run that has diverged.

    All hosts make each call.

    Attributes:
      first_loss: the run's loss before any update, once that is known.
      health: that of the last state that was due to be saved.
    """

    def __init__(self, job: Job, due: Due, log: Log | None) -> None:
        self._job, self._run, self._due, self._log = job, job.trainer.run, due, log
        self.first_loss, self.health = job.start.first_loss, Health.GOOD
        folder, keys = job.root / workdir.CHECKPOINTS, self._run.checkpoint
        self._scores = best.read(folder) if keys.keep_best else {}
        spec = job.trainer.spec
        copies = transfers.can_copy(spec.shapes)
        self._writer = Writer(folder, keys.keep, spec.frozen_arrays, copies)

    def __call__(self, trainer: Any, record: Record) -> None:
        if not self._due.waits:
            return
        trainer.check_skipped(record, self._run.max_skipped)
        if (is_best := self._is_best(record)) or self._due.saves:
            self.health = health.judge(trainer.state, trainer, self._job.dataset, self.first_loss)
            self._save_by_health(record, is_best)
            self._due.saves = self.health is Health.SKIPPING

    def save_if_best(self, record: Record) -> None:
        if self._is_best(record):
            self._save(record, evicts=False)

    def _save_by_health(self, record: Record, is_best: bool) -> None:
        """Saves a good state. A doubtful one is saved only as the run ends, and evicts nothing."""
        step, found = record["step"], self.health
        is_last = step == self._run.steps
        if found is Health.GOOD:
            self._save(record, evicts=True)
        elif found is Health.DEAD and is_last:
            self._job.trainer.check_skipped(record, 0)
        elif found is not Health.DEAD and (is_last or self._due.signal):
            self._job.say(f"warning: {found.value}, so step {step} replaces no checkpoint")
            self._save(record, evicts=False)
        elif found is not Health.SKIPPING:
            self._job.say(f"warning: {found.value}, so step {step} isn't saved")
        elif is_best:  # Skipping a step left the weights as good as they were measured.
            self._save(record, evicts=False)

    def _is_best(self, record: Record) -> bool:
        """Whether `checkpoint.keep_best` asks for this step."""
        if not (self._run.checkpoint.keep_best and "eval_loss" in record):
            return False
        if record["step"] in self._scores:  # A run that resumes from step 0 evaluates it again.
            return False
        found = record["step"] in self._best(self._scores | self._score(record))
        return bool(hosts.gather(found)[0])  # the first host decides, since a save needs them all

    def _save(self, record: Record, evicts: bool) -> None:
        """Starts a save, which goes on in the background."""
        step, score, start = record["step"], self._score(record), self._job.start
        if self._log:
            self._log.flush()
        examples = start.examples + (step - start.step) * self._run.batch_size
        self._scores |= score
        used: dict[str, Any] = {"fingerprint": self._job.dataset.fingerprint, "examples": examples}
        used["provenance"] = self._job.dataset.provenance
        if start.base:
            used |= start.base.fields
        if score:
            used["held_out"] = score[step]._asdict()
        self._writer.save(
            self._job.trainer.state,
            evicts,
            self._best(self._scores),
            step=step,
            policy=self._run.policy.to_dict(),
            config=self._run.to_dict(),
            data=used,
        )

    def close(self) -> None:
        self._writer.close()

    def _best(self, scores: dict[int, best.Score]) -> set[int]:
        ranked = best.steps(scores, self._run.checkpoint.keep_best)
        return {step for steps in ranked.values() for step in steps}

    def _score(self, record: Record) -> dict[int, best.Score]:
        if not math.isfinite(loss := record.get("eval_loss", math.nan)):
            return {}
        return {record["step"]: best.Score(loss, self._evaluated)}

    @functools.cached_property
    def _evaluated(self) -> str:
        return _evaluated(self._run, self._job.dataset)


def with_kept_best(run: Run, root: epath.Path) -> CheckpointConfig:
    """The run's `checkpoint.*` keys. Once a workdir keeps its best, a resume goes on doing so."""
    with hosts.together():
        count = run.checkpoint.keep_best or best.kept(root / workdir.CHECKPOINTS)
    return dataclasses.replace(run.checkpoint, keep_best=count)


def best_of(run: Run, dataset: data.Data, root: epath.Path) -> tuple[int, float] | None:
    """The best checkpoint's step and held-out loss, if one has any. All hosts call it."""
    scores = best.read(root / workdir.CHECKPOINTS)
    found = best.steps(scores, 1).get(_evaluated(run, dataset))
    return (found[0], scores[found[0]].loss) if found else None


def _evaluated(run: Run, dataset: data.Data) -> str:
    """Identifies the examples of an evaluation."""
    count = min(len(dataset.held_out), run.batch_size * run.eval_batches)
    return f"{count} of {dataset.held_out.fingerprint()}"
