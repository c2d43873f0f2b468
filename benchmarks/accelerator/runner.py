"""Runs the parts in turn, within a deadline."""

import functools
import pathlib
import sys
import time

from benchmarks.accelerator.parts import Part, Sizes
from benchmarks.accelerator.results import Outcome, Results, Status
from benchmarks.accelerator.worker import Worker

GRACE_SECONDS = 30  # how far a row that has begun may run past its part's time


def run(
    worker: Worker, results: Results, sizes: Sizes, folder: pathlib.Path, deadline: float
) -> None:
    """Fills `results`, and writes them after each row. `deadline` is by `time.monotonic`.

    Each part gets its share of the time that is left, so what one leaves goes to the later ones.
    """
    waiting: list[Part] = list(results.parts.values())
    for name, part in results.parts.items():
        share = part.share / sum(other.share for other in waiting)
        waiting.pop(0)
        end = time.monotonic() + share * (deadline - time.monotonic())
        print(f"\n{part.title}", flush=True)
        outcomes = results.outcomes[name] = {}
        for label, measure in part.rows(sizes):
            print(f"  {label}: ", end="", flush=True)
            if part.isolated:
                worker.close()
            outcome, now = Outcome(Status.NO_TIME, {}), time.monotonic()
            if now < end:
                earlier = {k: row.figures for k, row in outcomes.items() if row.status == Status.OK}
                seconds = min(end + GRACE_SECONDS, deadline) - now
                outcome = worker.call(functools.partial(measure, earlier), seconds)
            outcomes[label] = outcome
            print(outcome, flush=True)
            print(outcome.traceback, end="", file=sys.stderr, flush=True)
            results.write(folder)
