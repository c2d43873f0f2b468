"""Resuming a run from its newest good checkpoint."""

import dataclasses
from collections.abc import Iterable
from typing import Any

from etils import epath

from zoo import data
from zoo.checkpoints import store, workdir
from zoo.checkpoints.store import DamagedCheckpointError
from zoo.config import Run
from zoo.errors import UserError
from zoo.models.config import TRAINING_KEYS, ModelConfig
from zoo.pretrained import bases, origins
from zoo.runs import epochs, frozen, health, metrics, same_run
from zoo.runs.health import Health
from zoo.runs.trainer import RunTrainer
from zoo.runtime import hosts, hub, terminal
from zoo.state import State


@dataclasses.dataclass(frozen=True)
class Start:
    """The state and the data position that a run starts or resumes from."""

    state: State
    step: int = 0
    examples: int = 0
    keys: dict[str, Any] = dataclasses.field(default_factory=dict)  # the saved `AT_START` keys
    first_loss: float | None = None  # before any update, if the metrics have it
    base: bases.Base | None = None  # the model that frozen weights came from
    last_step: int = 0  # where a resumed run ends


PassedOver = dict[epath.Path, str]  # checkpoints, each with the reason: "damaged" or "diverged"


def pin_revisions(root: epath.Path) -> None:
    """Has the Hub give the files that the run in `root` began with, even if newer ones exist."""
    if manifest := newest_manifest(root):
        for name, commit in manifest.data.get("provenance", {}).get("revisions", {}).items():
            hub.pin(name, commit)


def with_saved_choices(run: Run, roots: Iterable[epath.Path]) -> Run:
    """`run` with the `data.date` and `seq_len` of a run in `roots`, where it leaves those open."""
    runs = [run, *filter(None, map(saved_run, roots))]
    date = next((each.data.date for each in runs if each.data.date), "")
    length = next((each.seq_len for each in runs if each.seq_len), 0)
    return run.updated({"data": {"date": date}, "seq_len": length})


def with_saved_shape(run: Run, asked: ModelConfig, root: epath.Path) -> Run:
    """`run` with the shape that the run in `root` took from `init_from` when it began.

    The saved weights were trained in that shape, even if `init_from` is read differently by now.
    A key that is set in `asked` stays.
    """
    saved = saved_run(root) if run.init_from else None
    if saved is None or saved.init_from != run.init_from:
        return run
    shape, default = dataclasses.asdict(saved.model), ModelConfig()
    unset = (key for key in shape if getattr(asked, key) == getattr(default, key))
    return run.updated({"model": {k: shape[k] for k in unset if k not in TRAINING_KEYS}})


def newest(
    trainer: RunTrainer, root: epath.Path, dataset: data.Data, say: terminal.Say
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
            saved, examples = origins.saved_run(manifest), manifest.data["examples"]
            run = epochs.resumed(trainer.run, dataset, saved, step, examples)
            changes = same_run.check(run, dataset, manifest, root)
            frozen.check_base(run, manifest, str(root))
            state = store.restore(path, manifest, trainer.spec.shapes)
        except DamagedCheckpointError as error:
            passed_over[path] = "damaged"
            damage.append(str(error))  # not the error, whose frames hold the arrays
            continue
        # With the same settings, going back from a blown-up state would only repeat it.
        is_retry = same_run.affect_training(changes)
        if is_retry or int(state["optimizer/skipped_in_a_row"]):
            found = health.judge(state, trainer, dataset, first_loss)
            if found is Health.DEAD or (found is Health.BLOWN_UP and is_retry):
                say(f"warning: the checkpoint {path} has diverged: {found.value}")
                passed_over[path] = "diverged"
                del state  # two may not fit
                continue
        same_run.check_steps_left(run, step, changes, root)
        for message in damage:
            say(f"warning: {message}")
        same_run.announce(run, dataset, manifest, changes, say)
        _warn_of_gaps(records, step, root, say)
        keys = {key: getattr(saved, key) for key in same_run.AT_START}
        base = bases.saved(manifest)
        return Start(state, step, examples, keys, first_loss, base, run.steps), passed_over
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


def saved_run(root: epath.Path) -> Run | None:
    manifest = newest_manifest(root)
    return origins.saved_run(manifest) if manifest else None


def newest_manifest(root: epath.Path) -> store.Manifest | None:
    """That of the newest checkpoint that has a whole one. `newest` reports damage."""
    return next((manifest for _, manifest in store.manifests(root / workdir.CHECKPOINTS)), None)


def _warn_of_gaps(
    records: list[metrics.Record], step: int, root: epath.Path, say: terminal.Say
) -> None:
    if missing := set(range(1, step + 1)) - {record["step"] for record in records}:
        say(
            f"warning: {root / workdir.METRICS} has lost {len(missing):,} of its records, between "
            f"steps {min(missing)} and {max(missing)}; training isn't affected"
        )
