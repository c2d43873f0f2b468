"""The traffic and the arithmetic of both passes of a Llama 3 8B layer, and the time they imply.

It needs the cuda extra, and no GPU. The rows are short, so that attention itself adds little.
benchmarks/support/hlo.py says how bytes are counted. Each kernel is taken to run at the maker's
peak rate of memory or of arithmetic, whichever takes longer, so the time is a lower bound.
"""

import argparse
import collections
import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

import policies
from benchmarks.support import flags, hlo
from zoo import config
from zoo.models import placement, weights
from zoo.runs.planning.topology import Topology
from zoo.runtime import compiler, meshes

ROWS, LENGTH = 128, 64
# Each card's bytes a second, and the rates of its narrow matmuls over bfloat16's. A 4090 halves
# its rate for sums in float32, and not for sums in int32.
CARDS = {
    "h100": (3.35e12, {"s8": 2, "f8": 2}),
    "rtx4090": (1.008e12, {"s8": 4, "f8": 2}),
    "b200": (8e12, {"s8": 2, "f8": 2, "f4": 4}),
}
NAMES = ["bf16", "int8", "collage_int8", "current", "collage_fp8"]


def layer_kernels(policy: policies.Policy, topology: Topology) -> list[hlo.Kernel]:
    # The vocabulary is tiny, so that the embedding's gradient adds next to nothing.
    changes = {"layers": 1, "vocabulary": 256, "remat": "none", "attention": "plain"}
    shape = dataclasses.replace(config.resolve("llama3_8b", {}).model, **changes)
    shape = shape.completed(shape.vocabulary, LENGTH)
    graphdef, arrays = nnx.split(nnx.eval_shape(policy.apply, weights.abstract(shape)))
    mesh = meshes.as_mesh(jax.sharding.Mesh(topology.devices(), ("data",)))

    def both_passes(arrays: Any, tokens: jax.Array, gradient: jax.Array) -> Any:
        features = policy.transform(lambda model: model.features(tokens))
        result, pullback = jax.vjp(lambda arrays: features(nnx.merge(graphdef, arrays)), arrays)
        return result, pullback(gradient.astype(result.dtype))

    program = jax.jit(
        placement.on_mesh(both_passes, mesh),
        in_shardings=meshes.replicated(mesh),
        compiler_options=compiler.options(mesh),
    )
    tokens = jax.ShapeDtypeStruct((ROWS, LENGTH), jnp.int32)
    gradient = jax.ShapeDtypeStruct((ROWS, LENGTH, shape.width), jnp.bfloat16)
    return hlo.kernels(program.lower(arrays, tokens, gradient).compile().as_text())


def add_arguments(parser: argparse.ArgumentParser) -> None:
    flags.add_names(parser, "names", [*policies.names(), *policies.recipes.names()], NAMES)
    parser.add_argument("--card", choices=CARDS, default="h100")


def main(args: argparse.Namespace) -> None:
    topology, (bandwidth, rates) = Topology.parse(f"{args.card}:1"), CARDS[args.card]
    assert topology.card is not None
    print(f"{ROWS * LENGTH:,} tokens\n| Policy | GB | TFLOP | ms |\n| --- | --- | --- | --- |")
    for name in args.names:
        flops: collections.Counter[str] = collections.Counter()
        moved = seconds = 0.0
        for kernel in layer_kernels(flags.policy_for(name), topology):
            work = sum(count / rates.get(dtype[:2], 1) for dtype, count in kernel.matmuls)
            times = kernel.bytes / bandwidth, work / (1e12 * topology.card.tflops)
            moved, seconds = moved + kernel.runs * kernel.bytes, seconds + kernel.runs * max(times)
            for dtype, count in kernel.matmuls:
                flops[dtype[:2] if dtype[:2] in rates else dtype] += kernel.runs * count
        by_dtype = ", ".join(f"{count / 1e12:.2f} in {dtype}" for dtype, count in flops.items())
        print(f"| {name} | {moved / 1e9:.1f} | {by_dtype} | {1000 * seconds:.1f} |", flush=True)
