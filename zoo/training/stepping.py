"""The loop over a run's steps. It waits for the devices only to log, evaluate or save."""

import contextlib
import dataclasses
import itertools
import math
import time
from typing import Any

import jax
import numpy as np
from etils import epath
from rich.console import Console

from zoo import data
from zoo.checkpoints import leases
from zoo.checkpoints.state import State
from zoo.config import optimizers
from zoo.errors import UserError
from zoo.models.losses import perplexity
from zoo.runtime import hosts, terminal
from zoo.runtime.interrupts import Interrupts, Vote
from zoo.training import display, feeding, health, metrics, profiling, resume, utilization
from zoo.training.health import Health
from zoo.training.saving import Saver
from zoo.training.step import Trainer


class DivergedError(UserError):
    """Too many steps in a row weren't finite."""


@dataclasses.dataclass(frozen=True)
class Outcome:
    trainer: Trainer
    state: State
    signal: int  # the one that stopped the run early, or 0
    is_saved: bool = True  # a run that a signal stops may have diverged

    @property
    def exit_status(self) -> int:
        return 128 + self.signal if self.signal else 0


@dataclasses.dataclass(frozen=True)
class Instruments:
    """Options for profiling and MFU. They don't affect training."""

    profile_steps: range = range(0)
    peak_tflops: float = 0  # of one device; 0: its maker's figure, if we know it


