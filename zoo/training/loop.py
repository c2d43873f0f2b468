"""A run from its config to its end: the checks, the workdir, the first state and the steps."""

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
from zoo.models import sampling
from zoo.runtime import hosts, meshes, terminal
from zoo.training import display, init_from, resume
from zoo.training.step import Trainer
from zoo.training.stepping import Instruments, Outcome, Steps

# These paths may differ between hosts: the tokens read from them are compared instead.
_LOCAL_PATHS = ("data.source", "data.held_out_source", "data.data_dir", "data.tokenizer")


def set_up(run: Run, folder: str = "", kernel: str = "auto") -> tuple[Trainer, data.Data]:
    """Loads the data and makes the trainer, with every check that it can. Writes nothing."""
    settings = {key: value for key, value in run.by_key().items() if key not in _LOCAL_PATHS}
    hosts.require_same(settings, "start all with the same config")
    with hosts.together():
        labels, run = run.model.labels, init_from.with_model(run, folder)
        dataset = data.load(run.data, run.seq_len, run.model)
    if labels and labels != dataset.labels:
        raise run.model.error("labels", f"must hold the data's: {', '.join(dataset.labels[:12])}")
    if jax.process_count() > 1:
        hosts.require_same(dataset.summary(), "give each the same files and tokenizer")
    run = run.updated({"data": {"tokenizer": dataset.tokenizer.name}})
    model = dataset.complete(run.model)
    mesh = meshes.make_mesh(run.mesh, run.batch_size // run.microbatches)
    return Trainer(dataclasses.replace(run, model=model), mesh, kernel), dataset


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
        for note in dataset.notes:
            say(note)
        start = resume.newest(trainer, root, dataset.fingerprint, say) or resume.Start(
            trainer.start(run.seed, init_from.first_weights(trainer, say))
        )
        trainer = trainer.with_start(**start.keys)
        run = trainer.run
        display.show_memory(out, run.policy, trainer.memory_of(start.state))

        # But for the lease, nothing was written until here: bad input leaves the workdir as it was.
        with hosts.together():
            if hosts.is_first():
                workdir.create(root)
                lease.take(say)
        lease.require_shared()
        with hosts.together():
            if hosts.is_first():
                _write_run_files(root, run, dataset, start)
        outcome = Outcome(trainer, start.state, 0)
        if start.step < run.steps:
            steps = Steps(trainer, dataset, root, start, out, stack, lease)
            outcome = steps.run(instruments or Instruments())

    if outcome.signal:
        say(f"Stopped and saved at step {int(outcome.state['step'])}; the same command resumes")
        return outcome
    say(f"Step {run.steps} is saved in {folder}")
    has_text = dataset.vocabulary == dataset.tokenizer.vocabulary and not run.model.is_encoder
    if run.sample_tokens and has_text:
        model, _ = trainer.objects(outcome.state)
        prompt = dataset.tokenizer.encode_prompt("\n")
        tokens = sampling.generate(model, prompt, run.sample_tokens, run.seed)
        say(f"\nSample:\n{dataset.tokenizer.decode(tokens)}")
    return outcome


def _write_run_files(root: epath.Path, run: Run, dataset: data.Data, start: resume.Start) -> None:
    for path in start.damaged:
        store.set_aside(path)
    if start.step < run.steps:
        workdir.write_json(root / workdir.CONFIG, run.to_dict())
        if run.data.tokenizer != tokenizers.BYTES:
            with workdir.staged(root / workdir.TOKENIZER) as folder:
                dataset.tokenizer.save(folder)
