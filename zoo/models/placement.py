"""Sharding of activations, on the mesh that a trainer traces a model for, if there is one."""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.sharding import Mesh, NamedSharding

from zoo.runtime.meshes import BATCH

# The mesh axes that each logical axis of a parameter or an activation is split over. The others are
# never split. Within an array, the first axis that asks for a mesh axis gets it: so an activation's
# `embed` stays whole, since its `batch` has taken `fsdp`. And `expert` splits the experts' weights
# by expert, and all other weights as `fsdp` does.
RULES = {
    "batch": BATCH,
    "embed": ("fsdp", "expert"),
    "experts": ("expert",),
    "heads": ("tensor",),
    "mlp": ("tensor",),
    "vocabulary": ("tensor",),
    # A model from outside the zoo may name the mesh's axes themselves.
    "fsdp": ("fsdp",),
    "tensor": ("tensor",),
}


def mesh_axes(axes: Sequence[Any]) -> list[tuple[str, ...]]:
    """For each of an array's logical `axes`, the mesh axes that it is split over."""
    found: list[tuple[str, ...]] = []
    for axis in axes:
        taken = {name for names in found for name in names}
        found.append(tuple(name for name in RULES.get(axis, ()) if name not in taken))
    return found


@dataclasses.dataclass(frozen=True)
class Placement:
    mesh: Mesh

    @property
    def device(self) -> Any:
        return self.mesh.devices.flat[0]

    def ways(self, axis: str) -> int:
        """How many parts a logical axis is split into."""
        return self.devices_along(RULES.get(axis, ()))

    def devices_along(self, names: Sequence[str]) -> int:
        return math.prod(self.mesh.shape[name] for name in names)

    def spec(self, shape: tuple[int, ...], *axes: str) -> jax.P:
        """An axis whose length the mesh doesn't divide stays whole."""
        return jax.P(
            *(
                names if names and length % self.devices_along(names) == 0 else None
                for length, names in zip(shape, mesh_axes(axes), strict=True)
            )
        )


# `with current(placement)` sets it, and JAX makes it part of `jit`'s cache key.
current = jax.make_user_context(None)


def on_mesh(fn: Callable[..., Any], mesh: Mesh) -> Callable[..., Any]:
    """Wraps `fn`, so that a model in it is traced with `mesh` as its current placement."""
    placement = Placement(mesh)

    @functools.wraps(fn)
    def placed(*args: Any) -> Any:
        with current(placement):
            return fn(*args)

    return placed


def constrain(x: jax.Array, *axes: str) -> jax.Array:
    """Pins the sharding of an activation and its gradient, so that XLA moves weights instead."""
    placement = current.value
    if placement is None or placement.mesh.size == 1:
        return x
    sharding = NamedSharding(placement.mesh, placement.spec(x.shape, *axes))
    return jax.lax.with_sharding_constraint(x, sharding)
