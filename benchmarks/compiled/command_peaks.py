"""Gives a card's peak memory for each command of a large run.

The run `llama` is the 8B fine-tune under `collage_6byte`, on a 4090. The others are the rows of
`experts_peaks`.

A peak is what stays on the device, and what the largest of the command's programs adds to that. It
needs the cuda extra, and runs nothing. As in `plan`, attention is blockwise.

`evaluate` and `sample` are measured under the run's policy, and with float32 arithmetic on bfloat16
weights. The second is what a published bfloat16 model gets, and `sample --chat` on a 4090.
After QLoRA, the weights stay in NF4.
"""

import argparse
import dataclasses
import functools
import math
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
from flax import nnx

import policies
from benchmarks.compiled import experts_peaks
from benchmarks.support import flags
from policies.extend import dither_part, is_frozen, paths
from zoo import config
from zoo.checkpoints.checksums import checksum_of_part
from zoo.commands import evaluate
from zoo.models import lazy, weights
from zoo.models.decoding import Decoding
from zoo.pretrained import loading, narrowing
from zoo.runs import capacity, health
from zoo.runs.planning import plan
from zoo.runs.planning.topology import GIB, Topology
from zoo.runs.trainer import RunTrainer
from zoo.runtime import compiler, meshes

_LLAMA = {
    "policy": "collage_6byte",
    "gradient_release": "true",
    "offload": "optimizer",
    "batch_size": "1",
    "seq_len": "2048",
}
# Each run's config, its cards, its target in GiB, and its keys.
RUNS = {
    "llama": ("llama3_8b", "rtx4090:1", 21, _LLAMA),
    **{name: ("qwen3_30b_a3b", *row) for name, row in experts_peaks.ROWS.items()},
}

Peaks = Iterator[tuple[str, int]]  # each program, and the bytes that it adds to the weights


def size(tree: Any) -> int:
    """The bytes of a tree of shapes, on each device."""
    leaves = jax.tree.leaves(tree)
    shapes = (x.sharding.shard_shape(x.shape) if x.sharding else x.shape for x in leaves)
    return sum(math.prod(shape) * x.dtype.itemsize for shape, x in zip(shapes, leaves, strict=True))


