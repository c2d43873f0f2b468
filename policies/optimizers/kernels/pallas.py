"""Decides whether the Pallas kernels support a parameter, and launches them on a mesh."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import NamedSharding, PartitionSpec

from policies.numerics import blocking, is_scaled
from policies.optimizers.kernels import xla
from policies.optimizers.parameter import Parameter
from policies.optimizers.sharding import devices_along
from policies.storage import Stored
from policies.storage.block import Block
from policies.storage.low_bits import LowBits
from policies.tracing.sharing import traced_once
from policies.tracing.target import Target

UNKNOWN_SHARDING = "its sharding isn't known; give shardings= to wrap or prepare"
_LANES = 128


def why_unsupported(whole: Parameter, target: Target) -> str | None:
    """Why the kernel can't update this parameter, or None if it can."""
    weight, *moments = (tensor.format for tensor in whole.tensors)
    is_bfloat16 = isinstance(weight, LowBits) or weight.name == "bfloat16_stochastic"
    if not (is_bfloat16 and moments and all(isinstance(m, Block) for m in moments)):
        return "its state isn't all in block formats"
    if not whole.rule.is_elementwise:
        return "its optimizer isn't elementwise"
    if is_scaled(whole.grad) or whole.grad.dtype not in (jnp.bfloat16, jnp.float32):
        return "its gradient isn't plain bfloat16 or float32"
    shape = whole.tensors[0].shape
    if len(shape) < 2 or 0 in shape or blocking.block_axis(shape) != len(shape) - 2:
        return "it isn't a matrix of 256 rows or more, or a stack of matrices"
    if target.is_manual:
        return "it is updated inside shard_map or pmap"
    if target.sharding is None and target.devices > 1:
        return UNKNOWN_SHARDING
    if target.sharding is not None:
        parts = [devices_along(target.sharding, axes) for axes in _axes(target.sharding, shape)]
        if any(length % count for length, count in zip(shape, parts, strict=True)):
            return "it doesn't divide among its devices"
        if parts[0] > 1 and whole.shape != shape:
            return "its layers lie on different devices"
        shape = target.sharding.shard_shape(shape)
    if shape[-2] % blocking.BLOCK or (shape[-1] % _LANES and not target.is_interpreted):
        return f"a device's {shape[-2]} x {shape[-1]} isn't whole tiles of 32 x {_LANES}"
    return None


def start(whole: Parameter, layer: jax.Array | None, target: Target) -> xla.Started:
    finish = functools.partial(_finished, whole, layer, target=target)
    return xla.Started(xla.is_finite(whole.grad), finish)


@traced_once
def _finished(
    whole: Parameter, layer: jax.Array | None, skip: jax.Array, *, target: Target
) -> list[Stored]:
    first = jnp.int32(0) if layer is None else layer
    whole = whole.replace(noise=whole.noise.shifted(first))
    if target.sharding is None:
        return _update(whole, first, skip, target)
    return _update_shards(whole, first, skip, target, target.sharding)


def _update(whole: Parameter, layer: jax.Array, skip: jax.Array, target: Target) -> list[Stored]:
    # We import these here, since Pallas takes a second to load and most programs never need it.
    if target.platform == "cuda":
        from policies.optimizers.kernels import gpu  # noqa: PLC0415

        return gpu.update(whole, layer, skip)
    from policies.optimizers.kernels import tpu  # noqa: PLC0415

    return tpu.update(whole, layer, skip, target.is_interpreted)


def _update_shards(
    whole: Parameter, layer: jax.Array, skip: jax.Array, target: Target, sharding: NamedSharding
) -> list[Stored]:
    """Each device updates its own shard, with the random bits of the shard's global indices."""

    def on_device(shard: Parameter, layer: jax.Array, skip: jax.Array) -> list[Stored]:
        lengths = zip(_axes(sharding, shard.shape), shard.shape, strict=True)
        starts = [lax.axis_index(axes) * length if axes else 0 for axes, length in lengths]
        return _update(shard.replace(noise=shard.noise.shifted(*starts)), layer, skip, target)

    whole_spec = PartitionSpec()
    specs = jax.tree.map(lambda leaf: sharding.spec if jnp.ndim(leaf) else whole_spec, whole)
    return jax.shard_map(  # type: ignore[no-any-return]
        on_device,
        mesh=sharding.mesh,
        in_specs=(specs, whole_spec, whole_spec),
        out_specs=specs.tensors,
        check_vma=False,
    )(whole, layer, skip)


def _axes(sharding: NamedSharding, shape: tuple[int, ...]) -> list[Any]:
    return [*sharding.spec, *[None] * (len(shape) - len(sharding.spec))]
