"""Values inside `shard_map` and `pmap`, where each device has its own."""

from typing import Any

import jax
from jax import lax


def varying_axes(x: Any) -> frozenset[Any]:
    """The mesh axes along which `x` is known to differ between devices."""
    return frozenset(jax.typeof(x).manual_axis_type.varying)


def varying_like(x: jax.Array, *others: Any) -> jax.Array:
    """`x`, typed as differing between devices wherever one of `others` does."""
    missing = frozenset().union(*map(varying_axes, others)) - varying_axes(x)
    return lax.pcast(x, tuple(missing), to="varying") if missing else x


def varying(x: jax.Array) -> jax.Array:
    """`x`, typed as differing between all devices."""
    missing = set(jax.sharding.get_abstract_mesh().manual_axes) - varying_axes(x)
    return lax.pcast(x, tuple(missing), to="varying") if missing else x


def maximum(x: jax.Array) -> jax.Array:
    """The largest of all devices' `x`. Outside `shard_map` and `pmap`, `x` itself."""
    axes = jax.sharding.get_abstract_mesh().manual_axes
    return lax.pmax(x, axes) if axes else x
