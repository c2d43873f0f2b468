"""How many steps a run takes, if its length is given as `epochs`."""

import dataclasses
import math

from zoo import data
from zoo.config import Run


def examples(run: Run, dataset: data.Data) -> int:
    """How many examples `run.epochs` stands for."""
    return max(round(run.epochs * len(dataset.train)), 1)


def with_steps(run: Run, dataset: data.Data, step: int = 0, seen: int = 0) -> Run:
    """`run` with the `steps` that complete its epochs, from `step` and `seen` examples.

    The last batch is filled from the next epoch.
    """
    if not run.epochs:
        return run
    left = max(examples(run, dataset) - seen, 0)
    return dataclasses.replace(run, steps=step + math.ceil(left / run.batch_size))
