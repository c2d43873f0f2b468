"""A run from its config to its end: the checks, the workdir, the first state and the steps."""

import contextlib
import dataclasses
import functools

import jax
import numpy as np
from etils import epath
from rich.console import Console

from zoo import data
from zoo.checkpoints import leases, workdir
from zoo.config import Run
from zoo.data import tokenizers
from zoo.data.chat import templates
from zoo.models import sampling
from zoo.pretrained import generation
from zoo.runtime import hosts, meshes, terminal
from zoo.training import (
    capacity,
    display,
    epochs,
    feeding,
    frozen,
    init_from,
    profiling,
    resume,
    saving,
)
from zoo.training.step import Trainer
from zoo.training.stepping import Instruments, Outcome, Steps

# These paths may differ between hosts: the tokens read from them are compared instead.
_LOCAL_PATHS = ("data.source", "data.held_out_source", "data.data_dir", "data.tokenizer")


def set_up(run: Run, folder: str = "", kernel: str = "auto") -> tuple[Trainer, data.Data]:
    """Loads the data and makes the trainer, with every check that it can. Writes nothing."""
    settings = {key: value for key, value in run.by_key().items() if key not in _LOCAL_PATHS}
    hosts.require_same(settings, "start all with the same config")
    with hosts.together():
        asked, run = run.model, init_from.with_model(run, folder)
        if folder:
            root = workdir.absolute(folder)
            run = resume.with_legacy_model(resume.with_saved_reading(run, [root]), asked, root)
        dated = run.updated({"data": {"date": run.data.day.isoformat()}})
        dataset = data.load(dated.data, run.seq_len, run.model)
        run = dated if templates.tells_date(dataset.tokenizer) else run
    if asked.labels and asked.labels != dataset.labels:
        raise run.model.error("labels", f"must hold the data's: {', '.join(dataset.labels[:12])}")
    if jax.process_count() > 1:
        hosts.require_same(dataset.summary(), "give each the same files and tokenizer")
    if run.checkpoint.keep_best and not len(dataset.held_out):
        raise run.checkpoint.error(
            "keep_best", "goes by the held-out loss, and nothing is held out; set data.held_out"
        )
    run = epochs.with_steps(run, dataset).updated({"data": {"tokenizer": dataset.tokenizer.name}})
    model = dataset.complete(run.model)
    mesh = meshes.make_mesh(run.mesh, run.batch_size // run.microbatches)
    trainer = Trainer(dataclasses.replace(run, model=model), mesh, kernel)
    capacity.check_inputs(trainer)
    return trainer, dataset


def train(
    run: Run,
    folder: str,
    out: Console | None = None,
    instruments: Instruments | None = None,
    kernel: str = "auto",
) -> Outcome:
    """Trains in `folder`, from its newest checkpoint if it has one."""
    out = out or terminal.console(quiet=not hosts.is_first())
    return train_with(*set_up(run, folder, kernel), folder, out, instruments)


@capacity.as_user_error()
def train_with(
    trainer: Trainer,
    dataset: data.Data,
    folder: str,
    out: Console,
    instruments: Instruments | None = None,
) -> Outcome:
    """As `train`, with a trainer and data from `set_up`."""
    root, run = workdir.absolute(folder), trainer.run
    say = functools.partial(terminal.say, out)
    with contextlib.ExitStack() as stack:
        lease = stack.enter_context(contextlib.closing(leases.Lease(root)))
        with hosts.together():
            if hosts.is_first():
                workdir.check(root)
                if root.exists():
                    lease.take(say)
        display.show_devices(out, trainer.mesh)
        display.show_data(out, run, dataset)
        start, passed_over = resume.newest(trainer, root, dataset, say)
        if start is None:
            with hosts.together():
                stated = generation.at_start(run)
            first = trainer.start(run.seed, init_from.first_weights(trainer, say, narrow=True))
            jax.block_until_ready(first)  # a shortage of memory shows here
            start = resume.Start(first, base=frozen.base_of(run))
        last = epochs.with_steps(run, dataset, start.step, start.examples).steps
        trainer = trainer.with_steps(last).with_start(**start.keys)
        run, instruments = trainer.run, instruments or Instruments()
        profiling.check(instruments.profile_steps, run.steps)
        display.show_steps(out, run, dataset, start.step, start.examples)
        for warning in frozen.warnings(run):
            say(warning)
        display.show_memory(out, run.policy, trainer.memory_of(start.state))
        train_step = _compile(trainer, dataset, out) if start.step < run.steps else None

        # But for the lease, nothing was written until here: bad input leaves the workdir as it was.
        with hosts.together():
            if hosts.is_first():
                workdir.create(root)
                lease.take(say)
        lease.require_shared()
        with hosts.together():
            if hosts.is_first():
                resume.set_aside(passed_over, root)
                if train_step:
                    _write_run_files(root, run, dataset)
                if not start.step:
                    stated.save(root)
        outcome = Outcome(trainer, start.state, 0)
        if train_step:
            steps = Steps(trainer, dataset, root, start, out, stack, lease)
            outcome = steps.run(train_step, instruments)

    if outcome.signal:
        how = "and saved" if outcome.is_saved else "without saving"
        with contextlib.suppress(SystemExit):  # Ctrl-C ends a pipe's reader too, and Rich exits
            say(f"Stopped {how} at step {int(outcome.state['step'])}; the same command resumes")
        return outcome
    say(f"Step {run.steps} is saved in {folder}")
    if run.checkpoint.keep_best and (best := saving.best_of(run, dataset, root)):
        display.show_best(out, folder, *best)
    has_text = dataset.vocabulary == dataset.tokenizer.vocabulary and not run.model.is_encoder
    if run.sample_tokens and has_text:
        model, _ = trainer.objects(outcome.state)
        prompt = dataset.tokenizer.encode_prompt("\n")
        tokens = sampling.generate(model, prompt, run.sample_tokens, run.seed)
        say(f"\nSample:\n{dataset.tokenizer.decode(tokens)}")
    return outcome


def _compile(trainer: Trainer, dataset: data.Data, out: Console) -> jax.stages.Compiled:
    """Compiles the step, and shows the memory that it needs. Refuses one that can't fit."""
    batch, mesh = feeding.batch_shapes(dataset, trainer.run), trainer.mesh
    with out.status("compiling") if out.is_terminal else contextlib.nullcontext():
        step = trainer.step.lower(trainer.shapes, batch, np.False_).compile()
    if need := capacity.step_need(step, trainer):
        capacity.check_step(need, mesh)
    sizes = capacity.state_bytes(trainer), need.device if need else None
    display.show_need(out, *sizes, capacity.per_device(mesh))
    if trainer.run.offload != "none":
        terminal.say(out, capacity.offload_note(trainer, need))
    return step


def _write_run_files(root: epath.Path, run: Run, dataset: data.Data) -> None:
    workdir.write_json(root / workdir.CONFIG, run.to_dict())
    if run.data.tokenizer != tokenizers.BYTES:
        with workdir.staged(root / workdir.TOKENIZER) as folder:
            dataset.tokenizer.save(folder)
