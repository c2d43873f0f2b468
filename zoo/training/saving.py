"""A run's checkpoints: what each records, and which stay for `checkpoint.keep_best`."""

import functools
import math
from collections.abc import Collection
from typing import Any

from etils import epath

from zoo import data
from zoo.checkpoints import best, store, workdir
from zoo.checkpoints.state import State
from zoo.config import Run
from zoo.pretrained.bases import Base
from zoo.runtime import hosts
from zoo.training.metrics import Record


class Saver:
    """Saves a run's states in `root`, each with its step's record. All hosts make each call."""

    def __init__(
        self,
        run: Run,
        dataset: data.Data,
        root: epath.Path,
        frozen: Collection[str] = (),
        base: Base | None = None,
    ) -> None:
        """`frozen` names the arrays to write once. `base` is their source."""
        self._base = base.fields if base else {}
        self._run, self._dataset, folder = run, dataset, root / workdir.CHECKPOINTS
        self._scores = best.read(folder) if run.checkpoint.keep_best else {}
        self._writer = store.Writer(folder, run.checkpoint.keep, frozen)

    def is_best(self, record: Record) -> bool:
        """Whether `checkpoint.keep_best` asks for this step."""
        if not (self._run.checkpoint.keep_best and "eval_loss" in record):
            return False
        found = record["step"] in self._best(self._scores | self._score(record))
        return bool(hosts.gather(found)[0])  # the first host decides, since a save needs them all

    def save(self, state: State, record: Record, examples: int, evicts: bool) -> None:
        """Starts a save. `examples` is how many the run has trained on."""
        step, score = record["step"], self._score(record)
        self._scores |= score
        used: dict[str, Any] = {"fingerprint": self._dataset.fingerprint, "examples": examples}
        self._writer.save(
            state,
            evicts,
            self._best(self._scores),
            step=step,
            policy=self._run.policy.to_dict(),
            config=self._run.to_dict(),
            data=used | self._base | ({"held_out": score[step]._asdict()} if score else {}),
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
        return _evaluated(self._run, self._dataset)


def best_of(run: Run, dataset: data.Data, root: epath.Path) -> tuple[int, float] | None:
    """The best checkpoint's step and held-out loss, if one has any. All hosts call it."""
    scores = best.read(root / workdir.CHECKPOINTS)
    found = best.steps(scores, 1).get(_evaluated(run, dataset))
    return (found[0], scores[found[0]].loss) if found else None


def _evaluated(run: Run, dataset: data.Data) -> str:
    """Identifies the examples of an evaluation."""
    count = min(len(dataset.held_out), run.batch_size * run.eval_batches)
    return f"{count} of {dataset.held_out.fingerprint()}"
