"""Gives a GPU's memory for both passes of one layer of linear attention, at several lengths.

The layer has the shape of Qwen3.5-9B's, and reads one row. The figure leaves out its weights and
their gradients. For comparison, a float32 state for each token would take 2 MiB. It needs the cuda
extra, and runs nothing.
"""

import argparse
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

import policies
from benchmarks.support import flags
from zoo.models import ModelConfig, placement
from zoo.models.layers.attention import Context
from zoo.models.layers.linear_attention import LinearAttention
from zoo.models.layers.masks import Mask
from zoo.runs.planning.topology import Topology
from zoo.runtime import compiler, meshes

SHAPE = {
    "family": "qwen3_5",
    "width": 4096,
    "mlp_width": 12_288,
    "linear_heads": 32,
    "linear_key_heads": 16,
    "linear_key_dim": 128,
    "linear_value_dim": 128,
}


def compile_layer(
    config: ModelConfig, policy: policies.Policy, mesh: Any, rows: int, length: int
) -> jax.stages.Compiled:
    """Both passes of a layer, on rows whose texts may start anywhere."""

    def loss(layer: LinearAttention, x: jax.Array, positions: jax.Array) -> jax.Array:
        result, _ = layer(x, None, Context(positions, positions, Mask(causal=True)))
        return jnp.square(result).sum()

    def gradients(*inputs: Any) -> Any:
        return jax.grad(policy.transform(loss), (0, 1))(*inputs)

    def placed(x: Any, dtype: Any, *axes: str) -> jax.ShapeDtypeStruct:
        spec = placement.Placement(mesh).spec(x, *axes)
        return jax.ShapeDtypeStruct(x, dtype, sharding=jax.NamedSharding(mesh, spec))

    layer = nnx.eval_shape(lambda: LinearAttention(config, nnx.Rngs(0), out_std=1))
    for _, node in nnx.iter_graph(layer):
        if isinstance(node, nnx.Param):
            axes = node.get_metadata()["out_sharding"]
            node.set_raw_value(placed(node.shape, policy.compute_dtype, *axes))
    x = placed((rows, length, config.width), policy.compute_dtype, "batch", "length", "embed")
    positions = placed((rows, length), jnp.int32, "batch", "length")
    program = jax.jit(placement.on_mesh(gradients, mesh), compiler_options=compiler.options(mesh))
    return program.lower(layer, x, positions).compile()


def add_arguments(parser: argparse.ArgumentParser) -> None:
    flags.add_presets(parser, ["bf16"])
    parser.add_argument("--topology", default="h100:1", help="the GPU, as plan names it")
    parser.add_argument("--remat", default="full", help="model.remat")
    parser.add_argument("--rows", type=int, default=1, help="the batch's rows")
    lengths = [2048, 16_384, 131_072]
    parser.add_argument("--lengths", type=int, nargs="+", default=lengths, help="tokens in a row")


def main(args: argparse.Namespace) -> None:
    devices = Topology.parse(args.topology).devices()[:1]
    mesh = meshes.make_mesh(meshes.MeshConfig(), 1, devices)
    print(f"{'':16}{'tokens':>8}{'GiB':>8}{'KiB a token':>13}")
    for preset in args.presets:
        for length in args.lengths:
            config = ModelConfig(**SHAPE, remat=args.remat).completed(1, length)
            program = compile_layer(config, policies.get(preset), mesh, args.rows, length)
            size, tokens = program.memory_analysis().temp_size_in_bytes, args.rows * length
            figures = f"{size / 2**30:8.2f}{size / tokens / 2**10:13.0f}"
            print(f"{preset:16}{tokens:8,}{figures}", flush=True)
