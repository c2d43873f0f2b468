"""Finds the moments in an Optax state, and stores them in a policy's formats."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp

from policies import paths, storage
from policies.optimizers import packing
from policies.paths import PyTree

if TYPE_CHECKING:
    from policies.policy import Policy

_ADAM = {"mu": "first_moment", "nu": "second_moment"}

# By class name, since Optax doesn't export them all. Whatever isn't here stays float32: gradient
# sums, averages of weights and factored statistics need the precision, or are small.
_ROLES = {
    "ScaleByAdamState": _ADAM,
    "ScaleByAmsgradState": _ADAM,
    "ScaleByBeliefState": _ADAM,
    "ScaleByRmsState": {"nu": "second_moment"},
    "ScaleByRmsWithCountState": {"nu": "second_moment"},
    "ScaleByLionState": {"mu": "first_moment"},
    "MuonState": {"mu": "first_moment"},
    "TraceState": {"trace": "first_moment"},
}


def map_moments(fn: Callable[[str, PyTree], PyTree], state: PyTree) -> PyTree:
    """`state` with each recognised tree of moments replaced by `fn(role, tree)`."""

    def visit(node: Any) -> Any:
        roles = _roles(node)
        if not roles:
            return node
        return node._replace(**{f: fn(role, getattr(node, f)) for f, role in roles.items()})

    return jax.tree.map(visit, state, is_leaf=lambda node: bool(_roles(node)))


def store(policy: "Policy", state: PyTree) -> PyTree:
    """A fresh float32 Optax `state`, with its moments in the policy's formats."""

    def store_tree(role: str, tree: PyTree, is_alone: bool) -> PyTree:
        def store_leaf(path: Sequence[Any], moment: jax.Array) -> Any:
            if not paths.is_float(moment):
                return moment
            name = getattr(policy.at(paths.name_of(path)).formats, role)
            format = storage.get(packing.ALONE.get(name, name) if is_alone else name)
            # XLA would work out a constant's scales while compiling, for minutes in a large model.
            return format.store(moment + jax.lax.optimization_barrier(jnp.float32(0)))

        return jax.tree.map_with_path(store_leaf, tree)

    def visit(node: Any) -> Any:
        roles = _roles(node)
        trees = {f: store_tree(r, getattr(node, f), len(roles) == 1) for f, r in roles.items()}
        return node._replace(**trees) if roles else node

    # A weakly typed leaf would change its type in the first step, and compile a second one.
    state = jax.tree.map(lambda leaf: jnp.asarray(leaf, jnp.result_type(leaf)), state)
    return jax.tree.map(visit, state, is_leaf=lambda node: bool(_roles(node)))


def _roles(node: Any) -> dict[str, str]:
    kind = type(node)
    return _ROLES.get(kind.__name__, {}) if kind.__module__.startswith("optax") else {}
