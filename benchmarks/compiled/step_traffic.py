"""Counts the bytes that a step of `gpt_1b3` moves on an H100, and gathers from others.

It needs the cuda extra, and no GPU. Each device has 8 sequences of 1,024, and nothing is
rematerialised. Attention is blockwise, since cuDNN compiles nothing without a driver.
benchmarks/support/hlo.py says how bytes are counted.
"""

import argparse
import collections
import dataclasses
import math
from collections.abc import Mapping

from benchmarks.support import flags, hlo
from zoo import config
from zoo.models.layers import online_softmax
from zoo.runs.planning import plan
from zoo.runs.planning.topology import Topology


def step_kernels(preset: str, changes: Mapping[str, object], fsdp: int = 1) -> list[hlo.Kernel]:
    """The kernels of a step, with `changes` to its config keys."""
    keys = {"policy": preset, "batch_size": 8 * fsdp, "seq_len": 1024, "model.remat": "none"}
    keys |= {"mesh.fsdp": fsdp, **changes}
    run = config.resolve("gpt_1b3", {key: str(value) for key, value in keys.items()})
    run = dataclasses.replace(run, model=run.model.completed(run.model.vocabulary, run.seq_len))
    lowered = plan.lower_step(plan.trainer_on(run, Topology.parse(f"h100:{fsdp}")))
    # Only attention's loops over keys vary in length. Block n of the queries sees n blocks of keys.
    blocks = math.ceil(run.seq_len / online_softmax.BLOCK)
    return hlo.kernels(lowered.compile().as_text(), trips=(blocks + 1) / 2)


def moved(kernels: list[hlo.Kernel]) -> float:
    return sum(kernel.runs * kernel.bytes for kernel in kernels)


def gathered(kernels: list[hlo.Kernel]) -> collections.Counter[str]:
    sizes: collections.Counter[str] = collections.Counter()
    for instruction, runs, *_ in kernels:
        if instruction.opcode == "all-gather":
            for dtype, size in instruction.arrays:
                sizes[dtype] += runs * size
    return sizes


def add_arguments(parser: argparse.ArgumentParser) -> None:
    flags.add_presets(parser, ["mixed_bf16", "collage_fp8"])
    parser.add_argument("--microbatches", type=int, default=1, help="the parts of a batch")
    parser.add_argument("--fsdp", type=int, default=1, help="the devices that share the weights")
    parser.add_argument("--family", default="gpt", help="the model's family, such as llama")


def main(args: argparse.Namespace) -> None:
    changes = {"microbatches": args.microbatches, "model.family": args.family}
    for preset in args.presets:
        kernels = step_kernels(preset, changes, args.fsdp)
        print(f"{preset:16}moves {moved(kernels) / 1e9:.1f} GB", flush=True)
        for dtype, size in gathered(kernels).items():
            print(f"{'':16}gathers {size / 1e9:.3f} GB of {dtype}")
