"""Which matmuls of the GPT's step an H100 would run on fp8 operands. Compiled, not run.

python -m benchmarks.fp8_on_h100 [RECIPE ...]
"""

import collections
import re
import sys

import policies
from zoo.config import Run
from zoo.planning import plan
from zoo.planning.topology import Topology

MODEL = {"layers": 2, "width": 1024, "heads": 8, "tied_head": False}
DENSE_MATMULS = 3 * (2 * 6 + 1)  # one forward and two backward, for each block's six and the head


def policy_for(recipe: str) -> policies.Policy:
    if recipe in policies.names():
        return policies.get(recipe)
    return policies.get("collage_plus").replace(fp8=policies.Fp8(scaling=recipe, attention=False))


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


def main(recipes: list[str]) -> None:
    print(f"The step has {DENSE_MATMULS} dense matmuls; XLA may merge some into one call.")
    for recipe in recipes or ["current", "delayed", "propagate", "scalify_fp8"]:
        print(
            f"{recipe:14}{dict(sorted(count_matmuls(policy_for(recipe)).items()))}",
            flush=True,
        )


if __name__ == "__main__":
    main(sys.argv[1:])
