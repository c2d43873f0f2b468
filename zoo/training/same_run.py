"""Which config keys may change when a run resumes, and which would make it another run."""

from collections.abc import Callable
from typing import Any

from etils import epath

from zoo import data
from zoo.checkpoints import workdir
from zoo.checkpoints.store import Manifest
from zoo.config import Run
from zoo.errors import UserError
from zoo.models.config import TRAINING_KEYS
from zoo.pretrained import origins
from zoo.runtime import jsons
from zoo.training import epochs

# With another value for any of these, the saved state or data position would mean something else.
_FIXED = ("seed", "seq_len", "data.task", "optimizer.name", "optimizer.variant", "freeze")
# These act only before the first step, so a resumed run records them as they were then.
AT_START = ("init_from", "init_dither")
_BOOKKEEPING = ("log_", "eval_every", "sample_tokens", "checkpoint.", "mesh.", "offload")
# Changing these can't cure a loss that has blown up.
_NO_CURE = (*_BOOKKEEPING, "steps", "epochs", "eval_batches", "max_skipped")
_DERIVED = ("model.max_length", "model.mlp_width")  # derived from others, so reported last

Changes = dict[str, tuple[Any, Any]]  # the old and the new value, by key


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


def check(run: Run, dataset: data.Data, manifest: Manifest, root: epath.Path) -> Changes:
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
        is_adapters = section == "lora" and (run.lora.rank or saved.lora.rank)
        if key in _FIXED or is_adapters or (section == "model" and name not in TRAINING_KEYS):
            raise UserError(
                f"{root} was trained with {key}={before} and can't resume with {now}; "
                "set it back, or use a new --workdir"
            )
    if manifest.data["fingerprint"] != dataset.fingerprint:
        raise UserError(
            f"{root} was trained on other tokens than data.source={run.data.source} gives now; "
            f"use a new --workdir, with --config.init_from={root} to keep the weights"
        )
    seen = manifest.data["examples"]
    if run.epochs and seen - saved.batch_size >= epochs.examples(run, dataset):
        raise UserError(
            f"{root} has made {seen / len(dataset.train):.2f} passes over the data, "
            f"past epochs={run.epochs}; raise epochs"
        )
    if manifest.step > run.steps:
        raise UserError(f"{root} is at step {manifest.step}, past steps={run.steps}; raise steps")
    return {key: change for key, change in changes.items() if key not in AT_START}


def affect_training(changes: Changes) -> bool:
    """Whether the steps that were taken could go another way with `changes`."""
    return any(not key.startswith(_NO_CURE) for key in changes)


def announce(run: Run, saved: Run, step: int, changes: Changes, say: Callable[[str], None]) -> None:
    listed = ", ".join(f"{key}={now} (was {before})" for key, (before, now) in changes.items())
    say(f"Resuming from step {step}" + (f", with {listed}" if listed else ""))
    if saved.init_from != run.init_from:
        say(f"init_from acts only at the start, so it stays {saved.init_from or 'unset'}")
    elif saved.is_dithered != run.is_dithered:
        say(f"init_dither acts only at the start, so it stays {saved.init_dither}")


def _changes(saved: Run, run: Run) -> Changes:
    before, now = saved.by_key(), run.by_key()
    keys = sorted(now, key=lambda key: key in _DERIVED)
    return {k: (before[k], now[k]) for k in keys if before[k] != now[k] and k != "variants"}
