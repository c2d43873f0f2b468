"""Times a training step with each served format, beside the same step without `serving`.

The model has SmolLM2-135M's shape, with fewer layers and a vocabulary that is cut in proportion.
The step has one row of 256 tokens. Rounding costs the same for any batch, so a larger one hides it.
"""

import argparse
import dataclasses

import jax
import numpy as np

from benchmarks.support import flags, timing
from policies.extend import serving
from zoo import config
from zoo.runs.planning.plan import batch_shapes
from zoo.runs.trainer import RunTrainer
from zoo.runtime import allocator, meshes

SHAPE = {"layers": 5, "width": 576, "heads": 9, "kv_heads": 3, "mlp_width": 1536}
SHAPE |= {"vocabulary": 8192, "tied_head": True, "remat": "none"}
KEYS = {f"model.{key}": str(value) for key, value in SHAPE.items()}
KEYS |= {"policy": "collage_plus", "batch_size": "1", "seq_len": "256", "mesh.fsdp": "1"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    flags.add_names(parser, "formats", serving.FORMATS.names(), ["q4_0", "nvfp4"])
    flags.add_keys(parser)


def main(args: argparse.Namespace) -> None:
    run = config.resolve("llama3_8b", KEYS | dict(args.set))
    run = dataclasses.replace(run, model=run.model.completed(run.model.vocabulary, run.seq_len))
    allocator.keep_freed_memory()  # The trainer does so too.
    mesh = meshes.make_mesh(meshes.MeshConfig(), 1, jax.local_devices()[:1])
    batch = {key: np.ones(x.shape, x.dtype) for key, x in batch_shapes(run).items()}
    steps = {}
    for format in ("none", *args.formats):
        trainer = RunTrainer(run.updated({"serving": format}), mesh)
        steps[format] = (
            lambda state, step=trainer.program: step(state, batch, False)[0],
            trainer.start(0),
        )
    seconds = timing.seconds_per_step(steps, rounds=5, length=1)
    print(f"{'serving':10}{'ms':>9}{'x none':>9}")
    for format, time in seconds.items():
        print(f"{format:10}{1000 * time:9.1f}{time / seconds['none']:9.2f}")
