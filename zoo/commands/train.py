"""Trains a model. The same command again resumes it."""

import math
import re

import policies
from zoo.commands import flag, options
from zoo.config import Run
from zoo.errors import UserError
from zoo.runs import fitting, loop, setup
from zoo.runtime import hosts, terminal
from zoo.training import WeightsAndBiases

FLAGS = [
    *options.CONFIG,
    flag.string("workdir", None, "Where the run is kept; runs/CONFIG-POLICY by default."),
    *options.KERNEL,
    *options.LAUNCH,
    flag.string("profile_steps", None, "FIRST-LAST: traces those steps into the workdir."),
    flag.number("peak_tflops", 0, "Of one device, for MFU; known for TPUs and some GPUs.", 0),
    flag.string("wandb", None, "A project in Weights & Biases, to log to that too."),
]


def run(values: flag.Values, overrides: flag.Overrides) -> int:
    run = options.read_config(values, overrides)
    policy = run.to_dict()["policy"]
    name = "-".join(filter(None, [policy if policy in policies.names() else "custom", run.serving]))
    if not math.isfinite(values.peak_tflops):
        raise UserError(f"--peak_tflops={values.peak_tflops} must be a finite number")
    folder, kernel, wandb = options.workdir(values, name), values.update_kernel, None
    if values.wandb:
        wandb = WeightsAndBiases(project=values.wandb, name=folder, config=run.to_dict())
    instruments = fitting.Instruments(_steps(values.profile_steps, run), values.peak_tflops, wandb)
    with options.launched(values):
        out = terminal.console(quiet=not hosts.is_first())
        return loop.train(*setup.set_up(run, folder, kernel), folder, out, instruments).exit_status


def _steps(text: str | None, run: Run) -> range:
    if not text:
        return range(0)
    found = re.fullmatch(r"(\d{1,18})-(\d{1,18})", text)
    # With `epochs`, the run itself checks the end, once it has read the data.
    last, within = (math.inf, "the run's steps") if run.epochs else (run.steps, f"1-{run.steps}")
    if not (found and 1 <= int(found[1]) <= int(found[2]) <= last):
        raise UserError(f"--profile_steps={text} must be FIRST-LAST, within {within}")
    return range(int(found[1]), int(found[2]) + 1)
