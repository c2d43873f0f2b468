"""Counts the arithmetic of an expert layer on an H100, over that of its active weights.

It compiles both passes of Qwen3-30B-A3B's layer in bfloat16, and finds each matmul in the result.
How many tiles a grouped one runs depends on the load, so those are counted for made-up loads, with
a partly filled tile as a whole one. It needs the cuda extra, and no GPU.
"""

import argparse
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

import policies
from benchmarks.support import loads
from policies.compute.grouped import kernels, loop, tiles
from policies.compute.grouped.forms import Form
from policies.tracing import Equation, interpreter
from zoo.models import ModelConfig, layers
from zoo.runs.planning.topology import Topology

WIDTH, EXPERTS, ACTIVE, HIDDEN = 2048, 128, 8, 768
TARGET = 1.3


def trace(tokens: int, device: Any) -> Any:
    sizes = {"experts": EXPERTS, "active_experts": ACTIVE, "expert_width": HIDDEN}
    config = ModelConfig("qwen3_moe", width=WIDTH, heads=32, **sizes).completed(256, tokens)
    policy = policies.get("bf16")
    layer = nnx.eval_shape(lambda: layers.MixtureOfExperts(config, nnx.Rngs(0), out_std=1))
    graphdef, state = nnx.split(layer)

    def both_passes(state: nnx.State, x: jax.Array) -> Any:
        def forward(state: nnx.State, x: jax.Array) -> jax.Array:
            run = policy.transform(lambda layer, x: layer(x, jnp.ones(x.shape[:2], bool))[0])
            return run(nnx.merge(graphdef, state), x)

        y, pullback = jax.vjp(forward, state, x)
        return y, pullback(y)

    whole = jax.NamedSharding(jax.sharding.Mesh([device], ["device"]), jax.P())
    inputs = jax.tree.map(
        lambda x: jax.ShapeDtypeStruct(x.shape, jnp.bfloat16, sharding=whole),
        (state, jax.ShapeDtypeStruct((1, tokens, WIDTH), jnp.bfloat16)),
    )
    return jax.jit(both_passes).trace(*inputs)


def matmuls(jaxpr: Any) -> list[Equation]:
    return [
        found
        for eqn in jaxpr.eqns
        for found in (eqn, *interpreter.matmuls_inside(eqn))
        if found.primitive.name in ("dot_general", "grouped_matmul")
    ]


def on_hopper(_: Form, counts: np.ndarray) -> int:
    height = kernels.tile_height("hopper", counts.sum(), EXPERTS)
    return height * _tiles_in_use(counts, height)


def at_worst(_: Form, counts: np.ndarray) -> int:
    height = kernels.tile_height("hopper", counts.sum(), EXPERTS)
    return height * tiles.most_tiles(counts.sum(), EXPERTS, height)


def in_a_loop(form: Form, counts: np.ndarray) -> int:
    rows = int(counts.sum())
    height = loop.tile_height(rows, EXPERTS)
    step = loop.tiles_a_step(form, rows, EXPERTS, WIDTH * HIDDEN, False)
    return height * step * math.ceil(_tiles_in_use(counts, height) / step)


def on_a_tpu(_: Form, counts: np.ndarray) -> int:
    """megablox cuts tiles at multiples of their height, and runs one for each group that it has."""
    height, ends = kernels.tile_height("tpu", counts.sum(), EXPERTS), counts.cumsum()
    touched = np.ceil(ends / height) - (ends - counts) // height
    return height * int(touched[counts > 0].sum())


def _tiles_in_use(counts: np.ndarray, height: int) -> int:
    return int(tiles.Tiles.cut(jnp.asarray(counts), int(counts.sum()), height).used)


# Each gives the rows that one product multiplies, the unfilled places among them.
COLUMNS: dict[str, Callable[[Form, np.ndarray], int]] = {
    "H100": on_hopper,
    "at worst": at_worst,
    "the loop": in_a_loop,
    "a TPU": on_a_tpu,
}


def ratio(found: list[Equation], counts: np.ndarray, rows_of: Callable[..., int]) -> float:
    """The multiplications of the matmuls `found`, over three for each token and active weight."""
    total = 0
    for eqn in found:
        left, result = eqn.invars[0].aval.shape, eqn.outvars[0].aval.shape
        if eqn.primitive.name == "grouped_matmul":
            assert left[0] == counts.sum(), "the layer took its tokens a part at a time"
            total += rows_of(eqn.params["form"], counts) * left[1] * result[-1]
        else:
            (summed, _), _ = eqn.params["dimension_numbers"]
            total += math.prod(result) * math.prod(left[axis] for axis in summed)
    active_weights = WIDTH * (3 * ACTIVE * HIDDEN + EXPERTS)
    return total / (3 * active_weights * int(counts.sum()) // ACTIVE)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--tokens", type=int, nargs="+", default=[2048, 4096, 16_384])


def main(args: argparse.Namespace) -> None:
    (device,) = Topology.parse("h100:1").devices()
    print(f"The target is {TARGET} on an H100. Other GPUs, and frozen experts, take the loop.")
    for tokens in args.tokens:
        traced = trace(tokens, device)
        found, compiled = matmuls(traced.jaxpr), traced.lower().compile()
        grouped = sum(eqn.primitive.name == "grouped_matmul" for eqn in found)
        calls = compiled.as_text().count('custom_call_target="mosaic_gpu')
        if calls != grouped:
            raise RuntimeError(f"{grouped} grouped matmuls compiled to {calls} kernels")
        temporary = compiled.memory_analysis().temp_size_in_bytes / 2**20
        print(f"\n{tokens:,} tokens: {calls} kernels, {temporary:,.0f} MiB of temporaries")
        print(f"{'load':10}{'busiest':>10}", *(f"{name:>10}" for name in COLUMNS))
        for load in loads.SKEWS:
            counts = loads.draw(load, tokens, EXPERTS, ACTIVE)
            ratios = (f"{ratio(found, counts, rows_of):10.3f}" for rows_of in COLUMNS.values())
            print(f"{load:10}{counts.max() / counts.mean():9.1f}x", *ratios, flush=True)
