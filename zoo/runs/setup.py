"""From a config to a run's data and trainer, with every check that needs no step."""

import contextlib
import dataclasses
from typing import Any

import jax

import policies
from zoo import data, tasks
from zoo.checkpoints import store, workdir
from zoo.config import Run
from zoo.config.run import INIT, as_first_released
from zoo.data import provenance, tokenizers
from zoo.data.chat import templates
from zoo.errors import UserError
from zoo.runs import (
    capacity,
    epochs,
    imitation,
    inherited,
    resume,
    same_run,
    serving,
    teacher_loading,
    untrained_tokens,
)
from zoo.runs.trainer import RunTrainer
from zoo.runtime import chips, hosts, hub, meshes
from zoo.tasks.preference import DpoConfig
from zoo.training import float16


def set_up(run: Run, folder: str = "", kernel: str = "auto") -> tuple[RunTrainer, data.Data]:
    """Loads the data and makes the trainer, with every check that it can. Writes nothing.

    If `folder` holds a run, what that chose at its start is chosen again.
    """
    # Paths may differ between hosts, so the tokens that are read from them are compared instead.
    settings = {key: value for key, value in run.by_key().items() if key not in same_run.PATHS}
    hosts.require_same(settings, "start all with the same config")
    if run.dpo != DpoConfig() and not run.is_dpo:
        raise UserError("the dpo.* keys are for data.task=preference; use --config=finetune_dpo")
    asked, run = run, run.for_devices(jax.device_count())
    with hosts.together():
        run, dataset = read_data(run, folder)
        notes = (*dataset.notes, *teacher_loading.check(run, dataset))
        dataset = dataclasses.replace(dataset, notes=notes, provenance=_provenance(run, dataset))
        saved = resume.saved_run(workdir.absolute(folder)) if folder else None
        policy, of_preset = _preset_as_saved(run.policy, saved)
        policy, of_devices = _policy_for_devices(run, policy, saved, folder)
    run = dataclasses.replace(run, policy=policy)
    notes = (*dataset.notes, *filter(None, (of_preset, of_devices)))
    dataset = dataclasses.replace(dataset, notes=notes)
    if run.batch_size != asked.batch_size:
        note = (
            f"batch_size={asked.batch_size} is raised to {run.batch_size}, for a row on each device"
        )
        dataset = dataclasses.replace(dataset, notes=(*dataset.notes, note))
    if asked.model.labels and asked.model.labels != dataset.labels:
        raise run.model.error("labels", f"must hold the data's: {', '.join(dataset.labels[:12])}")
    if jax.process_count() > 1:
        hosts.require_same(dataset.summary(), "give each the same files and tokenizer")
    if run.checkpoint.keep_best and not len(dataset.held_out):
        raise run.checkpoint.error(
            "keep_best", "goes by the held-out loss, and nothing is held out; set data.held_out"
        )
    run = epochs.with_steps(run, dataset).updated({"data": {"tokenizer": dataset.tokenizer.name}})
    run = dataclasses.replace(run, model=dataset.complete(run.model))
    serving.check(run, dataset)
    imitation.check(run)
    dataset = dataclasses.replace(dataset, notes=(*dataset.notes, *serving.notes(run)))
    mesh = meshes.make_mesh(run.mesh, run.batch_size // run.microbatches)
    trainer = RunTrainer(run, mesh, kernel)
    capacity.check_inputs(trainer)
    root = workdir.absolute(folder) if folder else None
    return untrained_tokens.with_their_rows(trainer, dataset, root), dataset


def read_data(run: Run, folder: str = "") -> tuple[Run, data.Data]:
    """The data, and `run` with the keys that come from it, `init_from` or a run in `folder`."""
    asked = run.model
    if folder:
        store.check_path(root := workdir.absolute(folder))
        resume.pin_revisions(root)
    run = inherited.with_model(run, folder)
    if folder:
        run = resume.with_saved_shape(resume.with_saved_choices(run, [root]), asked, root)
    dated = run.updated({"data": {"date": run.data.day.isoformat()}})
    dataset = tasks.load(dated.data, run.seq_len, run.model)
    run = dated if templates.tells_date(dataset.tokenizer) else run
    return dataclasses.replace(run, seq_len=dataset.length), dataset


def _preset_as_saved(policy: policies.Policy, saved: Run | None) -> tuple[policies.Policy, str]:
    """`policy`, or what its preset was when the `saved` run began, and a note that says so."""
    first = as_first_released(policy)
    if saved is None or first == policy or saved.policy not in (first, float16.version_of(first)):
        return policy, ""
    return first, "The run began under an earlier recipe for its matmuls, and keeps that"


def _policy_for_devices(
    run: Run, policy: policies.Policy, saved: Run | None, folder: str
) -> float16.Choice:
    """`policy`, or its float16 version. A run that resumes keeps the one it began with."""
    if not run.auto_float16:
        return float16.Choice(policy)
    choice = float16.choose(policy, chips.capability(jax.devices()[0]), run.model.family)
    if saved is None or saved.policy == choice.policy:
        return choice
    if saved.policy == policy:
        note = (
            f"{float16.LACKS_BFLOAT16}, and the run began in bfloat16, so they run in float32. "
            f"For float16, use a new --workdir, with --config.init_from={folder}"
        )
        return float16.Choice(saved.policy, note)
    if saved.policy == float16.version_of(policy):
        return float16.Choice(saved.policy, "The run began with float16 matmuls, and keeps them")
    return choice


def _provenance(run: Run, dataset: data.Data) -> dict[str, Any]:
    names = (run.init_from, run.data.tokenizer, run.teacher)
    models = [name for name in names if name not in ("", tokenizers.BYTES, INIT)]
    commits = {}
    for name in (*models, *provenance.repositories(run.data)):
        with contextlib.suppress(UserError):  # `init_from` may be gone once a run has begun
            if commit := hub.revision(name):
                commits[name] = commit
    return {"files": provenance.digest(run.data, dataset.tokenizer), "revisions": commits}
