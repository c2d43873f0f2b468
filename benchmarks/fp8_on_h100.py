"""Which matmuls of the GPT's step an H100 would run on fp8 operands. Compiled, not run.

python -m benchmarks.fp8_on_h100 [RECIPE ...]
"""

import collections
import re
import sys

import jax
import numpy as np

import policies
from benchmarks import offline
from zoo.run import Run
from zoo.training import sharding
from zoo.training.step import Trainer

MODEL = {"layers": 2, "width": 1024, "heads": 8, "tied_head": False}
DENSE_MATMULS = 3 * (2 * 6 + 1)  # one forward and two backward, for each block's six and the head


def policy_for(recipe: str) -> policies.Policy:
    if recipe in policies.names():
        return policies.get(recipe)
    return policies.get("collage_plus").replace(fp8=policies.Fp8(scaling=recipe, attention=False))


def count_matmuls(policy: policies.Policy, device: jax.Device) -> collections.Counter[str]:
    model = {**MODEL, "mlp_width": 4096, "vocabulary": 4096, "max_length": 512}
    run = Run.from_dict({"policy": policy, "batch_size": 8, "seq_len": 512, "model": model})
    trainer = Trainer(run, sharding.make_mesh(run.mesh, run.batch_size, [device]))
    tokens = jax.ShapeDtypeStruct((run.batch_size, run.seq_len), np.int32)
    batch = {"inputs": tokens, "targets": tokens, "weights": tokens.update(dtype=np.float32)}
    # Without Triton, each matmul is a cuBLAS call whose name shows its kind.
    compiled = trainer.step.lower(trainer.shapes, batch, np.False_).compile(
        {"xla_gpu_enable_triton_gemm": False}
    )
    calls = re.findall(
        r'custom_call_target="__cublas([^"]*)".*?op_name="([^"]*)"', compiled.as_text()
    )
    return collections.Counter(
        f"{'dense' if '/kernel' in name else 'attention'} {'fp8' if 'f8' in target else '16-bit'}"
        for target, name in calls
    )


def main(recipes: list[str]) -> None:
    device = offline.h100()
    print(f"The step has {DENSE_MATMULS} dense matmuls; XLA may merge some into one call.")
    for recipe in recipes or ["current", "delayed", "propagate", "scalify_fp8"]:
        print(
            f"{recipe:14}{dict(sorted(count_matmuls(policy_for(recipe), device).items()))}",
            flush=True,
        )


if __name__ == "__main__":
    main(sys.argv[1:])
