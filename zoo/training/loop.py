"""The training loop. It waits on the device only where it logs, evaluates or saves."""

import contextlib
import dataclasses
import functools
import math
import pathlib
import time
from typing import Any

import jax
import numpy as np
from etils import epath
from rich.console import Console

from zoo import data, terminal
from zoo.data import tokenizers
from zoo.errors import UserError
from zoo.models import sampling
from zoo.run import Run
from zoo.training import (
    checkpoints,
    display,
    init_from,
    metrics,
    optimizers,
    resume,
    sharding,
    workdir,
)
from zoo.training.interrupts import Interrupts
from zoo.training.step import State, Trainer


class DivergedError(UserError):
    """Too many steps in a row weren't finite."""


@dataclasses.dataclass(frozen=True)
class Outcome:
    trainer: Trainer
    state: State
    signal: int  # the one that stopped the run early, or 0

    @property
    def exit_status(self) -> int:
        return 128 + self.signal if self.signal else 0


def set_up(run: Run, folder: str = "") -> tuple[Trainer, data.Data]:
    """Checks all that can be checked before a run, and writes nothing."""
    labels, run = run.model.labels, init_from.with_model(run, folder)
    dataset = data.load(run.data, run.seq_len, run.model)
    if labels and labels != dataset.labels:
        raise run.model.error("labels", f"must hold the data's: {', '.join(dataset.labels[:12])}")
    run = run.updated({"data": {"tokenizer": dataset.tokenizer.name}})
    model = dataset.complete(run.model)
    mesh = sharding.make_mesh(run.mesh, run.batch_size // run.microbatches)
    return Trainer(dataclasses.replace(run, model=model), mesh), dataset


def train(run: Run, folder: str, out: Console | None = None) -> Outcome:
    """Trains in `folder`, from its newest checkpoint if it has one."""
    return train_with(*set_up(run, folder), folder, out or terminal.console())


def train_with(trainer: Trainer, dataset: data.Data, folder: str, out: Console) -> Outcome:
    root, run = workdir.absolute(folder), trainer.run
    say = functools.partial(terminal.say, out)
    workdir.check(root)
    with contextlib.ExitStack() as stack:
        if existed := root.exists():
            stack.enter_context(workdir.locked(root))
        for note in dataset.notes:
            say(note)
        start = resume.newest(trainer, root, dataset.fingerprint, say) or resume.Start(
            trainer.start(run.seed, init_from.first_weights(trainer, say))
        )
        display.show_memory(out, run.policy, trainer.memory_of(start.state))

        # Nothing was written until here, so bad input leaves the workdir as it was.
        (root / workdir.CHECKPOINTS).mkdir(parents=True, exist_ok=True)
        if not existed:
            stack.enter_context(workdir.locked(root))
        for path in start.damaged:
            checkpoints.set_aside(path)
        outcome = Outcome(trainer, start.state, 0)
        if start.step < run.steps:
            workdir.write_json(root / workdir.CONFIG, run.to_dict())
            if run.data.tokenizer != tokenizers.BYTES and "://" not in folder:
                dataset.tokenizer.save(pathlib.Path(root / workdir.TOKENIZER))
            outcome = _Loop(trainer, dataset, root, start, out, stack).run()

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


class _Loop:
    def __init__(
        self,
        trainer: Trainer,
        dataset: data.Data,
        root: epath.Path,
        start: resume.Start,
        out: Console,
        stack: contextlib.ExitStack,
    ) -> None:
        run = trainer.run
        self.trainer, self.dataset, self.start = trainer, dataset, start
        self.tokens_per_step = run.batch_size * run.seq_len
        self.rate = jax.jit(optimizers.schedule(run.optimizer, run.steps))
        self.interrupts = stack.enter_context(Interrupts())
        self.log = stack.enter_context(contextlib.closing(metrics.Log(root, start.step)))
        writer = checkpoints.Writer(root / workdir.CHECKPOINTS, run.checkpoint.keep)
        self.writer = stack.enter_context(contextlib.closing(writer))
        bar = display.Progress(out, start.step, run.steps, self.tokens_per_step)
        self.progress = stack.enter_context(bar)

    def run(self) -> Outcome:
        run, state = self.trainer.run, self.start.state
        batches = self.dataset.train_batches(run.batch_size, run.seed, self.start.examples)
        if self.start.step == 0:
            self._record([{"step": 0, **self._evaluate(state)}])
        losses: list[jax.Array] = []
        train_step, stopping = None, 0
        for step in range(self.start.step + 1, run.steps + 1):
            stopping = self.interrupts.signal if step < run.steps else 0
            logs, evaluates, saves = (
                step == run.steps or (every > 0 and step % every == 0)
                for every in (run.log_every, run.eval_every, run.checkpoint.every)
            )
            batch = next(batches)
            inputs = (state, batch, np.bool_(logs))
            if train_step is None:  # compiled first, so that the speed is the steps' alone
                train_step, began = self.trainer.step.lower(*inputs).compile(), time.perf_counter()
            state, loss, descent = train_step(*inputs)
            losses.append(loss)
            if not (logs or evaluates or saves or stopping):
                continue

            values = enumerate(jax.device_get(losses), step - len(losses) + 1)
            records: list[metrics.Record] = [{"step": s, "loss": float(v)} for s, v in values]
            if logs:
                speed = len(losses) * self.tokens_per_step / (time.perf_counter() - began)
                records[-1].update(tokens_per_second=speed, **self._figures(state, descent))
                if run.log_fp8:
                    records[-1]["fp8"] = self.trainer.fp8_rates(state, batch).by_tensor()
            if evaluates:
                records[-1].update(self._evaluate(state))
            self._record(records)
            self._check_skips(state, records[-1])
            if saves or stopping:
                self._save(state, step)
            if stopping:
                break
            losses, began = [], time.perf_counter()
        return Outcome(self.trainer, state, stopping)

    def _record(self, records: list[metrics.Record]) -> None:
        self.log.write(records)
        self.progress.show(records[-1])

    def _figures(self, state: State, descent: Any) -> metrics.Record:
        taken = int(state["optimizer/count"])
        figures = {
            "learning_rate": float(self.rate(max(taken - 1, 0))),
            "skipped": int(state["optimizer/skipped"]),
            **descent.total(),
            "layers": descent.by_layer(),
        }
        if "optimizer/loss_scale/scale" in state:
            figures["loss_scale"] = float(state["optimizer/loss_scale/scale"])
        return figures

    def _evaluate(self, state: State) -> metrics.Record:
        run = self.trainer.run
        size, most = run.batch_size // run.microbatches, run.eval_batches * run.microbatches
        loss = self.trainer.evaluate(state, self.dataset.eval_batches(size, most))
        return {"eval_loss": loss, "perplexity": math.inf if loss > 700 else math.exp(loss)}

    def _check_skips(self, state: State, record: metrics.Record) -> None:
        in_a_row = int(state["optimizer/skipped_in_a_row"])
        if in_a_row >= self.trainer.run.max_skipped:
            cause = "the loss" if not math.isfinite(record["loss"]) else "the gradient"
            raise DivergedError(
                f"stopped at step {record['step']}: {cause} wasn't finite, and {in_a_row} steps "
                "in a row were skipped; lower optimizer.learning_rate, or choose a wider policy"
            )

    def _save(self, state: State, step: int) -> None:
        run = self.trainer.run
        examples = self.start.examples + (step - self.start.step) * run.batch_size
        position = {"fingerprint": self.dataset.fingerprint, "examples": examples}
        self.writer.save(
            state, step=step, policy=run.policy.to_dict(), config=run.to_dict(), data=position
        )
