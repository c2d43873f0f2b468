"""Resuming a run from its newest good checkpoint, and the config keys that may change then."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterable
from typing import Any

from etils import epath

from zoo import data
from zoo.checkpoints import store, workdir
from zoo.checkpoints.state import State
from zoo.checkpoints.store import DamagedCheckpointError, Manifest
from zoo.config import Run
from zoo.errors import UserError
from zoo.models.config import TRAINING_KEYS
from zoo.pretrained import origins
from zoo.runtime import hosts, jsons
from zoo.training import health, metrics
from zoo.training.health import Health
from zoo.training.step import Trainer

# With another value for any of these, the saved state or data position would mean something else.
_FIXED = ("seed", "seq_len", "data.task", "optimizer.name", "optimizer.variant")
# These act only before the first step, so a resumed run records them as they were then.
_AT_START = ("init_from", "init_dither")
_BOOKKEEPING = ("log_", "eval_every", "sample_tokens", "checkpoint.", "mesh.")
_NO_CURE = (*_BOOKKEEPING, "steps", "eval_batches", "max_skipped")  # for a loss that has blown up
_DERIVED = ("model.max_length", "model.mlp_width")  # derived from others, so reported last


@dataclasses.dataclass(frozen=True)
class Start:
    """The state and the data position that a run starts or resumes from."""

    state: State
    step: int = 0
    examples: int = 0
    keys: dict[str, Any] = dataclasses.field(default_factory=dict)  # the saved `_AT_START` keys
    first_loss: float | None = None  # held out, at step 0, if the metrics have it


Changes = dict[str, tuple[Any, Any]]  # the old and the new value, by key
PassedOver = dict[epath.Path, str]  # checkpoints, each with the reason: "damaged" or "diverged"


def with_legacy(run: Run, roots: Iterable[epath.Path]) -> Run:
    """`run` with `data.legacy` set, if a run in any of `roots` has read its data that way."""
    saved = filter(None, map(_saved_run, roots))
    is_legacy = run.data.legacy or any(each.data.legacy for each in saved)
    return run.updated({"data": {"legacy": is_legacy}})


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
    first_loss = hosts.gather(_first_loss(records))[0]
    passed_over, damage = {}, []
    for step in reversed(steps):
        path = folder / str(step)
        try:
            with hosts.together(DamagedCheckpointError):
                manifest = store.read_manifest(path)
            changes = _check_same_run(trainer.run, dataset.fingerprint, manifest, root)
            state = store.restore(path, manifest, trainer.shapes)
        except DamagedCheckpointError as error:
            passed_over[path] = "damaged"
            damage.append(str(error))  # not the error, whose frames hold the arrays
            continue
        # With the same settings, going back from a blown-up state would only repeat it.
        is_retry = any(not key.startswith(_NO_CURE) for key in changes)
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
        _announce(trainer.run, saved, step, changes, say)
        _warn_of_gaps(records, step, root, say)
        keys = {key: getattr(saved, key) for key in _AT_START}
        return Start(state, step, manifest.data["examples"], keys, first_loss), passed_over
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


def check_unchanged(run: Run, root: epath.Path) -> None:
    """Refuses a workdir whose run would have trained to other weights than `run` does."""
    path = root / workdir.CONFIG
    if not path.exists():
        return
    try:
        saved = Run.from_saved({**jsons.loads(path.read_bytes())})
    except (ValueError, TypeError) as error:
        raise UserError(
            f"{path} can't be read ({error}); mend it, or use a new --workdir"
        ) from None
    # A run saved before these two keys existed differs from their defaults, and must still pass.
    free = (*_BOOKKEEPING, "data.legacy", *["init_dither"] * (not saved.is_dithered))
    for key, (before, now) in _changes(saved, run).items():
        if not key.startswith(free):
            raise UserError(
                f"{root} was trained with {key}={before}, not {now}; "
                "set it back, or use a new --workdir"
            )


def _saved_run(root: epath.Path) -> Run | None:
    """The config of the newest checkpoint that has a whole manifest. `newest` reports damage."""
    folder = root / workdir.CHECKPOINTS
    for step in reversed(store.steps(folder)):
        with contextlib.suppress(DamagedCheckpointError):
            return origins.saved_run(store.read_manifest(folder / str(step)))
    return None


def _check_same_run(run: Run, fingerprint: str, manifest: Manifest, root: epath.Path) -> Changes:
    """Refuses another run's checkpoint. Gives the changes that a resume may make."""
    saved = origins.saved_run(manifest)
    if saved.policy != run.policy:
        raise UserError(
            f"{root} was trained under {saved.policy.name} and can't resume under "
            f"{run.policy.name}; "
            f"use a new --workdir, with --config.init_from={root} to keep the weights"
        )
    changes = _changes(saved, run)
    for key, (before, now) in changes.items():
        section, _, name = key.partition(".")
        if key in _FIXED or (section == "model" and name not in TRAINING_KEYS):
            raise UserError(
                f"{root} was trained with {key}={before} and can't resume with {now}; "
                "set it back, or use a new --workdir"
            )
    if manifest.data["fingerprint"] != fingerprint:
        raise UserError(
            f"{root} was trained on other tokens than data.source={run.data.source} gives now; "
            f"use a new --workdir, with --config.init_from={root} to keep the weights"
        )
    if manifest.step > run.steps:
        raise UserError(f"{root} is at step {manifest.step}, past steps={run.steps}; raise steps")
    return {key: change for key, change in changes.items() if key not in _AT_START}


def _announce(
    run: Run, saved: Run, step: int, changes: Changes, say: Callable[[str], None]
) -> None:
    listed = ", ".join(f"{key}={now} (was {before})" for key, (before, now) in changes.items())
    say(f"Resuming from step {step}" + (f", with {listed}" if listed else ""))
    if saved.init_from != run.init_from:
        say(f"init_from acts only at the start, so it stays {saved.init_from or 'unset'}")
    elif saved.is_dithered != run.is_dithered:
        say(f"init_dither acts only at the start, so it stays {saved.init_dither}")


def _first_loss(records: list[metrics.Record]) -> float | None:
    loss = next((record.get("eval_loss") for record in records if record["step"] == 0), None)
    return loss if isinstance(loss, float) else None


def _warn_of_gaps(
    records: list[metrics.Record], step: int, root: epath.Path, say: Callable[[str], None]
) -> None:
    if missing := set(range(step + 1)) - {record["step"] for record in records}:
        say(
            f"warning: {root / workdir.METRICS} has lost {len(missing):,} of its records, between "
            f"steps {min(missing)} and {max(missing)}; training isn't affected"
        )


def _changes(saved: Run, run: Run) -> Changes:
    before, now = saved.by_key(), run.by_key()
    keys = sorted(now, key=lambda key: key in _DERIVED)
    return {k: (before[k], now[k]) for k in keys if before[k] != now[k] and k != "variants"}
