"""How `prepare`, reading and training grow with the corpus.

python -m benchmarks.data_speed [MEGABYTES ...]

Each measurement has a process of its own. Times are its CPU time, all threads together, without
the imports.
"""

import concurrent.futures
import contextlib
import io
import json
import multiprocessing
import os
import pathlib
import resource
import shutil
import sys
import tempfile
import time
from collections.abc import Callable
from typing import Any

import numpy as np

from zoo import data
from zoo.commands import main, prepare  # noqa: F401 (imported before the clock starts)

SHAPES = ((16, 128), (64, 1024))  # batch size and length
REPEATS = 5
# A tiny model, so that the data's part shows. It reads 32,000 windows from all over the corpus.
TRAINING = {
    "policy": "fp32",
    "steps": 250,
    "batch_size": 128,
    "seq_len": 16,
    "sample_tokens": 0,
    "model.layers": 1,
    "model.width": 16,
    "model.heads": 1,
}


def write_corpus(path: pathlib.Path, megabytes: int) -> None:
    """JSON Lines of different documents, each of about 2 kB."""
    letters = np.frombuffer(b"etaoinshrdlu  ", np.uint8)
    pool = np.random.default_rng(0).choice(letters, 2**20).tobytes().decode()
    with path.open("w") as file:
        for number in range(megabytes * 500):
            start = number * 1009 % (len(pool) - 2000)
            file.write(json.dumps({"text": f"{number:09} {pool[start : start + 1977]}"}) + "\n")


def time_prepare(source: str, output: str) -> str:
    """The median of several runs."""
    times = []
    for _ in range(REPEATS):
        shutil.rmtree(output, ignore_errors=True)
        began = os.times()
        _command("prepare", f"--config.data.source={source}", f"--output={output}")
        times.append(np.subtract(os.times()[:2], began[:2]))
    (user, system), totals = np.median(times, axis=0), np.sum(times, axis=1)
    return (
        f"prepare {np.median(totals):.2f} s ({min(totals):.2f} to {max(totals):.2f}; "
        f"{user:.2f} in the process, {system:.2f} in the kernel), peak {_peak()}"
    )


def measure_training(source: str, folder: str) -> str:
    changes = [f"--config.{key}={value}" for key, value in TRAINING.items()]
    _command(
        "train",
        "--config=gpt_collage",
        f"--config.data.source={source}",
        f"--workdir={folder}",
        *changes,
    )
    return f"training on {pathlib.Path(source).name}, peak {_peak()}"


def time_reading(folder: str) -> str:
    speeds = []
    for size, length in SHAPES:
        batches = data.load(data.DataConfig(source=folder), length).train_batches(size, 0, 0)
        began, count = time.process_time(), 60_000 // size
        for _ in range(count):
            next(batches)
        speed = count * size * length / (time.process_time() - began)
        speeds.append(f"{speed / 1e6:.1f}M tokens/s at {size} x {length}")
    return f"reading {', '.join(speeds)}, peak {_peak()}"


def _command(*argv: str) -> None:
    with contextlib.redirect_stdout(io.StringIO()):
        if main(argv):
            raise RuntimeError(f"{argv[0]} failed")


def _peak() -> str:
    unit = 1 if sys.platform == "darwin" else 1024
    return f"{resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit / 1e6:.0f} MB"


def _alone(fn: Callable[..., str], *args: Any) -> str:
    context = multiprocessing.get_context("spawn")
    with concurrent.futures.ProcessPoolExecutor(1, context) as pool:
        return pool.submit(fn, *args).result()


if __name__ == "__main__":
    for megabytes in map(int, sys.argv[1:] or ["100", "1000"]):
        with tempfile.TemporaryDirectory() as root:
            write_corpus(pathlib.Path(root, "corpus.jsonl"), megabytes)
            print(
                f"{megabytes} MB:", _alone(time_prepare, f"{root}/corpus.jsonl", f"{root}/prepared")
            )
            print(f"{megabytes} MB:", _alone(time_reading, f"{root}/prepared"))
            for source in ("prepared", "corpus.jsonl"):
                peak = _alone(measure_training, f"{root}/{source}", f"{root}/run-{source}")
                print(f"{megabytes} MB:", peak, flush=True)
