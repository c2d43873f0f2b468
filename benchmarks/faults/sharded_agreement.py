"""Trains on 8 CPU devices under each kind of mesh, and compares that with one device."""

import argparse

import jax
import numpy as np
import optax

import policies
from benchmarks.support import flags
from zoo import config
from zoo.config import Run
from zoo.data import Batch
from zoo.models.weights import shapes
from zoo.runs.setup import set_up
from zoo.runs.trainer import RunTrainer
from zoo.runtime import meshes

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
WITH_EXPERTS = {"model.family": "qwen3_moe", "model.experts": 8, "model.expert_width": 64}
MESHES = ["8x1x1", "1x8x1", "1x1x8", "2x2x2"]
EXPERT_MESHES = ["1x1x8x1", "2x4x1x1", "2x1x4x1", "1x2x2x2"]


def train(run: Run, mesh: str, weights: dict, batches: list[Batch]) -> tuple[np.ndarray, list]:
    """The first gradient, as the first step leaves it in the first moment, and the losses."""
    shape = [int(size) for size in mesh.split("x")]
    axes = meshes.AXES if len(shape) == 4 else ("data", "fsdp", "tensor")
    sizes = meshes.MeshConfig(**dict(zip(axes, shape, strict=True)))
    devices = jax.devices()[: np.prod(shape)]
    trainer = RunTrainer(run, meshes.make_mesh(sizes, run.batch_size, devices))

    @jax.jit
    def first_moment(state: dict) -> list:
        _, optimizer = trainer.spec.objects(state)
        return jax.tree.leaves(optax.tree.get(policies.optax_state(optimizer), "mu"))

    trainer.state, losses = trainer.start(0, weights), []
    for batch in batches:
        losses.append(float(trainer.step(batch, measure=False)["loss"]))
        if trainer.steps == 1:
            gradient = np.concatenate([np.ravel(leaf) for leaf in first_moment(trainer.state)])
    return gradient, losses


def add_arguments(parser: argparse.ArgumentParser) -> None:
    flags.add_presets(parser, ["fp32", "collage_plus", "collage_8bit", "collage_fp8"])
    text = "each DATAxFSDPxTENSOR, or DATAxFSDPxEXPERTxTENSOR"
    parser.add_argument("--meshes", nargs="+", help=text)
    parser.add_argument("--experts", action="store_true", help="a model with 8 experts")
    parser.add_argument("--keys", nargs="+", default=[], help="config keys, each as KEY=VALUE")


def main(args: argparse.Namespace) -> None:
    jax.config.update("jax_num_cpu_devices", 8)
    keys = SETTINGS | (WITH_EXPERTS if args.experts else {})
    keys |= dict(each.split("=", 1) for each in args.keys)
    base = config.resolve("gpt_collage", {key: str(value) for key, value in keys.items()})
    trainer, dataset = set_up(base.updated({"policy": "fp32"}))
    stream, rng = dataset.train_batches(base.batch_size, 0, 0), np.random.default_rng(0)
    batches = [next(stream) for _ in range(STEPS)]
    weights = {
        name: rng.normal(name.endswith("scale"), 0.02, shape).astype("f")
        for name, shape in sorted(shapes(trainer.run.model).items())
    }
    print(f"{'preset':16}{'mesh':22}{'gradient':>10}{'losses':>10}")
    for preset in args.presets:
        run = trainer.run.updated({"policy": preset})
        expected, expected_losses = train(run, "1x1x1", weights, batches)
        for mesh in args.meshes or (EXPERT_MESHES if args.experts else MESHES):
            gradient, losses = train(run, mesh, weights, batches)
            error = np.linalg.norm(gradient - expected) / np.linalg.norm(expected)
            worst = np.abs(np.subtract(losses, expected_losses)).max()
            print(f"{preset:16}{mesh:22}{error:10.1e}{worst:10.1e}", flush=True)
