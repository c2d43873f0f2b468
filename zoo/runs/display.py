"""What a run shows: a bar on a terminal, and plain lines elsewhere.

The plain lines also say when the run compiles, and when it starts a long evaluation.
"""

import collections
import contextlib
import datetime
import math
import shlex
import time
from collections.abc import Iterable, Iterator
from typing import Any

import jax
from jax.sharding import Mesh
from rich import progress
from rich.console import Console

import policies
from zoo import data
from zoo.checkpoints import workdir
from zoo.config import Run, optimizers
from zoo.runs import feeding
from zoo.runs.metrics import Record
from zoo.runs.planning import ladder
from zoo.runtime import meshes, terminal

_LONG_SECONDS = 10
_QUIET_SECONDS = 30  # between two lines of progress


def compiling(out: Console) -> contextlib.AbstractContextManager[object]:
    """Says that the step is being compiled: with a spinner while it lasts, or in a plain line."""
    if out.is_terminal:
        return out.status("compiling")
    terminal.say(out, "Compiling the training step")
    return contextlib.nullcontext()


def counting(out: Console, batches: Iterable[data.Batch], total: int) -> Iterator[data.Batch]:
    """Passes `batches` on, and shows how many are scored: with a bar, or in a line now and then."""
    if out.is_terminal:
        yield from progress.track(batches, "scoring", total, console=out, transient=True)
        return
    said = time.monotonic()
    for done, batch in enumerate(batches):
        if time.monotonic() - said >= _QUIET_SECONDS:
            terminal.say(out, f"scored {done:,}/{total:,} batches")
            said = time.monotonic()
        yield batch


def show_devices(out: Console, mesh: Mesh) -> None:
    kinds = collections.Counter(device.device_kind for device in mesh.devices.flat)
    devices = " and ".join(f"{count} x {kind}" for kind, count in kinds.items())
    count = len({device.process_index for device in mesh.devices.flat})
    shape = meshes.described(mesh.shape)
    processes = "1 process" if count == 1 else f"{count} processes"
    terminal.say(out, f"Devices: {devices} in {processes}; mesh {shape}")


def show_data(out: Console, run: Run, dataset: data.Data) -> None:
    train, held_out = (len(part) * dataset.length for part in (dataset.train, dataset.held_out))
    batch = feeding.batch_shapes(dataset, run)
    # A decoder's segments are whole examples, which leave the end of a row over.
    is_padded = "mask" in batch or ("segments" in batch and not run.model.is_encoder)
    line = f"Data: {run.data.source}, with {train:,} tokens to train on and "
    line += f"{held_out:,} held out" if held_out else "none held out"
    terminal.say(out, f"{line}, padding included" if is_padded else line)
    for note in dataset.notes:
        terminal.say(out, note)


def show_steps(out: Console, run: Run, dataset: data.Data, step: int, examples: int) -> None:
    """`step` and `examples` are those behind a resumed run, whose batch may have changed."""
    total = examples + (run.steps - step) * run.batch_size
    passes = total / len(dataset.train)
    terminal.say(
        out,
        f"Steps: {run.steps:,} of {run.batch_size} x {run.seq_len} tokens, "
        f"{total * run.seq_len:,} in all: {passes:{',.2f' if passes >= 0.1 else '.2g'}} "
        "passes over the data",
    )
    length = f"epochs={run.epochs}" if run.epochs else ""
    for warning in optimizers.schedule_warnings(run.optimizer, run.steps, length):
        terminal.say(out, warning)


def show_best(out: Console, folder: str, step: int, loss: float) -> None:
    path = shlex.quote(f"{folder.rstrip('/')}/{workdir.CHECKPOINTS}/{step}")
    terminal.say(out, f"The best checkpoint, with held-out loss {loss:.4f}, is --model={path}")


def show_need(out: Console, state: int, step: int | None, limit: int | None) -> None:
    """The arguments are bytes on each device, or None where that isn't known."""
    line = f"Memory on each device: {terminal.size(state)} for the state"
    line += f", {terminal.size(step)} during a step" if step else ""
    terminal.say(out, line + (f", of {terminal.size(limit)}" if limit else ""))


