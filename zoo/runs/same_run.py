"""Which config keys may change when a run resumes, and which would make it another run.

If an upgrade has corrected how the same files are read, a run goes on with the new reading, and
says so.
"""

import dataclasses
import os
from typing import Any

from etils import epath

from zoo import data
from zoo.checkpoints import workdir
from zoo.checkpoints.store import Manifest
from zoo.config import Run
from zoo.data import tokenizers
from zoo.errors import UserError
from zoo.models.config import TRAINING_KEYS
from zoo.models.rounding import NONE
from zoo.pretrained import bases, origins
from zoo.runs import epochs
from zoo.runtime import hosts, jsons, terminal

# With another value for any of these, the saved state or data position would mean something else.
_FIXED = ("seed", "seq_len", "data.task", "optimizer.name", "optimizer.variant", "freeze")
# With another value for these, the held-out losses that rank the checkpoints wouldn't compare.
_OF_THE_LOSS = ("dpo", "teacher_policy", "teacher_weight", "label_weight")
# These act only before the first step, so a resumed run records them as they were then.
AT_START = ("init_from", "init_dither", "imitation_steps", "imitation_rate")
# The same files may lie elsewhere when a run resumes, or on each of its hosts.
PATHS = tuple(
    f"data.{key}" for key in ("source", "held_out_source", "data_dir", "tokenizer", "chat_template")
)
_BOOKKEEPING = (
    "log_",
    "eval_every",
    "sample_tokens",
    "checkpoint.",
    "mesh.",
    "offload",
    "auto_float16",  # It acts through the policy, which is compared by itself.
)
# Changing these can't cure a loss that has blown up.
_NO_CURE = (*_BOOKKEEPING, "steps", "epochs", "eval_batches", "max_skipped")
# These follow from the machine, so the command for a finished run may differ in them.
_MACHINE = ("batch_size", "microbatches", "gradient_release", "model.remat", "model.attention")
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
    # A run saved before `init_dither` existed differs from its default, and must still pass.
    free = _BOOKKEEPING if saved.is_dithered else (*_BOOKKEEPING, "init_dither")
    for key, (before, now) in _changes(saved, run).items():
        if not key.startswith(free):
            raise UserError(
                f"{root} was trained with {key}={before}, not {now}; "
                "set it back, or use a new --workdir"
            )


def check(run: Run, dataset: data.Data, manifest: Manifest, root: epath.Path) -> Changes:
    """Refuses another run's checkpoint. Gives the changes that a resume may make."""
    saved = origins.saved_run(manifest)
    anew = f"use a new --workdir, with --config.init_from={root} to keep the weights"
    if saved.serving != run.serving:
        raise UserError(
            f"{root} was trained with serving={saved.serving or NONE} and can't resume with "
            f"{run.serving or NONE}; set it back, or {anew}"
        )
    if saved.policy != run.policy:
        before, now = (each.policy.replace(serving=None).name for each in (saved, run))
        raise UserError(f"{root} was trained under {before} and can't resume under {now}; {anew}")
    _check_same_start(run, manifest, root)
    changes = _changes(saved, run)
    for key, (before, now) in changes.items():
        section, _, name = key.partition(".")
        is_adapters = section == "lora" and (run.lora.rank or saved.lora.rank)
        is_shape = section == "model" and name not in TRAINING_KEYS
        if key in _FIXED or is_adapters or is_shape or section in _OF_THE_LOSS:
            raise UserError(
                f"{root} was trained with {key}={before} and can't resume with {now}; "
                "set it back, or use a new --workdir"
            )
    if manifest.data["fingerprint"] != dataset.fingerprint and (
        cause := _other_data(changes, dataset, manifest, root)
    ):
        raise UserError(
            f"{root} was trained on other tokens than data.source={run.data.source} gives now, "
            f"since {cause}; {anew}"
        )
    seen = manifest.data["examples"]
    if (
        "epochs" in changes
        and run.epochs
        and seen - saved.batch_size >= epochs.examples(run, dataset)
    ):
        raise UserError(
            f"{root} has made {seen / len(dataset.train):.2f} passes over the data, "
            f"past epochs={run.epochs}; raise epochs"
        )
    if manifest.step > run.steps:
        raise UserError(f"{root} is at step {manifest.step}, past steps={run.steps}; raise steps")
    return {key: change for key, change in changes.items() if key not in AT_START}