class Steps:
    """The training loop. The log, writer and progress bar that it opens close with `stack`."""

    def __init__(
        self,
        trainer: Trainer,
        dataset: data.Data,
        root: epath.Path,
        start: resume.Start,
        out: Console,
        stack: contextlib.ExitStack,
        lease: leases.Lease,
    ) -> None:
        run = trainer.run
        self.trainer, self.dataset, self.start = trainer, dataset, start
        self.root, self.stack, self.lease = root, stack, lease
        self.out, self.first_loss = out, start.first_loss
        self.tokens_per_step = run.batch_size * run.seq_len
        self.rate = jax.jit(optimizers.schedule(run.optimizer, run.steps))
        self.interrupts = stack.enter_context(Interrupts())
        self.log = None
        if hosts.is_first():
            self.log = stack.enter_context(metrics.Log(root, start.step))
        saver = Saver(run, dataset, root, trainer.frozen_arrays, start.base)
        self.saver = stack.enter_context(contextlib.closing(saver))
        self.progress = display.Progress(out, start.step, run)
        if out.is_terminal:
            stack.enter_context(self.progress.bar)

    def run(self, train_step: jax.stages.Compiled, instruments: Instruments) -> Outcome:
        run, mesh, state = self.trainer.run, self.trainer.mesh, self.start.state
        batches = feeding.train_batches(self.dataset, run, mesh, self.start.examples)
        peak_speed = utilization.peak_tokens_per_second(
            run.model, run.seq_len, mesh, instruments.peak_tflops, self.trainer.frozen
        )
        traced = instruments.profile_steps if hosts.is_first() else range(0)
        profiler = profiling.Profiler(self.root, traced)
        self.stack.callback(profiler.close)
        vote = Vote(mesh)
        has_held_out = len(self.dataset.held_out) > 0
        if self.start.step == 0 and has_held_out:
            self._record([{"step": 0, **self._evaluate(state)}])
        batches = itertools.chain([next(batches)], batches)  # the reader's start isn't timed
        losses: list[jax.Array] = []
        stopping, is_due, found, began = 0, False, Health.GOOD, time.perf_counter()
        for step in range(self.start.step + 1, run.steps + 1):
            stopping = vote(self.interrupts.signal) if step < run.steps else 0
            logs, evaluates, saves = (
                step == run.steps or (every > 0 and step % every == 0)
                for every in (run.log_every, run.eval_every, run.checkpoint.every)
            )
            evaluates, batch = evaluates and has_held_out, next(batches)
            profiler.before(step, state)
            state, loss, descent = train_step(state, batch, np.bool_(logs))
            losses.append(loss)
            is_due = is_due or saves or bool(stopping)
            waits = logs or evaluates or is_due
            self.progress.follow(loss, waits)
            if not waits:
                continue

            values = enumerate(jax.device_get(losses), step - len(losses) + 1)
            records: list[metrics.Record] = [{"step": s, "loss": float(v)} for s, v in values]
            if logs:
                speed = len(losses) * self.tokens_per_step / (time.perf_counter() - began)
                records[-1].update(tokens_per_second=speed, **self._figures(state, descent))
                if peak_speed:
                    records[-1]["mfu"] = speed / peak_speed
                if run.log_fp8:
                    records[-1]["fp8"] = self.trainer.fp8_rates(state, batch).by_tensor()
            if evaluates:
                records[-1].update(self._evaluate(state))
            self._record(records)
            if int(state["optimizer/skipped_in_a_row"]) >= run.max_skipped:
                raise _diverged(state, records[-1])
            if (is_best := self.saver.is_best(records[-1])) or is_due:
                found = self._checkpoint(state, records[-1], bool(stopping), is_best)
                is_due = found is Health.SKIPPING  # so the next step that is taken gets saved
            if stopping:
                break
            losses, began = [], time.perf_counter()
        return Outcome(self.trainer, state, stopping, found is not Health.DEAD)

    def _record(self, records: list[metrics.Record]) -> None:
        self.lease.check()
        if self.first_loss is None and self.start.step == 0:
            self.first_loss = health.first_loss(records)
        if self.log:
            self.log.write(records)
        if not self.interrupts.signal:  # it ends a `tee` too, and a broken pipe would cost the save
            self.progress.show(records[-1])

    def _figures(self, state: State, descent: Any) -> metrics.Record:
        taken = int(state["optimizer/count"])
        figures: metrics.Record = {
            "learning_rate": float(self.rate(max(taken - 1, 0))),
            "skipped": int(state["optimizer/skipped"]),
        }
        if descent is not None:
            figures.update(descent.total(), layers=descent.by_layer())
        if "optimizer/loss_scale/scale" in state:
            figures["loss_scale"] = float(state["optimizer/loss_scale/scale"])
        return figures

    def _evaluate(self, state: State) -> metrics.Record:
        batches = feeding.eval_batches(self.dataset, self.trainer.run, self.trainer.mesh)
        loss, others = self.trainer.measure(state, batches)
        return {"eval_loss": loss, "perplexity": perplexity(loss), **others}

    def _checkpoint(
        self, state: State, record: metrics.Record, stopping: bool, is_best: bool
    ) -> Health:
        """Saves a good state. A doubtful one is saved only as the run ends, and evicts nothing."""
        step, found = record["step"], health.of(state, self.trainer, self.dataset, self.first_loss)
        is_last = step == self.trainer.run.steps
        if found is Health.GOOD:
            self._save(state, record, evicts=True)
        elif found is Health.DEAD and is_last:
            raise _diverged(state, record)
        elif found is not Health.DEAD and (is_last or stopping):
            terminal.say(self.out, f"warning: {found.value}, so step {step} replaces no checkpoint")
            self._save(state, record, evicts=False)
        elif found is not Health.SKIPPING:
            terminal.say(self.out, f"warning: {found.value}, so step {step} isn't saved")
        elif is_best:  # skipping a step left the weights as good as they were measured
            self._save(state, record, evicts=False)
        return found

    def _save(self, state: State, record: metrics.Record, evicts: bool) -> None:
        taken = record["step"] - self.start.step
        if self.log:
            self.log.flush()
        examples = self.start.examples + taken * self.trainer.run.batch_size
        self.saver.save(state, record, examples, evicts)


def _diverged(state: State, record: metrics.Record) -> DivergedError:
    cause = "the loss" if not math.isfinite(record["loss"]) else "the gradient"
    return DivergedError(
        f"stopped at step {record['step']}: {cause} wasn't finite, and "
        f"{int(state['optimizer/skipped_in_a_row'])} steps in a row were skipped; "
        "lower optimizer.learning_rate, or choose a wider policy"
    )
