"""Dot-product attention's forms, and the choice among them.

Forward-mode and second derivatives always take `plain`, and so does a symbolic length. Blockwise
attention skips the tiles that causality, a window, packing or padding hides. On a CPU, `auto`
takes it above 512 tokens.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp

import policies
from policies.extend import needs_more_than_a_gradient, over_tiles
from zoo.models import placement
from zoo.models.config import ModelConfig
from zoo.models.layers import common, fused_attention, online_softmax, per_device
from zoo.models.layers.masks import Mask

if TYPE_CHECKING:
    from jaxtyping import Array, Float, Int

# Up to this length, an accelerator with no kernel stores all the scores. A CPU, and a model outside
# a trainer, by default store as many as fill one tile of blockwise attention.
SHORT = 256


def choose(
    config: ModelConfig,
    shape: tuple[int, ...],
    mask: Mask,
    indices: jax.Array,
    dropout_key: jax.Array | None,
    *,
    cached: bool,
    has_sinks: bool = False,
) -> Callable[..., jax.Array]:
    """The attention that needs least memory, of those that the config, devices and policy allow.

    It takes the positional arguments of `plain`.
    """
    where = placement.current.value
    options: dict[str, Any] = {"indices": indices}
    if drops := dropout_key is not None and config.attention_dropout > 0:
        options.update(dropout=config.attention_dropout, dropout_key=dropout_key)
    # The other forms have only a gradient, and can't cut a length that `jax.export` leaves open.
    is_open = jax.export.is_symbolic_dim(shape[1])
    if config.attention == "plain" or is_open or needs_more_than_a_gradient():
        return functools.partial(plain, **options)
    is_auto = config.attention == "auto"
    on_accelerator = where is not None and where.device.platform != "cpu"
    short = online_softmax.BLOCK if is_auto and not on_accelerator else SHORT

    def unfused(query: jax.Array, key: jax.Array, *others: Any) -> jax.Array:
        queries, keys = query.shape[1], key.shape[1]
        form = plain if queries == 1 or queries * keys <= short**2 else blockwise
        return form(query, key, *others, **options)

    if not (is_auto and on_accelerator) or drops or cached:
        return unfused
    kernel = fused_attention.choose(where, shape, mask, has_sinks)
    return unfused if kernel is None else policies.fused(kernel.run, unfused, dtypes=kernel.dtypes)


def plain(
    query: Float[Array, "batch queries heads head_width"],
    key: Float[Array, "batch keys key_heads head_width"],
    value: Float[Array, "batch keys key_heads head_width"],
    mask: Mask,
    sinks: Float[Array, "batch heads"] | None = None,
    *,
    indices: Int[Array, "*rows queries"],
    dropout: float = 0.0,
    dropout_key: jax.Array | None = None,
) -> Float[Array, "batch queries heads head_width"]:
    """Attention that stores all its scores. Queries come scaled, with their `indices` as keys.

    A sink is one more score in each of a head's softmaxes. It has no value, so its share is lost.
    """
    batch, queries, heads, width = query.shape
    # The heads that share a key head are stacked as further queries, so no key is repeated.
    grouped = (batch, key.shape[2], -1)
    scores = jnp.einsum("bhqd,bkhd->bhqk", query.swapaxes(1, 2).reshape(*grouped, width), key)
    scores = scores.reshape(batch, heads, queries, -1).astype(jnp.float32)
    if (visible := mask.dense(indices, key.shape[1])) is not None:
        scores = jnp.where(visible, scores, -jnp.inf)
    weights = common.dropout(_softmax(scores, sinks).astype(value.dtype), dropout, dropout_key, 2)
    attended = jnp.einsum("bhqk,bkhd->bhqd", weights.reshape(*grouped, key.shape[1]), value)
    return attended.reshape(batch, heads, queries, -1).swapaxes(1, 2)


def _softmax(scores: jax.Array, sinks: jax.Array | None) -> jax.Array:
    if sinks is None:
        return jax.nn.softmax(scores)
    column = jnp.broadcast_to(sinks[..., None, None], (*scores.shape[:-1], 1))
    return jax.nn.softmax(jnp.concatenate([scores, column], -1))[..., :-1]


def blockwise(
    query: jax.Array,
    key: jax.Array,
    value: jax.Array,
    mask: Mask,
    sinks: jax.Array | None = None,
    *,
    indices: jax.Array,
    dropout: float = 0.0,
    dropout_key: jax.Array | None = None,
) -> jax.Array:
    """As `plain`, a tile of scores at a time, skipping the tiles that the mask hides."""
    where, (batch, queries, heads, _) = placement.current.value, query.shape
    by_row, dropout_keys = (mask, jnp.broadcast_to(indices, (batch, queries))), None
    if dropout_key is not None and dropout:
        dropout_keys = jax.random.split(jax.random.fold_in(dropout_key, 2), (batch, heads))

    def attend(query: Any, key: Any, value: Any, by_row: Any, sinks: Any, noise: Any) -> Any:
        mask, indices = by_row
        inputs = online_softmax.Inputs(query, key, value, sinks, mask, indices, noise)
        return online_softmax.attend(inputs, dropout)

    run: Callable[..., jax.Array] = attend
    if where is not None and where.mesh.size > 1:
        run = functools.partial(per_device.attend, where, attend)
    # As a kernel it keeps its scores in float32, which a policy would round to the compute dtype.
    as_kernel = policies.fused(run, run, dtypes=("bfloat16", "float16", "float32"))
    with over_tiles():
        return as_kernel(query, key, value, by_row, sinks, dropout_keys)