def check_steps_left(run: Run, step: int, changes: Changes, root: epath.Path) -> None:
    """Refuses settings that a finished run would never train with."""
    unused = [key for key in changes if not key.startswith((*_NO_CURE, *PATHS, *_MACHINE))]
    if step == run.steps and unused:
        key, length = unused[0], "epochs" if run.epochs else "steps"
        raise UserError(
            f"{root} has finished, with {key}={changes[key][0]}, so {changes[key][1]} would train "
            f"nothing; use a new --workdir, or raise {length} to go on"
        )


def affect_training(changes: Changes) -> bool:
    """Whether the steps that were taken could go another way with `changes`."""
    return any(not key.startswith(_NO_CURE) for key in changes)


def announce(
    run: Run, dataset: data.Data, manifest: Manifest, changes: Changes, say: terminal.Say
) -> None:
    saved = origins.saved_run(manifest)
    listed = ", ".join(f"{key}={now} (was {before})" for key, (before, now) in changes.items())
    say(f"Resuming from step {manifest.step}" + (f", with {listed}" if listed else ""))
    if saved.init_from != run.init_from:
        say(f"init_from acts only at the start, so it stays {saved.init_from or 'unset'}")
    elif saved.is_dithered != run.is_dithered:
        say(f"init_dither acts only at the start, so it stays {saved.init_dither}")
    if (saved.imitation_steps, saved.imitation_rate) != (run.imitation_steps, run.imitation_rate):
        say("The imitation_* keys act only at the start, so they change nothing now")
    # The next checkpoint records the new tokens, so this is said only once.
    if manifest.data["fingerprint"] != dataset.fingerprint and manifest.step < run.steps:
        unknown = "provenance" not in manifest.data
        say(
            f"{run.data.source} now reads differently than when step {manifest.step} was saved. "
            "The run goes on with the corrected reading, and keeps its weights and schedule"
            + (". That checkpoint can't show whether the files changed too" if unknown else "")
        )


def _check_same_start(run: Run, manifest: Manifest, root: epath.Path) -> None:
    """Refuses another `init_from`, which would be ignored. The run itself may be named."""
    began, base = manifest.config["init_from"], bases.saved(manifest)
    if run.init_from in ("", began):
        return
    now = workdir.absolute(run.init_from)
    if now.is_relative_to(root) or (began and now == workdir.absolute(began)):
        return
    with hosts.together():
        has_moved = base and dataclasses.replace(base, name=run.init_from, revision="").find()
    if not has_moved:
        raise UserError(
            f"{root} began from {began or 'fresh weights'}, and can't start again from "
            f"init_from={run.init_from}; set it back, or use a new --workdir"
        )


def _other_data(changes: Changes, dataset: data.Data, manifest: Manifest, root: epath.Path) -> str:
    """Why a run has other tokens than its checkpoint; empty if only the reader has changed."""
    keys = [key for key in changes if key.startswith("data.")]
    if recorded := manifest.data.get("provenance"):
        if not recorded["files"] or recorded["files"] != dataset.provenance["files"]:
            return "its files, its tokenizer or its chat template have changed"
        keys = [key for key in keys if key not in PATHS]
    else:
        # Earlier releases recorded nothing of their files, but kept a copy of their tokenizer.
        copy = root / workdir.TOKENIZER
        before = tokenizers.load(
            str(copy) if copy.is_dir() else manifest.config["data"]["tokenizer"]
        )
        if before.digest != dataset.tokenizer.digest:
            return "its tokenizer has changed"
        keys = [key for key in keys if key != "data.tokenizer" and not _has_moved(*changes[key])]
    return f"{keys[0]} was {changes[keys[0]][0] or 'unset'}" if keys else ""


def _has_moved(before: Any, now: Any) -> bool:
    """Whether two values of a key are paths of one name, and the first is gone or is the second."""
    if not isinstance(before, str) or os.path.basename(before) != os.path.basename(now):
        return False
    return not os.path.exists(before) or os.path.realpath(before) == os.path.realpath(now)


def _changes(saved: Run, run: Run) -> Changes:
    before, now = saved.by_key(), run.by_key()
    keys = sorted(now, key=lambda key: key in _DERIVED)
    return {k: (before[k], now[k]) for k in keys if before[k] != now[k] and k != "variants"}
