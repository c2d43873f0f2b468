"""Fused attention, which never stores its scores: Pallas on a TPU, and cuDNN on a GPU.

Queries, keys and values are [batch, length, heads, head width], and the queries come scaled.
Sinks are [batch, heads].

Both kernels need 16-bit operands, and a head width that is a multiple of 8. splash needs a length
that is a multiple of 128, and heads of at most 256. cuDNN needs an even length, and heads of at
most 128, or 256 on Hopper. It isn't used for long packed rows, for which it would need a mask of
length x length. For `llama3_8b` those start above 8,192 tokens, or above about 1,000 on JAX 0.10.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from zoo.models.layers import online_softmax, per_device
from zoo.models.layers.masks import Mask
from zoo.models.placement import Placement

_LANES = 128  # a TPU kernel's blocks are multiples of this
_AMPERE, _HOPPER = 8.0, 9.0
# With grouped queries, cuDNN's backward pass needs a workspace of four times their size. Past this
# many elements that would set the step's peak, so cuDNN gets a few heads at a time.
MOST_AT_ONCE = 2**26
# cuDNN has no sinks, so it gets them as a key before the row. It needs an even length, and a head
# width that is a multiple of 8, so that takes this many more places and features.
_SINK_PLACES, _SINK_FEATURES = 2, 8
_HIDDEN = -3e4  # a score that gets no weight, and that float16 holds


class Kernel(NamedTuple):
    run: Callable[..., jax.Array]  # takes queries, keys, values, a `Mask`, and any sinks
    dtypes: tuple[str, ...]


def choose(
    placement: Placement, shape: tuple[int, ...], mask: Mask, has_sinks: bool = False
) -> Kernel | None:
    """The kernel that these devices have for queries of this shape, if any."""
    device, (batch, length, heads, width) = placement.device, shape
    if batch % placement.ways("batch") or heads % placement.ways("heads") or width % 8:
        return None
    if device.platform == "tpu" and length % _LANES == 0 and width <= 256:
        return Kernel(on_each_device(placement, splash), ("bfloat16",))
    width += _SINK_FEATURES if has_sinks else 0
    if _cudnn_takes(
        device, length, heads // placement.ways("heads"), width, _needs_bias(mask, has_sinks)
    ):
        return Kernel(on_each_device(placement, cudnn), ("bfloat16", "float16"))
    return None


def on_each_device(
    placement: Placement, attend: Callable[..., jax.Array]
) -> Callable[..., jax.Array]:
    """The kernel `attend`, on each device's own rows and heads."""
    sharded = functools.partial(per_device.attend, placement, attend)

    def run(
        query: jax.Array, key: jax.Array, value: jax.Array, mask: Mask, *sinks: Any
    ) -> jax.Array:
        if mask.sliding is None:
            return sharded(query, key, value, mask, *sinks)
        # A kernel's window is fixed when it is compiled, so layers that differ need two kernels.
        local, whole = (
            functools.partial(
                sharded, query, key, value, mask.replace(sliding=None, reach=reach), *sinks
            )
            for reach in (mask.reach, None)
        )
        return jax.lax.cond(mask.sliding, local, whole)

    return run


def splash(
    query: jax.Array,
    key: jax.Array,
    value: jax.Array,
    mask: Mask,
    sinks: jax.Array | None = None,
    **options: Any,
) -> jax.Array:
    # The import is here because Pallas takes a while to load, and only a TPU needs it.
    from jax.experimental.pallas.ops.tpu import splash_attention as tpu  # noqa: PLC0415

    _, length, heads, _ = query.shape
    block = next(size for size in (512, 256, _LANES) if length % size == 0)
    names = "block_q block_kv block_q_dkv block_kv_dkv block_q_dq block_kv_dq".split()
    blocks: dict[str, Any] = dict.fromkeys(names, block)
    visible: Any = (tpu.CausalMask if mask.causal else tpu.FullMask)((length, length))
    if mask.reach is not None:
        visible = tpu.LocalMask((length, length), (mask.reach, 0 if mask.causal else mask.reach), 0)
    kernel = tpu.make_splash_mha_single_device(
        tpu.MultiHeadMask([visible] * heads), block_sizes=tpu.BlockSizes(**blocks), **options
    )
    ids = None
    if mask.segments is not None or mask.kept is not None:
        own = jnp.ones(query.shape[:2], jnp.int32) if mask.segments is None else mask.segments
        ids = tpu.SegmentIds(own, own if mask.kept is None else jnp.where(mask.kept, own, -1))
    heads_first = (x.swapaxes(1, 2) for x in (query, key, value))
    return jax.vmap(kernel)(*heads_first, ids, sinks).swapaxes(1, 2)


