"""Shards each array of the optimizer's state like its parameter."""

import math
from collections.abc import Callable
from typing import Any

import jax
from jax.sharding import NamedSharding, PartitionSpec

from policies.numerics import is_scaled
from policies.storage import is_stored
from policies.tracing import PyTree, paths


def map_with_owner(fn: Callable[[Any, Any], Any], state: PyTree, params: PyTree) -> PyTree:
    """Maps `fn(leaf, name)` over `state`, where `name` is the leaf's parameter's, or None."""
    shapes = {name: leaf.shape for name, leaf in paths.by_name(params).items()}
    owners = iter(paths.owners(state, shapes, is_stored))

    def visit(node: Any) -> Any:
        name = next(owners)
        if name is None or not (is_stored(node) or node.shape == shapes[name]):
            return jax.tree.map(lambda leaf: fn(leaf, None), node)
        rank = len(shapes[name])
        return jax.tree.map(lambda leaf: fn(leaf, name if leaf.ndim == rank else None), node)

    return jax.tree.map(visit, state, is_leaf=is_stored)


def state_shardings(state: PyTree, params: PyTree) -> PyTree:
    """Finds shardings for an optimizer's state, for `jax.jit`.

    Each array is sharded like its parameter, along the axes that divide among their devices.
    Everything else is replicated.

    Args:
      state: arrays, or the shapes from `jax.eval_shape(tx.init, params)`.
      params: arrays or `ShapeDtypeStruct`s; at least one has a `NamedSharding`.

    Returns:
      A tree like `state`, with a `NamedSharding` for each leaf.

    Examples:
      >>> import jax, optax, policies
      >>> rows = jax.NamedSharding(jax.sharding.Mesh(jax.devices()[:1], "data"), jax.P("data"))
      >>> params = {"w": jax.ShapeDtypeStruct((8,), "float32", sharding=rows)}
      >>> state = jax.eval_shape(policies.get("collage_plus").wrap(optax.sgd(0.1)).init, params)
      >>> policies.state_shardings(state, params).weights["w"].low == rows
      True
    """
    placed = named_shardings(params)
    replicated = NamedSharding(next(iter(placed.values())).mesh, PartitionSpec())

    def place(leaf: Any, name: str | None) -> NamedSharding:
        if name not in placed:
            return replicated
        sharding = placed[name]
        # A tensor may have too few block scales to divide among its devices.
        pairs = zip(leaf.shape, sharding.spec, strict=False)
        spec = [axes if n % devices_along(sharding, axes) == 0 else None for n, axes in pairs]
        return NamedSharding(sharding.mesh, PartitionSpec(*spec))

    return map_with_owner(place, state, params)


def named_shardings(params: PyTree) -> dict[str, NamedSharding]:
    """The parameters that are known to lie on a mesh, by name."""
    arrays = {name: x.data if is_scaled(x) else x for name, x in paths.by_name(params).items()}
    return {
        name: leaf.sharding
        for name, leaf in arrays.items()
        if not isinstance(leaf, jax.core.Tracer)
        and isinstance(getattr(leaf, "sharding", None), NamedSharding)
    }


def devices_along(sharding: NamedSharding, axes: Any) -> int:
    """How many devices an axis is split over, given its entry `axes` in a `PartitionSpec`."""
    names = () if axes is None else (axes,) if isinstance(axes, str) else axes
    return math.prod(sharding.mesh.shape[name] for name in names)
