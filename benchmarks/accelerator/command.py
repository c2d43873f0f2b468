"""Checks and times the library on one GPU or TPU, in under 9 minutes."""

import argparse
import contextlib
import dataclasses
import os
import pathlib
import time

import flax
import jax
import optax

import policies
from benchmarks.accelerator import (
    attention,
    experts,
    fp8,
    generation,
    kernel,
    long_context,
    matmuls,
    options,
    parts,
    rounding,
    runner,
    step,
    update,
)
from benchmarks.accelerator.results import Results, Status
from benchmarks.accelerator.worker import Worker

PARTS = {
    "low_words": rounding.PART,
    "kernel": kernel.PART,
    "attention": attention.PART,
    "fp8": fp8.PART,
    "matmuls": matmuls.PART,
    "experts": experts.PART,
    "update": update.PART,
    "step": step.PART,
    "long_context": long_context.PART,
    "generation": generation.PART,
    "options": options.PART,
}
SECONDS = 510  # of 9 minutes, the rest is for importing and for ending the last process
SECONDS_TO_OPEN = 120


def main(argv: list[str]) -> int:
    parser = _parser()
    args = parser.parse_args(argv)
    if not 0 < args.seconds < 1e6:
        parser.error("--seconds must be more than 0 and less than a million")
    deadline = time.monotonic() + args.seconds
    sizes = parts.TOY if args.toy else parts.FULL
    if presets := tuple(dict.fromkeys(args.presets or ())):
        sizes = dataclasses.replace(sizes, presets=presets, step_presets=presets)
    try:
        args.output.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        parser.error(f"--output={args.output} can't be made: {error.strerror}")
    if args.toy:  # for the workers, whose time goes to compiling
        os.environ.setdefault("JAX_PLATFORMS", "cpu")
        os.environ.setdefault("XLA_FLAGS", "--xla_backend_optimization_level=0")

    with contextlib.closing(Worker()) as worker:
        found = worker.call(_describe_device, SECONDS_TO_OPEN)
        if found.status != Status.OK:
            parser.exit(1, f"JAX can't open a device: {found.note}\n")
        if found.figures["platform"] == "cpu" and not args.toy:
            parser.error("JAX finds no GPU or TPU; pass --toy to run on a CPU")
        versions = {module.__name__: module.__version__ for module in (jax, flax, optax)}
        setting = {"versions": versions, "toy": args.toy, "sizes": dataclasses.asdict(sizes)}
        chosen = {name: part for name, part in PARTS.items() if name in args.parts}
        results = Results({**found.figures, **setting}, chosen)
        print(results.heading(), flush=True)
        runner.run(worker, results, sizes, args.output, deadline)
    results.write(args.output)
    status, reason = results.verdict()
    print(f"\n{reason}\nWrote results.json and results.md in {args.output}")
    return status


def _describe_device() -> parts.Figures:
    return {"device": parts.device().device_kind, "platform": parts.device().platform}


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("python -m benchmarks.accelerator", description=__doc__)
    add = parser.add_argument
    add("--toy", action="store_true", help="each part's first rows, tiny, on a CPU")
    add("--output", type=pathlib.Path, default="runs/accelerator", help="a folder for the results")
    add("--parts", nargs="+", choices=PARTS, default=list(PARTS), help="by default, all")
    add("--presets", nargs="+", choices=policies.names(), metavar="PRESET", help="in this order")
    add("--seconds", type=float, default=SECONDS, help="the deadline; by default %(default)s")
    return parser
