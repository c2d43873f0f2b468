"""A run's steps: `Trainer.fit`, with the callbacks that log, evaluate, show and save."""

import contextlib
import dataclasses
from typing import Any

from rich.console import Console

from zoo import data
from zoo.checkpoints.leases import Lease
from zoo.models.losses import perplexity
from zoo.runs import display, feeding, health, imitation, metrics, profiling, saving
from zoo.runs.due import Due
from zoo.runs.job import Job
from zoo.runs.readings import Readings
from zoo.runs.trainer import RunTrainer
from zoo.runs.verdict import Verdict
from zoo.runtime import hosts
from zoo.runtime.interrupts import Interrupts
from zoo.training import Callback, Metrics, Trainer, WeightsAndBiases, as_numbers


@dataclasses.dataclass(frozen=True)
class Outcome:
    trainer: RunTrainer  # with the last state
    signal: int = 0  # the one that stopped the run early
    is_saved: bool = True  # a run that a signal stops may have diverged
    warning: str = ""  # says so if training didn't help

    @property
    def exit_status(self) -> int:
        return 128 + self.signal if self.signal else 0


@dataclasses.dataclass(frozen=True)
class Instruments:
    """Ways to watch a run. They don't affect training."""

    profile_steps: range = range(0)
    peak_tflops: float = 0  # of one device; 0: its maker's figure, if we know it
    wandb: WeightsAndBiases | None = None


def fit(
    job: Job, out: Console, lease: Lease, verdict: Verdict, instruments: Instruments
) -> Outcome:
    """Takes the steps that are left. All hosts call it."""
    trainer, dataset, root, start, _ = job
    run, mesh, has_held_out = trainer.run, trainer.mesh, len(dataset.held_out) > 0
    with contextlib.ExitStack() as stack:
        due = Due(run, mesh, has_held_out, stack.enter_context(Interrupts()))
        log = stack.enter_context(metrics.Log(root, start.step)) if hosts.is_first() else None
        checkpoints = saving.Checkpoints(job, due, log)
        stack.callback(checkpoints.close)
        progress = display.Progress(out, start.step, run)
        if out.is_terminal:
            stack.enter_context(progress.bar)
        wandb = None
        with hosts.together():
            if instruments.wandb and hosts.is_first():
                wandb = stack.enter_context(instruments.wandb)
        queued: list[Metrics] = []

        def evaluate(_: Trainer, record: Metrics) -> None:
            if not due.evaluates:
                return
            # As in `report`, nothing is printed after a signal.
            with contextlib.nullcontext() if due.interrupts.signal else progress.evaluating():
                record.update(held_out_figures(trainer, dataset))

        def report(_: Trainer, record: Metrics) -> None:
            queued.append(record)
            if not due.waits:
                return
            for each in queued:
                each.update(as_numbers(each))
            lease.check()
            if checkpoints.first_loss is None and start.step == 0:
                checkpoints.first_loss = health.first_loss(queued)
            if log:
                log.write(queued)
            if wandb:
                wandb(trainer, record)
            # A signal ends a `tee` too, and a broken pipe would cost the save.
            if not due.interrupts.signal:
                progress.show(record)
            if "eval_loss" in record:
                verdict.note(record)
            queued.clear()

        def tidy(*_: object) -> None:
            if due.waits:
                imitation.discard(run, root)

        if start.step == 0 and has_held_out:
            first: Metrics = {"step": 0}
            evaluate(trainer, first)
            report(trainer, first)
            checkpoints.save_if_best(first)

        readings = Readings(trainer, due, instruments.peak_tflops)
        traced = instruments.profile_steps if hosts.is_first() else range(0)
        profiler = profiling.Profiler(root, traced)
        stack.callback(profiler.close)
        profiler(trainer, {"step": start.step})
        callbacks: list[Callback] = [
            due,
            lambda _, record: progress.follow(record["loss"], due.waits),
            readings,
            evaluate,
            report,
            checkpoints,
            tidy,
            profiler,
            readings.restart_clock,
        ]
        batches = readings.watching(feeding.train_batches(dataset, run, mesh, start.examples))
        # `checkpoints` stops a diverged run, in the steps that are waited for anyway.
        steps = run.steps - start.step
        trainer.fit(batches, callbacks, steps=steps, measure=due.is_logged, max_skipped=0)
    return Outcome(trainer, due.signal, checkpoints.health is not health.Health.DEAD)


def held_out_figures(trainer: RunTrainer, dataset: data.Data) -> dict[str, Any]:
    """An evaluation's part of a record. Its names differ from those of the step's own metrics."""
    means = trainer.evaluate(feeding.eval_batches(dataset, trainer.run, trainer.mesh))
    if trainer.run.is_dpo:
        return {f"eval_{name}": x for name, x in means.items()}
    named = {name if name == "accuracy" else f"eval_{name}": x for name, x in means.items()}
    return named | {"perplexity": perplexity(means.get("cross_entropy", means["loss"]))}
