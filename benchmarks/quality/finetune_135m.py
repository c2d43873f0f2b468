"""Fine-tunes SmolLM2-135M-Instruct for 200 steps under each policy, beside fp32.

It downloads the model. `python -m benchmarks self_instruct --help` says how to get the data.
"""

import argparse

from benchmarks.support import comparison

POLICIES = (
    "mixed_bf16_no_dither,mixed_bf16,bf16,collage_plus,collage_6byte,collage_5byte,"
    "collage_int8,collage_fp8,collage_scalify"
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("source", help="a file of conversations")
    comparison.add_arguments(parser, POLICIES, "runs/135m")


def main(args: argparse.Namespace) -> int:
    return comparison.run("quality_135m", args, {"data.source": args.source})
