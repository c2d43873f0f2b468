"""Gives an H100's peak memory for DPO on all weights of `llama3_8b`, beside its supervised step's.

Each has one row of 2,048 tokens, which for DPO is a pair. It needs the cuda extra, and runs
nothing. The figures are those of `plan`.
"""

import argparse
import dataclasses

from benchmarks.support import flags
from zoo import config
from zoo.runs.planning import plan
from zoo.runs.planning.topology import GIB, Topology

KEYS = {"policy": "collage_6byte", "gradient_release": "true", "batch_size": "1", "seq_len": "2048"}
TARGET = 1  # GiB more


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--topology", default="h100:1", help="as for `plan`")
    flags.add_keys(parser)


def main(args: argparse.Namespace) -> None:
    peaks = {}
    for task in ("chat", "preference"):
        run = config.resolve("llama3_8b", KEYS | {"data.task": task} | dict(args.set))
        run = dataclasses.replace(run, model=run.model.completed(run.model.vocabulary, run.seq_len))
        found = plan.make_plan(run, Topology.parse(args.topology), find_microbatch=False)
        if found.peak_bytes_per_device is None:
            raise SystemExit(f"this benchmark needs the {found.missing_extra} extra")
        peaks[task] = found.peak_bytes_per_device / GIB
        print(f"{task:12}{peaks[task]:8.3f} GiB", flush=True)
    more = peaks["preference"] - peaks["chat"]
    print(f"{'difference':12}{more:+8.3f} GiB, {'within' if more <= TARGET else 'OVER'} the target")
