"""What a run shows: a bar on a terminal, and plain lines elsewhere."""

import datetime

from rich import progress
from rich.console import Console

import policies
from zoo.runtime import terminal
from zoo.training.metrics import Record


def show_memory(out: Console, policy: policies.Policy, memory: policies.Memory) -> None:
    rows = [
        (role.replace("_", " "), ", ".join(memory.dtypes[role]), f"{size:.2f}")
        for role, size in memory.by_role.items()
    ]
    rows.append(("total", "", f"{memory.bytes_per_parameter:.2f}"))
    terminal.say(out, f"{memory.parameters:,} parameters under {policy.name}")
    out.print(terminal.table(("role", "dtype", "bytes a parameter"), rows, labels=2))


class Progress:
    """Shows a run's records. On a terminal, enter `bar` to draw it."""

    def __init__(self, out: Console, start: int, steps: int, tokens_per_step: int) -> None:
        self._out, self._steps, self._tokens_per_step = out, steps, tokens_per_step
        self.bar = progress.Progress(
            progress.BarColumn(),
            progress.MofNCompleteColumn(),
            progress.TextColumn("{task.description}", markup=False),
            console=out,
            auto_refresh=False,
        )
        self._task = self.bar.add_task("compiling", total=steps, completed=start)

    def show(self, record: Record) -> None:
        step = record["step"]
        if speed := record.get("tokens_per_second"):
            seconds = (self._steps - step) * self._tokens_per_step / speed
            left = datetime.timedelta(seconds=round(seconds))
            status = f"loss {record['loss']:.4f}  {speed:,.0f} tokens/s  {left} left"
            if "mfu" in record:
                status += f"  MFU {record['mfu']:.1%}"
            if record["skipped"]:
                status += f"  {record['skipped']} skipped"
            if self._out.is_terminal:
                self.bar.update(self._task, completed=step, description=status, refresh=True)
            else:
                if "edq_ratio" in record:
                    status += f"  EDQ ratio {record['edq_ratio']:.3f}"
                    status += f"  lost {record['lost_updates']:.1%}"
                terminal.say(self._out, f"step {step}/{self._steps}  {status}")
        if "eval_loss" in record:
            status = f"loss {record['eval_loss']:.4f}  perplexity {record['perplexity']:.2f}"
            terminal.say(self._out, f"step {step}/{self._steps}  held-out {status}")
