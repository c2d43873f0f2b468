"""Moves a frozen weight without widening it. Its codes and its scales both have its axes."""

import math
from typing import Any

import jax

from policies.numerics import FrozenArray, is_frozen
from policies.tracing import Equation, interpreter, primitives


def apply(eqn: Equation, held: Any) -> Any:
    """A view of a `FrozenArray` or a bfloat16 array; None if it needs the weight's values."""
    name, params = eqn.primitive.name, eqn.params
    if not is_frozen(held):
        return interpreter.bind(eqn, [held])[0] if name in primitives.MOVEMENT else None
    if name == "transpose":
        return held.transposed(params["permutation"])
    axis = held.axis % held.ndim
    if name == "slice":
        strides = params["strides"] or [1] * held.ndim
        cuts = list(map(slice, params["start_indices"], params["limit_indices"], strides))
        if cuts[axis] != slice(0, held.length, 1):
            return None
        return jax.tree.map(lambda array: array[*cuts[:axis], :, *cuts[axis + 1 :]], held)
    if name == "sharding_constraint" and hasattr(sharding := params["sharding"], "spec"):
        # A constraint changes no shape, so an array that it can't split evenly may go without it.
        ways = _ways(held, sharding.mesh, sharding.spec)
        return jax.tree.map(
            lambda x: x if x.shape[axis] % ways else interpreter.bind(eqn, [x])[0], held
        )
    if not _keeps_blocks(eqn, held, axis):
        return None
    moved = jax.tree.map(lambda array: interpreter.bind(eqn, [array])[0], held)
    return sized(moved, eqn.outvars[0].aval)


def sized(held: Any, aval: Any) -> Any:
    """`held`, whose blocks have been split among devices or gathered, with the shape of `aval`."""
    return held.replace(length=aval.shape[held.axis]) if is_frozen(held) else held


def divides(held: Any, mesh: Any, spec: jax.P) -> bool:
    """Whether `spec` gives each device whole blocks."""
    if not is_frozen(held):
        return True
    data, *scales = jax.tree.leaves(held)
    if any(jax.typeof(x).sharding.spec != jax.typeof(data).sharding.spec for x in scales):
        return False
    ways = _ways(held, mesh, spec)
    return ways == 1 or not (_is_padded(held) or any(x.shape[held.axis] % ways for x in scales))


def _ways(held: FrozenArray, mesh: Any, spec: jax.P) -> int:
    """How many devices `spec` splits the blocks' axis among."""
    names = [*spec, *[None] * held.ndim][held.axis % held.ndim]
    names = () if names is jax.P.UNCONSTRAINED else jax.tree.leaves(names)
    return math.prod(mesh.shape[name] for name in names)


def _keeps_blocks(eqn: Equation, held: FrozenArray, axis: int) -> bool:
    """Whether `eqn` can run as it is on the codes and on the scales."""
    name, params = eqn.primitive.name, eqn.params
    if name in primitives.SHARDINGS:
        sharding = params.get("dst_sharding")
        return hasattr(sharding, "spec") and divides(held, sharding.mesh, sharding.spec)
    if name in primitives.ALL_GATHERS:
        return params["tiled"] and (params["all_gather_dimension"] != axis or not _is_padded(held))
    if name == "squeeze":
        return all(dimension < axis for dimension in params["dimensions"])
    return name in primitives.MARKERS


def _is_padded(held: FrozenArray) -> bool:
    return bool(held.data.shape[held.axis] * (2 if held.is_packed else 1) != held.length)
