"""The training loop beside its own bare jitted step: data, logging and EDQ included.

At each logging line the loop pauses for as many bare steps, so both see the same machine.

python -m benchmarks.loop_overhead [CONFIG]
"""

import statistics
import sys
import tempfile
import time

import jax
import numpy as np
from rich.console import Console

from zoo import config
from zoo.training import loop


class Stopwatch(Console):
    def __init__(self, trainer, batch) -> None:
        super().__init__(force_terminal=False)
        self.trainer, self.batch, self.state = trainer, batch, trainer.start(0)
        self.resumed: float | None = None
        self.ratios: list[float] = []

    def print(self, line="", *_, **__) -> None:
        if "tokens/s" not in str(line):
            return
        paused = time.perf_counter()
        for _ in range(self.trainer.run.log_every):
            self.state = self.trainer.step(self.state, self.batch, np.False_)[0]
        jax.block_until_ready(self.state)
        if self.resumed is not None:
            self.ratios.append((paused - self.resumed) / (time.perf_counter() - paused))
        self.resumed = time.perf_counter()


def main(name: str = "gpt_collage") -> None:
    quiet = {"eval_every": "0", "checkpoint.every": "0", "sample_tokens": "0"}
    run = config.resolve(name, quiet)
    trainer, dataset = loop.set_up(run.updated({"steps": 12 * run.log_every + 1}))
    watch = Stopwatch(trainer, jax.device_put(next(dataset.train_batches(run.batch_size, 0, 0))))
    with tempfile.TemporaryDirectory() as folder:
        loop.train_with(trainer, dataset, folder, watch)
    ratios = watch.ratios[:-1]  # the last interval is one step and an evaluation
    low, median, high = statistics.quantiles(ratios)
    print(f"loop / bare step: median {median:.3f}, quartiles {low:.3f} to {high:.3f}")


if __name__ == "__main__":
    main(*sys.argv[1:])
