"""Resuming a run from its newest intact checkpoint, and the config keys that may change then."""

import dataclasses
import json
from collections.abc import Callable
from typing import Any

from etils import epath

from zoo.checkpoints import store, workdir
from zoo.checkpoints.state import State
from zoo.checkpoints.store import DamagedCheckpointError, Manifest
from zoo.config import Run
from zoo.errors import UserError
from zoo.models.config import TRAINING_KEYS
from zoo.pretrained import origins
from zoo.runtime import hosts
from zoo.training.step import Trainer

# With another value for any of these, the saved state or data position would mean something else.
_FIXED = ("seed", "seq_len", "data.task", "optimizer.name", "optimizer.variant")
# These act only before the first step, so a resumed run records them as they were then.
_AT_START = ("init_from", "init_dither")
_BOOKKEEPING = ("log_", "eval_every", "sample_tokens", "checkpoint.", "mesh.")
_DERIVED = ("model.max_length", "model.mlp_width")  # derived from others, so reported last


@dataclasses.dataclass(frozen=True)
class Start:
    """The state and the data position that a run starts or resumes from."""

    state: State
    step: int = 0
    examples: int = 0
    damaged: tuple[epath.Path, ...] = ()  # newer checkpoints that were passed over
    keys: dict[str, Any] = dataclasses.field(default_factory=dict)  # the saved `_AT_START` keys


def newest(
    trainer: Trainer, root: epath.Path, fingerprint: str, say: Callable[[str], None]
) -> Start | None:
    """Restores the newest intact checkpoint in the workdir `root`, if any. Writes nothing."""
    folder, errors = root / workdir.CHECKPOINTS, {}
    steps = store.steps(folder)
    hosts.require_same({"the checkpoints that they see": steps}, "give all one shared --workdir")
    for step in reversed(steps):
        path = folder / str(step)
        try:
            with hosts.together(DamagedCheckpointError):
                manifest = store.read_manifest(path)
            changes = _check_same_run(trainer.run, fingerprint, manifest, root)
            state = store.restore(path, manifest, trainer.shapes)
        except DamagedCheckpointError as error:
            errors[path] = str(error)  # not the error, whose frames hold the arrays
            continue
        for damage in errors.values():
            say(f"warning: {damage}")
        say(f"Resuming from step {step}" + (f", with {', '.join(changes)}" if changes else ""))
        saved = origins.saved_run(manifest)
        if saved.init_from != trainer.run.init_from:
            say(f"init_from acts only at the start, so it stays {saved.init_from or 'unset'}")
        elif saved.is_dithered != trainer.run.is_dithered:
            say(f"init_dither acts only at the start, so it stays {saved.init_dither}")
        keys = {key: getattr(saved, key) for key in _AT_START}
        return Start(state, step, manifest.data["examples"], tuple(errors), keys)
    if errors:
        raise UserError(
            f"{next(iter(errors.values()))}, and no whole one is left; "
            "restore it from a copy, or use a new --workdir"
        )
    return None


def check_unchanged(run: Run, root: epath.Path) -> None:
    """Refuses a workdir whose run would have trained to other weights than `run` does."""
    path = root / workdir.CONFIG
    if not path.exists():
        return
    saved = Run.from_saved(json.loads(path.read_text()))
    # A run saved before `init_dither` existed differs from its default, and must still pass.
    free = _BOOKKEEPING if saved.is_dithered else (*_BOOKKEEPING, "init_dither")
    for key, (before, now) in _changes(saved, run).items():
        if not key.startswith(free):
            raise UserError(
                f"{root} was trained with {key}={before}, not {now}; "
                "set it back, or use a new --workdir"
            )


def _check_same_run(run: Run, fingerprint: str, manifest: Manifest, root: epath.Path) -> list[str]:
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
    return [
        f"{k}={now} (was {before})" for k, (before, now) in changes.items() if k not in _AT_START
    ]


def _changes(saved: Run, run: Run) -> dict[str, tuple[Any, Any]]:
    """The old and the new value of each key that differs."""
    before, now = saved.by_key(), run.by_key()
    keys = sorted(now, key=lambda key: key in _DERIVED)
    return {k: (before[k], now[k]) for k in keys if before[k] != now[k] and k != "variants"}
