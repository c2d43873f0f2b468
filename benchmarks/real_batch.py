"""The H100's peak for a step of `gpt_1b3` on 8 sequences of 2,048, without rematerialisation.

python -m benchmarks.real_batch [ROW ...]

It needs the cuda extra, and runs nothing. The `stock` rows are Flax and Optax with float32 weights
and bfloat16 compute, and no policy. Like the zoo, they keep none of attention's scores.
"""

import dataclasses
import sys

import jax

import policies
from benchmarks import stock, updates
from zoo import config
from zoo.config import Run
from zoo.planning import plan
from zoo.planning.topology import Topology
from zoo.runtime import meshes

H100 = Topology.parse("h100:1")
KEYS = {"batch_size": "8", "mesh.fsdp": "1", "model.remat": "none", "model.attention": "blockwise"}
PRESETS = "mixed_bf16 bf16 collage_plus collage_light collage_8bit collage_6byte collage_5byte"
POLICIES = {name: policies.get(name) for name in PRESETS.split()}
POLICIES["collage_6byte_float8"] = POLICIES["collage_6byte"].replace(saved_activations="float8")
# Near the chip's capacity XLA would rematerialise by itself, and hide what a step asks for.
AS_WRITTEN = {"xla_disable_hlo_passes": "rematerialization"}


def lower_stock(run: Run, *, scanned: bool) -> jax.stages.Lowered:
    tx = updates.adamw(run.optimizer.learning_rate, clip=True)
    step, start = stock.make_step(run.model, tx, scanned=scanned)
    on_h100 = meshes.replicated(meshes.make_mesh(run.mesh, run.batch_size, H100.devices()))
    jitted = jax.jit(step, in_shardings=on_h100, donate_argnums=0)
    return jitted.lower(jax.eval_shape(start), plan.batch_shapes(run))


def main(names: list[str]) -> None:
    run = config.resolve("gpt_1b3", KEYS)
    run = dataclasses.replace(run, model=run.model.completed(run.model.vocabulary, run.seq_len))
    for name in names or ["stock_scanned", "stock_unrolled", *POLICIES]:
        if name in POLICIES:
            lowered = plan.lower_step(
                plan.trainer_on(run.updated({"policy": POLICIES[name]}), H100)
            )
        else:
            lowered = lower_stock(
                run, scanned={"stock_scanned": True, "stock_unrolled": False}[name]
            )
        peak = lowered.compile(AS_WRITTEN).memory_analysis().peak_memory_in_bytes
        print(f"{name:24}{peak / 1e9:6.1f} GB", flush=True)


if __name__ == "__main__":
    main(sys.argv[1:])
