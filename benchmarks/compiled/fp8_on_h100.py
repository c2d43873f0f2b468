"""Counts the matmuls of a GPT's step that an H100 would run on fp8 operands.

It needs the cuda extra, and no GPU.
"""

import argparse
import collections
import re

import policies
from benchmarks.support import flags
from zoo.config import Run
from zoo.runs.planning import plan
from zoo.runs.planning.topology import Topology

MODEL = {"layers": 2, "width": 1024, "heads": 8, "tied_head": False}
DENSE_MATMULS = 3 * (2 * 6 + 1)  # one forward and two backward, for each block's six and the head


def count_matmuls(policy: policies.Policy) -> collections.Counter[str]:
    model = {**MODEL, "mlp_width": 4096, "vocabulary": 4096, "max_length": 512}
    run = Run.from_dict({"policy": policy, "batch_size": 8, "seq_len": 512, "model": model})
    lowered = plan.lower_step(plan.trainer_on(run, Topology.parse("h100:1")))
    # Without Triton, each matmul is a cuBLAS call whose name shows its kind.
    compiled = lowered.compile({"xla_gpu_enable_triton_gemm": False})
    calls = re.findall(
        r'custom_call_target="__cublas([^"]*)".*?op_name="([^"]*)"', compiled.as_text()
    )
    return collections.Counter(
        f"{'dense' if '/kernel' in name else 'attention'} {'fp8' if 'f8' in target else '16-bit'}"
        for target, name in calls
    )


def add_arguments(parser: argparse.ArgumentParser) -> None:
    recipes = ["current", "delayed", "propagate"]
    choices = [*recipes, "block", *policies.names()]
    flags.add_names(parser, "recipes", choices, [*recipes, "scalify_fp8"])


def main(args: argparse.Namespace) -> None:
    print(f"The step has {DENSE_MATMULS} dense matmuls; XLA may merge some into one call.")
    for recipe in args.recipes:
        counts = count_matmuls(flags.policy_for(recipe))
        print(f"{recipe:14}{dict(sorted(counts.items()))}", flush=True)
