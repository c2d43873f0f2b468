"""A run from its config to its end: the workdir, the first state and the steps."""

import contextlib
import dataclasses
import functools

import jax
from etils import epath
from rich.console import Console

from zoo import data
from zoo.checkpoints import leases, store, workdir
from zoo.config import Run
from zoo.data import tokenizers
from zoo.models import generate
from zoo.pretrained import credits, generation
from zoo.runs import (
    capacity,
    display,
    frozen,
    imitation,
    init_from,
    profiling,
    resume,
    saving,
    teacher_loading,
    utilization,
)
from zoo.runs.fitting import Instruments, Outcome, fit
from zoo.runs.job import Job
from zoo.runs.reference import Reference
from zoo.runs.trainer import RunTrainer
from zoo.runs.verdict import Verdict
from zoo.runtime import hosts, terminal


@capacity.as_user_error()
def train(
    trainer: RunTrainer,
    dataset: data.Data,
    folder: str,
    out: Console,
    instruments: Instruments | None = None,
    is_stage: bool = False,
) -> Outcome:
    """Trains in `folder`, from its newest checkpoint if it has one. `set_up` gives the rest.

    With `is_stage` it is the first stage of another run, which has shown the devices and the data.
    """
    root, run = workdir.absolute(folder), trainer.run
    say = functools.partial(terminal.say, out)
    with contextlib.closing(leases.Lease(root)) as lease, contextlib.ExitStack() as stack:
        with hosts.together():
            if hosts.is_first():
                workdir.check(root)
                if root.exists():
                    lease.take(say)
        if not is_stage:
            display.show_devices(out, trainer.mesh)
            display.show_data(out, run, dataset)
        trainer = trainer.with_start(checkpoint=saving.with_kept_best(run, root))
        # A new run imitates before it loads its own teacher, since there may be no room for two.
        imitate = functools.partial(_imitate, trainer, dataset, root, out)
        is_empty = run.policy.serves and not hosts.from_first(lambda: _has_saved(root))
        stage = imitate() if is_empty else None
        if stage and stage.signal:
            return stage
        dataset = stack.enter_context(teacher_loading.loaded(trainer, dataset, root, say))
        if reference := Reference(dataset, root, out) if run.is_dpo else None:
            reference.resume(trainer)
            dataset = reference.dataset
        start, passed_over = resume.newest(trainer, root, dataset, say)
        stated, is_new = None, start is None
        source = run.init_from
        if start is None:
            # If all its checkpoints have diverged, a run begins again with its first stage.
            if passed_over and (stage := imitate()) and stage.signal:
                return stage
            source = str(root / imitation.FOLDER) if stage else source
            with hosts.together():
                init_from.check_tokenizer(run, dataset)
                stated = generation.at_start(run)
            weights = init_from.first_weights(trainer.with_start(init_from=source), say)
            first = trainer.start(run.seed, weights)
            jax.block_until_ready(first)  # a shortage of memory shows here
            start = resume.Start(first, base=frozen.base_of(run))
        trainer = trainer.rebuilt(steps=start.last_step or run.steps).with_start(**start.keys)
        trainer.state = start.state
        trainer.follow_schedule()
        run, instruments = trainer.run, instruments or Instruments()
        profiling.check(instruments.profile_steps, run.steps)
        display.show_steps(out, run, dataset, start.step, start.examples)
        for note in frozen.notes(run, dataset.tokenizer):
            say(note)
        active = utilization.active_parameters(trainer.spec.fresh)
        display.show_memory(out, run.policy, trainer.spec.memory_of(start.state), active)
        if has_steps_left := start.step < run.steps:
            _compile(trainer, dataset, out)

        # But for the lease, nothing was written until here: bad input leaves the workdir as it was.
        with hosts.together():
            if hosts.is_first():
                workdir.create(root)
                lease.take(say)
        lease.require_shared()
        with hosts.together():
            if hosts.is_first():
                resume.set_aside(passed_over, root)
                if has_steps_left:
                    _write_run_files(root, run, dataset)
                if stated:
                    stated.save(root)
                    credits.keep(run.init_from, root)
        if reference and is_new:
            reference.begin(trainer, source)
        job = Job(trainer, dataset, root, start, say)
        outcome, verdict = Outcome(trainer), Verdict(job)
        if has_steps_left:
            outcome = fit(job, out, lease, verdict, instruments)
        imitation.discard(run, root)

    if outcome.signal:
        how = "and saved" if outcome.is_saved else "without saving"
        with contextlib.suppress(SystemExit):  # Ctrl-C ends a pipe's reader too, and Rich exits
            say(f"Stopped {how} at step {trainer.steps}; the same command resumes")
        return outcome
    say(f"Step {run.steps} is saved in {folder}")
    if best := saving.best_of(run, dataset, root) if run.checkpoint.keep_best else None:
        display.show_best(out, folder, *best)
    if warning := verdict.conclude(best):
        say(warning)
    has_text = dataset.vocabulary == dataset.tokenizer.vocabulary and not run.model.is_encoder
    if run.sample_tokens and has_text:
        prompt = dataset.tokenizer.encode_prompt("\n")
        (tokens,) = generate(trainer.model, [prompt], run.sample_tokens, seed=run.seed)
        say(f"\nSample:\n{dataset.tokenizer.decode(tokens)}")
    return dataclasses.replace(outcome, warning=warning)


def _has_saved(root: epath.Path) -> bool:
    return bool(store.steps(root / workdir.CHECKPOINTS))


def _imitate(
    trainer: RunTrainer, dataset: data.Data, root: epath.Path, out: Console
) -> Outcome | None:
    """Trains the run's first stage, if it has one. The outcome holds none of that stage's state."""
    if (stage := imitation.prepared(trainer, dataset, root, out)) is None:
        return None
    outcome = train(stage, dataset, str(root / imitation.FOLDER), out, is_stage=True)
    # The device may have room for only one state, so this can't wait for the garbage collector.
    for array in outcome.trainer.state.values():
        array.delete()
    if not outcome.signal:
        terminal.say(out, "\nNow the run itself begins")
    return dataclasses.replace(outcome, trainer=trainer)


def _compile(trainer: RunTrainer, dataset: data.Data, out: Console) -> None:
    """Compiles the step, and shows the memory that it needs."""
    with display.compiling(out):
        need = capacity.checked_need(trainer, dataset)
    sizes = capacity.state_bytes(trainer), need.device if need else None
    display.show_need(out, *sizes, capacity.per_device(trainer.mesh))
    if trainer.run.offload != "none":
        terminal.say(out, capacity.offload_note(trainer, need))


def _write_run_files(root: epath.Path, run: Run, dataset: data.Data) -> None:
    workdir.write_json(root / workdir.CONFIG, run.to_dict())
    if run.data.tokenizer != tokenizers.BYTES or run.data.chat_template:
        with workdir.staged(root / workdir.TOKENIZER) as folder:
            dataset.tokenizer.save(folder)
