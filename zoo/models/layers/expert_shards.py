"""Runs a layer of experts on a mesh. Each device sorts tokens for, and computes, its own experts.

The devices along `mesh.expert` take turns over their tokens, a tile at a time: they gather a tile
from each, compute their experts' results for all of these, and send each token's sum back. So a
device holds no more tokens at once than its own share, and no token is dropped however they choose.
An all-to-all would send each token once for each of its experts, and need room for the worst case.

A device keeps room for all of a tile to choose its experts. So what the backward pass keeps grows
with the axis, unless `model.remat=full`.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
from flax import nnx
from jax.experimental.layout import Layout, with_layout_constraint

from policies.extend import paths
from zoo.models.layers.common import axes_of
from zoo.models.placement import Placement, constrain


class Split(NamedTuple):
    """The mesh axes that divide a layer's work, leaving out those of one device.

    Attributes:
      experts: those that split the experts.
      embed: those that split the residual stream's features.
      mlp: those that split each expert's hidden values.
      exchanged: those that split both the experts and the tokens, which must then travel.
    """

    experts: tuple[str, ...] = ()
    embed: tuple[str, ...] = ()
    mlp: tuple[str, ...] = ()
    exchanged: tuple[str, ...] = ()


def ways(names: tuple[str, ...]) -> int:
    """How many devices lie along these axes. Without any, it works outside `shard_map` too."""
    return math.prod(map(jax.lax.axis_size, names))


def run(
    where: Placement, fn: Callable[..., jax.Array], experts: nnx.Module, x: jax.Array, *routes: Any
) -> jax.Array:
    """`fn(experts, split, x, *routes)` on each device's shards, and the sum of the results."""

    def in_use(*names: str) -> tuple[str, ...]:
        return tuple(name for name in names if where.mesh.shape[name] > 1)

    batch = where.spec(x.shape[:1], "batch")[0] or ()
    rows = in_use(batch) if isinstance(batch, str) else in_use(*batch)
    # Under fsdp the weights are gathered. If the tokens are too few to be split over that axis, as
    # in decoding, the weights stay where they are.
    split = Split(
        experts=in_use("expert"),
        embed=() if "fsdp" in rows else in_use("fsdp"),
        mlp=in_use("tensor"),
        exchanged=("expert",) if "expert" in rows else (),
    )
    # The devices along these axes each give a part of the same sums.
    partial = tuple(name for name in (*split.experts, *split.mlp) if name not in rows)

    def spec_of(param: nnx.Variable[Any]) -> jax.P:
        return jax.P(*(split._asdict().get(axis) or None for axis in _own_axes(param)))

    def on_a_device(state: nnx.State, x: jax.Array, routes: Any) -> jax.Array:
        return fn(nnx.merge(graphdef, state), split, x, *routes)[None]

    graphdef, state = nnx.split(experts)
    if "fsdp" in rows and where.device.platform != "tpu":  # A TPU has tiled layouts of its own.
        state = jax.tree.map(_in_row_major_order, state, is_leaf=paths.is_variable)
    specs = jax.tree.map(spec_of, state, is_leaf=paths.is_variable)
    stream = rows or None, None, split.embed or None
    sharded = jax.shard_map(
        on_a_device,
        mesh=where.mesh,
        in_specs=(specs, jax.P(*stream), jax.P(rows or None)),
        out_specs=jax.P(partial or None, *stream),
        check_vma=False,
    )
    parts = sharded(state, x, routes)
    # A `psum` inside would be its own transpose, and so cost the backward pass a collective too.
    return parts.sum(0)


def _own_axes(param: nnx.Variable[Any]) -> tuple[str, ...]:
    """Inside a scan, a parameter still names the axis of layers. This leaves it out."""
    return axes_of(param)[-len(param.shape) :]


def _in_row_major_order(param: nnx.Variable[Any]) -> nnx.Variable[Any]:
    """Pins the layout of a device's shard of a weight, and of its gradient.

    A GPU gathers along the outermost axis in memory. To spare a layer's transpose, XLA would
    otherwise keep a transposed copy of the whole stack of layers, and of its moments.
    """
    shard = constrain(param[...], *_own_axes(param))
    pinned = with_layout_constraint(shard, Layout(tuple(range(shard.ndim))))
    return param.replace(constrain(pinned, *_own_axes(param)))