def cudnn(
    query: jax.Array,
    key: jax.Array,
    value: jax.Array,
    mask: Mask,
    sinks: jax.Array | None = None,
    **options: Any,
) -> jax.Array:
    options = {"implementation": "cudnn", "scale": 1.0, "is_causal": mask.causal, **options}
    if sinks is not None:
        return _with_sink_key(query, key, value, mask, sinks, options)
    if mask.causal and mask.reach is not None:
        # cuDNN skips the keys outside this window. Beside a bias, that needs its release 9.10.2.
        options["local_window_size"] = (mask.reach, 0)
        mask = mask.replace(reach=None)
    if _needs_bias(mask):
        options["mask"] = mask.replace(causal=False).dense(jnp.arange(query.shape[1]), key.shape[1])
    elif mask.kept is not None:
        key, value = (_kept_first(x, mask.kept) for x in (key, value))
        options["key_value_seq_lengths"] = mask.kept.sum(1, dtype=jnp.int32)
    return _call_cudnn(query, key, value, options)


def _with_sink_key(
    query: jax.Array, key: jax.Array, value: jax.Array, mask: Mask, sinks: jax.Array, options: Any
) -> jax.Array:
    """cuDNN's attention, with a first key whose scores are the sinks, and whose value is zero.

    Its log-sum-exp can't serve instead: JAX rounds that to 16 bits, and gives it no gradient.
    """
    _, length, _, width = query.shape
    before, after = (_SINK_PLACES, 0), (0, _SINK_FEATURES)
    if _needs_bias(mask, has_sinks=True):
        visible: Any = mask.dense(jnp.arange(length), length)
        widths = [(0, 0)] * (visible.ndim - 2) + [before, before]
        options["mask"] = jnp.pad(visible, widths, constant_values=True)
    # Two of the new features give the two new keys their scores. The second key is only filling.
    features = jnp.stack([sinks, jnp.full_like(sinks, _HIDDEN)], -1)[:, None]
    query = jnp.concatenate([query, jnp.broadcast_to(features, (*query.shape[:3], 2))], -1)
    query = jnp.pad(query, [(0, 0), before, (0, 0), (0, _SINK_FEATURES - 2)])
    key, value = (jnp.pad(x, [(0, 0), before, (0, 0), after]) for x in (key, value))
    key = key.at[:, :_SINK_PLACES, :, width : width + 2].set(jnp.eye(2, dtype=key.dtype)[:, None])
    return _call_cudnn(query, key, value, options)[:, _SINK_PLACES:, :, :width]


def _call_cudnn(query: jax.Array, key: jax.Array, value: jax.Array, options: Any) -> jax.Array:
    attend = functools.partial(jax.nn.dot_product_attention, **options)
    if query.size > MOST_AT_ONCE and 1 < key.shape[2] < query.shape[2]:
        return _by_key_head(attend, query, key, value)
    return attend(query, key, value)


def _by_key_head(
    attend: Callable[..., jax.Array], query: jax.Array, key: jax.Array, value: jax.Array
) -> jax.Array:
    """`attend` on one key head and its queries at a time."""
    batch, length, key_heads, width = key.shape
    groups = [
        jnp.moveaxis(x.reshape(batch, length, key_heads, -1, width), 2, 0)
        for x in (query, key, value)
    ]
    attended = jax.lax.map(lambda group: attend(*group), groups)
    return jnp.moveaxis(attended, 0, 2).reshape(query.shape)


def _kept_first(x: jax.Array, kept: jax.Array) -> jax.Array:
    """Moves each row's padding to its end, which is the only place where cuDNN can skip it."""
    # The zeros are for the backward pass, which then ignores what cuDNN left at the padding.
    x = jnp.where(kept[..., None, None], x, 0)
    order = jnp.argsort(~kept, axis=1)
    return jax.vmap(lambda row, order: row.at[order].get(unique_indices=True))(x, order)


def _needs_bias(mask: Mask, has_sinks: bool = False) -> bool:
    """Whether cuDNN must be given the mask as a bias of length x length, for each row.

    It has no window on both sides. Padding can be moved only if the keys' order doesn't matter.
    Its own window would hide the key that stands for the sinks.
    """
    if has_sinks and (mask.reach is not None or mask.kept is not None):
        return True
    if mask.segments is not None:
        return True
    return mask.kept is not None if mask.causal else mask.reach is not None


def _cudnn_takes(device: Any, length: int, heads: int, width: int, needs_bias: bool) -> bool:
    """Whether cuDNN can run this attention, and should. `heads` is the number on one device."""
    if "NVIDIA" not in device.device_kind:
        return False
    generation = float(device.compute_capability)
    if generation < _AMPERE or width > (256 if generation == _HOPPER else 128):
        return False
    # JAX refuses to differentiate it at an odd length, even without a bias.
    return length % 2 == 0 and (not needs_bias or _bias_is_small(length, heads, width))


def _bias_is_small(length: int, heads: int, width: int) -> bool:
    """Whether a row's bias is no larger than its queries and blockwise attention's four tiles.

    Beyond that, blockwise attention needs less memory. It also skips the other texts of a packed
    row, which cuDNN computes and then hides.
    """
    # An older JAX asks for the bias's gradient, for which cuDNN stores that of every head's scores.
    copies = 1 if jax.__version_info__ >= (0, 12, 1) else heads + 2
    return copies * length**2 <= heads * (length * width + 4 * online_softmax.BLOCK**2)