class Commands:
    """A method for each command. Those that only read a model hold all of it on one device."""

    def __init__(self, trainer: RunTrainer) -> None:
        self.trainer, self.spec, self.run = trainer, trainer.spec, trainer.run
        self.alone = meshes.make_mesh(meshes.MeshConfig(), 1, [trainer.mesh.devices.flat[0]])
        self.device = meshes.replicated(self.alone)
        self.shapes = weights.parameters(self.spec.fresh)
        self.policies = {
            self.run.policy.name: self.run.policy,
            "fp32": loading.widening(policies.get("fp32")),
        }
        # The weights with the largest parts: two whole tables, and a layer of the widest stack.
        widest = "blocks/mlp/experts/up" if self.run.model.experts else "blocks/mlp/up"
        self.largest = ("embed/embedding", "head/dense/kernel", f"{widest}/kernel")

    def resident(self, command: str) -> int:
        """The bytes that stay on a device throughout."""
        if command in ("evaluate", "sample"):
            return size(self._loaded(self.run.policy))
        return 0 if command == "export" else capacity.state_bytes(self.trainer)

    def load(self) -> Peaks:
        first, seed = self.trainer.first_state, np.uint32(0)
        apart = [first.arrays_of[name] for name in first.made_by_layer]
        random = self._added(first.fresh(first.made_by_layer).lower(seed), apart)
        yield "random weights", random - capacity.state_bytes(self.trainer)
        for name in first.made_by_layer.intersection(self.largest):
            yield f"drawing {name}", self._added(first.fresh_layer(name).lower(seed, 0))
        for name in self.largest:
            buffers, layer = first.arrays_of[name], self._layer(name)
            wide = self._part(name, "float32")
            dither = jax.jit(functools.partial(dither_part, name, seed=0))
            yield f"dithering {name}", self._added(dither.lower(wide), wide)
            placed = {key: array.sharding for key, array in buffers.items()}
            write = lazy.writer(placed, first.encoder(name))
            yield f"storing {name}", self._added(write.lower(buffers, layer, wide), wide)
        yield from self._reading

    def step(self) -> Peaks:
        step = self.trainer.program.compile(plan.batch_shapes(self.run))
        need: Any = capacity.step_need(step, self.trainer)
        yield "the step", need.device - capacity.state_bytes(self.trainer)

    def save(self) -> Peaks:
        held = [x for key, x in self.spec.shapes.items() if key.startswith("model/")]
        held = [x for x in held if paths.is_float(x)]
        yield "the largest weight", self._added(health._largest.lower(held))
        probe = self._evaluating(self.trainer.evaluator, self.spec.shapes, self.trainer.mesh)
        yield "the probe's loss", probe
        for name in self.largest:
            part = self._part(name, "bfloat16")
            yield f"checksum of {name}", self._added(checksum_of_part.lower(part, 0), part)

    def evaluate(self) -> Peaks:
        yield from self._reading
        for label, policy in self.policies.items():
            model = self._loaded(policy)
            evaluator = evaluate.evaluator_of(model, self.run.task, self.alone)
            yield f"under {label}", self._evaluating(evaluator, nnx.state(model), self.alone)

    def sample(self) -> Peaks:
        yield from self._reading
        for label, policy in self.policies.items():
            model = self._loaded(policy)
            cache = nnx.eval_shape(lambda model: model.empty_cache(1, self.run.seq_len), model)
            for name, program in Decoding(model, 1).lower(self.run.seq_len).items():
                yield f"{name}, under {label}", self._added(program, cache)

    def export(self) -> Peaks:
        yield from self._reading

    @functools.cached_property
    def _reading(self) -> list[tuple[str, int]]:
        """The programs that join a checkpoint's words, and round the result to bfloat16."""
        found = []
        for name in self.largest:
            shapes, wide = self.spec.shapes, self._part(name, "float32", whole=True)
            if name in self.spec.frozen:
                words, decode = self.spec.frozen[name], jax.jit(lambda x: x.astype("float32"))
            else:
                keys, decode = self.spec.decoder(name)
                words = {key: shapes[key] for key in keys}
            words = jax.tree.map(lambda x: self._on_device(lazy.part_shape(x), x.dtype), words)
            rounding = narrowing.round_stochastically.lower(wide, np.uint32(0), 0, name)
            found += [
                (f"joining {name}", self._added(decode.lower(words), words)),
                (f"surveying {name}", self._added(narrowing.mean_offset.lower(wide), wide)),
                (f"rounding {name}", self._added(rounding, wide)),
            ]
        return found

    def _added(self, program: jax.stages.Lowered, *parts: Any) -> int:
        """The bytes of a program's temporaries and new results, and of the `parts` sent to it."""
        # Triton takes minutes to compile a float32 matmul. cuBLAS needs more memory, if anything,
        # since it can't widen a weight as it reads it.
        options = compiler.options(self.trainer.mesh) | {"xla_gpu_enable_triton_gemm": False}
        sizes: Any = program.compile(options).memory_analysis()
        new = sizes.output_size_in_bytes - sizes.alias_size_in_bytes
        return int(sizes.temp_size_in_bytes + new + size(parts))

    def _evaluating(self, evaluator: Any, arrays: Any, mesh: Any) -> int:
        shapes = plan.batch_shapes(self.run)
        placed = meshes.batch_sharding(mesh)
        batch = jax.tree.map(lambda x: x.update(sharding=placed), shapes)
        return self._added(evaluator._measure.lower(arrays, {}, batch), batch)

    def _loaded(self, policy: policies.Policy) -> Any:
        def placed(x: Any) -> Any:
            return self._on_device(x.shape, "bfloat16" if paths.is_float(x) else x.dtype)

        def applied(held: Any) -> Any:
            return policy.apply(weights.filled(self.spec.fresh, held))

        quantized = {name: x for name, x in self.spec.frozen.items() if is_frozen(x)}
        model = nnx.eval_shape(applied, self.shapes | quantized)
        return jax.tree.map(placed, model)

    def _layer(self, name: str) -> lazy.Layer:
        return 0 if lazy.is_stack(self.shapes[name]) else None

    def _part(self, name: str, dtype: str, whole: bool = False) -> jax.ShapeDtypeStruct:
        """A part of a weight: sharded as training has it, or `whole` on each device."""
        sharding = self.device if whole else self.spec.weight_shardings[name]
        return jax.ShapeDtypeStruct(lazy.part_shape(self.shapes[name]), dtype, sharding=sharding)

    def _on_device(self, shape: tuple[int, ...], dtype: Any) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(shape, dtype, sharding=self.device)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    flags.add_names(parser, "commands", ["load", "step", "save", "evaluate", "sample", "export"])
    parser.add_argument("--run", choices=RUNS, default="llama", help="by default %(default)s")
    parser.add_argument("--programs", action="store_true", help="list every program")


def main(args: argparse.Namespace) -> None:
    name, cards, target, keys = RUNS[args.run]
    run = config.resolve(name, keys)
    run = dataclasses.replace(run, model=run.model.completed(run.model.vocabulary, run.seq_len))
    commands = Commands(plan.trainer_on(run, Topology.parse(cards)))
    print(f"{'':10}{'resident':>10}{'added':>8}{'peak':>8}  GiB; the target is {target}")
    for name in args.commands:
        resident = commands.resident(name)
        programs = sorted(getattr(commands, name)(), key=lambda each: -each[1])
        for program, more in programs if args.programs else programs[:1]:
            sizes = f"{resident / GIB:10.2f}{more / GIB:8.2f}{(resident + more) / GIB:8.2f}"
            verdict = "met" if resident + more <= target * GIB else "missed"
            print(f"{name:10}{sizes}  {verdict:8}{program}", flush=True)
