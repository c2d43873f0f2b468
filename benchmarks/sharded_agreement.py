"""Trains on 8 CPU devices under each kind of mesh, and compares that with one device.

python -m benchmarks.sharded_agreement [PRESET,... [MESH,...]]
"""

import sys

import jax
import numpy as np
import optax

import policies
from zoo import config
from zoo.config import Run
from zoo.data import Batch
from zoo.runtime import meshes
from zoo.training import loop
from zoo.training.step import Trainer

STEPS = 20
SETTINGS = {
    "steps": STEPS,
    "seq_len": 32,
    "model.width": 64,
    "model.heads": 8,
    "optimizer.learning_rate": 6e-4,
    "optimizer.warmup_steps": 0,
    "optimizer.clip_norm": 0,  # clipping would hide a gradient of the wrong size
}


def train(run: Run, mesh: str, weights: dict, batches: list[Batch]) -> tuple[np.ndarray, list]:
    """The first gradient, as the first step leaves it in the first moment, and the losses."""
    shape = [int(size) for size in mesh.split("x")]
    devices = jax.devices()[: np.prod(shape)]
    trainer = Trainer(run, meshes.make_mesh(meshes.MeshConfig(*shape), run.batch_size, devices))
    moment = jax.jit(lambda s: optax.tree.get(policies.optax_state(trainer.objects(s)[1]), "mu"))
    state, losses = trainer.start(0, weights), []
    for batch in batches:
        state, loss, _ = trainer.step(state, batch, np.False_)
        if not losses:
            gradient = np.concatenate([np.ravel(leaf) for leaf in jax.tree.leaves(moment(state))])
        losses.append(float(loss))
    return gradient, losses


def main(
    presets: str = "fp32,collage_plus,collage_8bit,collage_fp8",
    meshes: str = "8x1x1,1x8x1,1x1x8,2x2x2",
) -> None:
    jax.config.update("jax_num_cpu_devices", 8)
    base = config.resolve("gpt_collage", {key: str(value) for key, value in SETTINGS.items()})
    trainer, dataset = loop.set_up(base.updated({"policy": "fp32"}))
    stream, rng = dataset.train_batches(base.batch_size, 0, 0), np.random.default_rng(0)
    batches = [next(stream) for _ in range(STEPS)]
    weights = {
        name: rng.normal(name.endswith("scale"), 0.02, leaf.shape).astype("f")
        for name, leaf in jax.eval_shape(trainer.weights, trainer.shapes).items()
    }
    print(f"{'preset':16}{'data x fsdp x tensor':22}{'gradient':>10}{'losses':>10}")
    for preset in presets.split(","):
        run = trainer.run.updated({"policy": preset})
        expected, expected_losses = train(run, "1x1x1", weights, batches)
        for mesh in meshes.split(","):
            gradient, losses = train(run, mesh, weights, batches)
            error = np.linalg.norm(gradient - expected) / np.linalg.norm(expected)
            worst = np.abs(np.subtract(losses, expected_losses)).max()
            print(f"{preset:16}{mesh:22}{error:10.1e}{worst:10.1e}", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
