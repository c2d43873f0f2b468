"""Sharding of activations, on the mesh that a trainer traces a model for, if there is one."""

import dataclasses
import math
from typing import Any

import jax
from jax.sharding import Mesh, NamedSharding

from zoo.runtime.meshes import BATCH

# The mesh axes that each logical axis of an activation is split over. The others are never split.
RULES = {"batch": BATCH, "heads": ("tensor",), "mlp": ("tensor",), "vocabulary": ("tensor",)}


@dataclasses.dataclass(frozen=True)
class Placement:
    mesh: Mesh
    may_loop: bool = True  # whether one large matmul may become a loop over its parts

    @property
    def device(self) -> Any:
        return self.mesh.devices.flat[0]

    def ways(self, axis: str) -> int:
        """How many parts a logical axis is split into."""
        return math.prod(self.mesh.shape[name] for name in RULES.get(axis, ()))

    def spec(self, shape: tuple[int, ...], *axes: str) -> jax.P:
        pairs = zip(shape, axes, strict=True)
        return jax.P(*(None if n % self.ways(axis) else RULES.get(axis) for n, axis in pairs))


# `with current(placement)` sets it, and JAX makes it part of `jit`'s cache key.
current = jax.make_user_context(None)


def constrain(x: jax.Array, *axes: str) -> jax.Array:
    """Pins the sharding of an activation and its gradient, so that XLA moves weights instead."""
    placement = current.value
    if placement is None or placement.mesh.size == 1:
        return x
    sharding = NamedSharding(placement.mesh, placement.spec(x.shape, *axes))
    return jax.lax.with_sharding_constraint(x, sharding)