def show_memory(
    out: Console, policy: policies.Policy, memory: policies.Memory, active: int
) -> None:
    """`active` counts the parameters that one token meets."""
    rows = [
        (role.replace("_", " "), ", ".join(memory.dtypes[role]), f"{size:.2f}")
        for role, size in memory.by_role.items()
    ]
    rows.append(("total", "", f"{memory.bytes_per_parameter:.2f}"))
    trained = f", of which {memory.parameters - memory.frozen:,} train" if memory.frozen else ""
    count = f"{memory.parameters:,} parameters"
    if active < memory.parameters:
        count += f" ({active:,} active)"
    terminal.say(out, f"{count} under {ladder.label(policy)}{trained}")
    out.print(terminal.table(("role", "dtype", "bytes a parameter"), rows, labels=2))


class Progress:
    """Shows a run's records. On a terminal, enter `bar` to draw it."""

    def __init__(self, out: Console, start: int, run: Run) -> None:
        self._out, self._steps, self._tokens_per_step = out, run.steps, run.batch_size * run.seq_len
        self._is_classifier = bool(run.model.labels)
        # Stochastic rounding leaves most weights unchanged in any one step, and loses nothing.
        self._shows_lost = not policies.storage.get(run.policy.formats.weights).is_random
        self.bar = progress.Progress(
            progress.BarColumn(),
            progress.MofNCompleteColumn(),
            progress.TextColumn("{task.description}", markup=False),
            console=out,
            auto_refresh=False,
        )
        self._task = self.bar.add_task("", total=run.steps, completed=start)
        self._running: collections.deque[Any] = collections.deque()
        self._evaluation_seconds = math.inf  # of the last one; the first also compiles

    @contextlib.contextmanager
    def evaluating(self) -> Iterator[None]:
        """Off a terminal, announces an evaluation that is likely to take long."""
        if self._evaluation_seconds >= _LONG_SECONDS and not self._out.is_terminal:
            terminal.say(self._out, "Evaluating on the held-out data")
        began = time.monotonic()
        yield
        self._evaluation_seconds = time.monotonic() - began

    def follow(self, loss: jax.Array, wait: bool) -> None:
        """Moves the bar for each step that has finished. `loss` is the newest queued step's.

        With `wait`, it follows the queued steps to their end. Otherwise it never blocks.
        """
        if not self._out.is_terminal:
            return
        self._running.append(loss)
        while self._running and (wait or self._running[0].is_ready()):
            self._running.popleft().block_until_ready()
            self.bar.update(self._task, advance=1, refresh=True)

    def show(self, record: Record) -> None:
        step = record["step"]
        if speed := record.get("tokens_per_second"):
            seconds = (self._steps - step) * self._tokens_per_step / speed
            left = datetime.timedelta(seconds=round(seconds))
            status = f"loss {record['loss']:.4f}  grad_norm {record['grad_norm']:.3g}"
            status += f"  {speed:,.0f} tokens/s  {left} left"
            if "kl" in record:
                status += f"  KL {record['kl']:.4f}"
            if "margin" in record:
                status += f"  margin {record['margin']:.3f}  accuracy {record['accuracy']:.2f}"
            if "mfu" in record:
                status += f"  MFU {record['mfu']:.1%}"
            if "expert_load" in record:
                status += f"  busiest expert {record['expert_load']:.1f}x"
                if record["idle_experts"]:
                    status += f", {record['idle_experts']:.0%} idle"
            if record["skipped"]:
                status += f"  {record['skipped']} skipped"
            if self._out.is_terminal:
                self.bar.update(self._task, description=status, refresh=True)
            else:
                if "edq_ratio" in record:
                    status += f"  EDQ ratio {record['edq_ratio']:.3f}"
                if "lost_updates" in record and self._shows_lost:
                    status += f"  lost {record['lost_updates']:.1%}"
                terminal.say(self._out, f"step {step}/{self._steps}  {status}")
        if "eval_loss" in record:
            status = f"loss {record['eval_loss']:.4f}  "
            if self._is_classifier and "accuracy" in record:
                status += f"accuracy {record['accuracy']:.4f}"
            elif "eval_margin" in record:
                status += f"margin {record['eval_margin']:.4f}  "
                status += f"accuracy {record['eval_accuracy']:.4f}  "
                status += f"rewards {record['eval_chosen_reward']:+.3f} chosen, "
                status += f"{record['eval_rejected_reward']:+.3f} rejected"
            else:
                status += f"perplexity {record['perplexity']:.2f}"
            if "eval_kl" in record:
                status += f"  KL {record['eval_kl']:.4f}"
            terminal.say(self._out, f"step {step}/{self._steps}  held-out {status}")
