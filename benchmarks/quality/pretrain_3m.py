"""Pretrains a GPT of 3M parameters for 2,000 steps under each policy, beside fp32.

It needs no download: the data is the source of the running Python's standard library. That differs
between versions, and the manual's figures are for Python 3.12.
"""

import argparse

from benchmarks.support import comparison

POLICIES = (
    "mixed_bf16,bf16,collage_plus,collage_6byte,collage_5byte,collage_nvfp4,collage_nvfp4_late,"
    "mixed_bf16_float8"
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    comparison.add_arguments(parser, POLICIES, "runs/3m")


def main(args: argparse.Namespace) -> int:
    return comparison.run("quality_3m", args, {})
