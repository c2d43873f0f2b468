"""Keeps a new value sharded as the old one was."""

from typing import TypeVar

import jax

Tree = TypeVar("Tree")


def placed_like(new: Tree, old: Tree) -> Tree:
    """Each array of `new`, sharded like the one that it replaces."""

    def place(array: jax.Array, like: jax.Array) -> jax.Array:
        if isinstance(array, jax.core.Tracer) or isinstance(like, jax.core.Tracer):
            sharding = jax.typeof(like).sharding  # a trace shows only Explicit axes
            is_placed = jax.typeof(array).sharding.spec == sharding.spec
            return array if is_placed else jax.sharding.reshard(array, sharding)
        return jax.device_put(array, like.sharding) if getattr(like, "committed", False) else array

    return jax.tree.map(place, new, old)
