"""Gives what `serving` adds to an H100's peak memory for a step of `llama3_8b`.

The step has one row of 2,048 tokens. It trains all weights under `collage_6byte`, with or without
gradient release, or adapters and one token's rows under `collage_qlora`. It needs the cuda extra,
and runs nothing. The figures are those of `plan`.
"""

import argparse
import dataclasses

from benchmarks.support import flags
from policies.extend import serving
from zoo import config
from zoo.runs.planning import plan
from zoo.runs.planning.topology import GIB, Topology

KEYS = {"batch_size": "1", "seq_len": "2048"}
ROWS = {
    "release": {"policy": "collage_6byte", "gradient_release": "true"},
    "whole": {"policy": "collage_6byte"},
    "lora": {"policy": "collage_qlora", "lora.rank": "16", "lora.tokens": "128009"},
}
TARGET = 1  # GiB more


def add_arguments(parser: argparse.ArgumentParser) -> None:
    flags.add_names(parser, "rows", list(ROWS))
    parser.add_argument(
        "--formats", nargs="+", default=["q4_0", "nvfp4"], choices=serving.FORMATS.names()
    )
    parser.add_argument("--topology", default="h100:1", help="as for `plan`")
    flags.add_keys(parser)


def peak(run: config.Run, format: str, topology: str) -> float:
    run = run.updated({"serving": format})
    run = dataclasses.replace(run, model=run.model.completed(run.model.vocabulary, run.seq_len))
    found = plan.make_plan(run, Topology.parse(topology), find_microbatch=False)
    if found.peak_bytes_per_device is None:
        raise SystemExit(f"this benchmark needs the {found.missing_extra} extra")
    return found.peak_bytes_per_device / GIB


def main(args: argparse.Namespace) -> None:
    print(f"{'GiB':10}{'serving':10}{'peak':>8}{'more':>8}")
    for row in args.rows:
        run = config.resolve("llama3_8b", KEYS | ROWS[row] | dict(args.set))
        without = peak(run, "none", args.topology)
        print(f"{row:10}{'none':10}{without:8.3f}", flush=True)
        for format in args.formats:
            more = peak(run, format, args.topology) - without
            verdict = "within" if more <= TARGET else "OVER"
            figures = f"{without + more:8.3f}{more:+8.3f}"
            print(f"{row:10}{format:10}{figures}  {verdict} the target", flush=True)
