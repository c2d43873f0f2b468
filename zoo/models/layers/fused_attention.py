"""Fused attention, which never stores its scores: Pallas on a TPU, and cuDNN on a GPU.

Queries, keys and values are [batch, length, heads, head width], and the queries come scaled.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from zoo.models.placement import Placement

_LANES = 128  # a TPU kernel's blocks are multiples of this
_AMPERE = 8.0


class Kernel(NamedTuple):
    run: Callable[..., jax.Array]  # takes queries, keys, values, and a padding mask or None
    dtypes: tuple[str, ...]


def choose(
    placement: Placement, shape: tuple[int, ...], *, causal: bool, padded: bool
) -> Kernel | None:
    """The kernel that these devices have for queries of this shape, if any."""
    device, (batch, length, heads, width) = placement.device, shape
    if batch % placement.ways("batch") or heads % placement.ways("heads") or width % 8:
        return None
    if device.platform == "tpu" and length % _LANES == 0 and width <= 256:
        attend, dtypes = splash, ["bfloat16"]
    # cuDNN would take a padding mask as a bias of length x length.
    elif _has_cudnn(device) and width <= 128 and not padded:
        attend, dtypes = cudnn, ["bfloat16", "float16"]
    else:
        return None
    return Kernel(on_each_device(placement, functools.partial(attend, causal=causal)), (*dtypes,))


def on_each_device(
    placement: Placement, attend: Callable[..., jax.Array]
) -> Callable[..., jax.Array]:
    """`attend` under `shard_map`, by batch and heads: the compiler can't partition a kernel."""

    def run(query: jax.Array, key: jax.Array, value: jax.Array, mask: Any) -> jax.Array:
        if key.shape[2] % placement.ways("heads"):
            key, value = (jnp.repeat(x, query.shape[2] // x.shape[2], 2) for x in (key, value))
        spec = placement.spec(query.shape, "batch", "length", "heads", "head_width")
        specs = (spec, spec, spec, jax.P(spec[0]))
        return jax.shard_map(
            attend, mesh=placement.mesh, in_specs=specs, out_specs=spec, check_vma=False
        )(query, key, value, mask)

    return run


def splash(
    query: jax.Array, key: jax.Array, value: jax.Array, mask: Any, *, causal: bool, **options: Any
) -> jax.Array:
    # Here, since Pallas takes a while to import and only a TPU needs it.
    from jax.experimental.pallas.ops.tpu import splash_attention as tpu  # noqa: PLC0415

    _, length, heads, _ = query.shape
    block = next(size for size in (512, 256, _LANES) if length % size == 0)
    names = "block_q block_kv block_q_dkv block_kv_dkv block_q_dq block_kv_dq".split()
    blocks: dict[str, Any] = dict.fromkeys(names, block)
    visible = (tpu.CausalMask if causal else tpu.FullMask)((length, length))
    kernel = tpu.make_splash_mha_single_device(
        tpu.MultiHeadMask([visible] * heads), block_sizes=tpu.BlockSizes(**blocks), **options
    )
    # Every query is in segment 1, so it sees the keys that the mask keeps.
    segments = None
    if mask is not None:
        segments = tpu.SegmentIds(jnp.ones(mask.shape, jnp.int32), mask.astype(jnp.int32))
    heads_first = (x.swapaxes(1, 2) for x in (query, key, value))
    return jax.vmap(kernel)(*heads_first, segments).swapaxes(1, 2)


def cudnn(
    query: jax.Array, key: jax.Array, value: jax.Array, mask: Any, *, causal: bool, **options: Any
) -> jax.Array:
    options = {"implementation": "cudnn", **options}
    return jax.nn.dot_product_attention(query, key, value, scale=1.0, is_causal=causal, **options)


def _has_cudnn(device: Any) -> bool:
    return "NVIDIA" in device.device_kind and float(device.compute_capability) >= _AMPERE
