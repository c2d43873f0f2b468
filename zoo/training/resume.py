"""Resuming a run from its newest good checkpoint."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterable
from typing import Any

from etils import epath

from zoo import data
from zoo.checkpoints import store, workdir
from zoo.checkpoints.state import State
from zoo.checkpoints.store import DamagedCheckpointError
from zoo.config import Run
from zoo.errors import UserError
from zoo.models.config import TRAINING_KEYS, ModelConfig
from zoo.pretrained import bases, origins
from zoo.runtime import hosts
from zoo.training import epochs, frozen, health, metrics, same_run
from zoo.training.health import Health
from zoo.training.step import Trainer


@dataclasses.dataclass(frozen=True)
class Start:
    """The state and the data position that a run starts or resumes from."""

    state: State
    step: int = 0
    examples: int = 0
    keys: dict[str, Any] = dataclasses.field(default_factory=dict)  # the saved `AT_START` keys
    first_loss: float | None = None  # before any update, if the metrics have it
    base: bases.Base | None = None  # the model that frozen weights came from


PassedOver = dict[epath.Path, str]  # checkpoints, each with the reason: "damaged" or "diverged"


def with_saved_reading(run: Run, roots: Iterable[epath.Path]) -> Run:
    """`run` with the `data.legacy` and `data.date` that a run in `roots` has read its data by."""
    configs = [run.data, *(saved.data for saved in map(_saved_run, roots) if saved)]
    date = next((each.date for each in configs if each.date), "")
    return run.updated({"data": {"legacy": any(each.legacy for each in configs), "date": date}})


def with_legacy_model(run: Run, asked: ModelConfig, root: epath.Path) -> Run:
    """`run` with the shape that an earlier release read from `init_from`, if its run is in `root`.

    That release may have passed over a setting that counts now. A key set in `asked` stays.
    """
    saved = _saved_run(root) if run.init_from and run.data.legacy else None
    if saved is None or saved.init_from != run.init_from:
        return run
    shape, default = dataclasses.asdict(saved.model), ModelConfig()
    unset = (key for key in shape if getattr(asked, key) == getattr(default, key))
    return run.updated({"model": {k: shape[k] for k in unset if k not in TRAINING_KEYS}})


def newest(
    trainer: Trainer, root: epath.Path, dataset: data.Data, say: Callable[[str], None]
) -> tuple[Start | None, PassedOver]:
    """Restores the newest checkpoint in `root` that training can go on from. Writes nothing."""
    folder = root / workdir.CHECKPOINTS
    steps = store.steps(folder)
    hosts.require_same({"the checkpoints that they see": steps}, "give all one shared --workdir")
    if not steps:
        return None, {}
    with hosts.together():
        records = metrics.read(root) if hosts.is_first() else []
    first_loss = hosts.gather(health.first_loss(records))[0]
    passed_over, damage = {}, []
    for step in reversed(steps):
        path = folder / str(step)
        try:
            with hosts.together(DamagedCheckpointError):
                manifest = store.read_manifest(path)
            run = epochs.with_steps(trainer.run, dataset, step, manifest.data["examples"])
            changes = same_run.check(run, dataset, manifest, root)
            frozen.check_base(run, manifest, str(root))
            state = store.restore(path, manifest, trainer.shapes)
        except DamagedCheckpointError as error:
            passed_over[path] = "damaged"
            damage.append(str(error))  # not the error, whose frames hold the arrays
            continue
        # With the same settings, going back from a blown-up state would only repeat it.
        is_retry = same_run.affect_training(changes)
        if is_retry or int(state["optimizer/skipped_in_a_row"]):
            found = health.of(state, trainer, dataset, first_loss)
            if found is Health.DEAD or (found is Health.BLOWN_UP and is_retry):
                say(f"warning: the checkpoint {path} has diverged: {found.value}")
                passed_over[path] = "diverged"
                del state  # two may not fit
                continue
        for message in damage:
            say(f"warning: {message}")
        saved = origins.saved_run(manifest)
        same_run.announce(run, saved, step, changes, say)
        _warn_of_gaps(records, step, root, say)
        keys = {key: getattr(saved, key) for key in same_run.AT_START}
        examples, base = manifest.data["examples"], bases.saved(manifest)
        return Start(state, step, examples, keys, first_loss, base), passed_over
    if damage:
        raise UserError(
            f"{damage[0]}, and no good one is left; restore it from a copy, or use a new --workdir"
        )
    say("Starting again from step 0, since no checkpoint is from before the run diverged")
    return None, passed_over


def set_aside(passed_over: PassedOver, root: epath.Path) -> None:
    """Renames the checkpoints. The newest diverged one keeps the metrics, which the run redoes."""
    diverged = [path for path, reason in passed_over.items() if reason == "diverged"]
    if diverged and (root / workdir.METRICS).exists():
        workdir.write_whole(diverged[0] / workdir.METRICS, (root / workdir.METRICS).read_bytes())
    for path, reason in passed_over.items():
        store.set_aside(path, reason)


def _saved_run(root: epath.Path) -> Run | None:
    """The config of the newest checkpoint that has a whole manifest. `newest` reports damage."""
    folder = root / workdir.CHECKPOINTS
    for step in reversed(store.steps(folder)):
        with contextlib.suppress(DamagedCheckpointError):
            return origins.saved_run(store.read_manifest(folder / str(step)))
    return None


def _warn_of_gaps(
    records: list[metrics.Record], step: int, root: epath.Path, say: Callable[[str], None]
) -> None:
    if missing := set(range(1, step + 1)) - {record["step"] for record in records}:
        say(
            f"warning: {root / workdir.METRICS} has lost {len(missing):,} of its records, between "
            f"steps {min(missing)} and {max(missing)}; training isn't affected"
        )
