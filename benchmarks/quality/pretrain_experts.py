"""Pretrains a mixture of experts of 1M parameters for 2,000 steps under each policy, beside fp32.

The target is that `collage_6byte` ends within 0.015 of fp32. `bf16` shows that a policy can miss.
It needs no download: the data is the source of the running Python's standard library. That differs
between versions, and the manual's figures are for Python 3.12.
"""

import argparse

from benchmarks.support import comparison


def add_arguments(parser: argparse.ArgumentParser) -> None:
    comparison.add_arguments(parser, "collage_6byte,bf16", "runs/experts")


def main(args: argparse.Namespace) -> int:
    return comparison.run("quality_experts", args, {})
