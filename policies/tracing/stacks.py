"""Stacked parameters: those of scanned layers, with a leading axis of layers."""

from collections.abc import Sequence
from typing import Any

import jax
from flax import nnx
from jax import lax

from policies.errors import PolicyError
from policies.tracing import depths, paths
from policies.tracing.paths import ModelOrParams

LAYER_AXIS = "layers"


def layer_of(stack: jax.Array, layer: jax.Array) -> jax.Array:
    return lax.dynamic_slice_in_dim(stack, layer, 1)


def with_layer(stack: jax.Array, layer: jax.Array, new: jax.Array) -> jax.Array:
    return lax.dynamic_update_slice_in_dim(stack, new, layer, 0)


def cut(model: Any, patterns: Sequence[str]) -> Any:
    """`model`, or a copy in which each depth that `patterns` name selects whole stacks.

    A module offers this through a method `cut_stacks(patterns, path)`, which cuts its `blocks` in
    place.
    """
    patterns = list(filter(depths.DEPTH.search, patterns))
    if not (patterns and isinstance(model, nnx.Module)):
        return model
    model = nnx.clone(model, graph=True)
    for path, node in list(nnx.iter_graph(model, graph=True)):
        if isinstance(node, nnx.Module) and hasattr(node, "cut_stacks"):
            node.cut_stacks(patterns, "/".join(map(str, path)))
    return model


def cuttable(model: Any) -> list[str]:
    """The paths of the stacks that `cut` can cut."""
    nodes = nnx.iter_graph(model, graph=True) if isinstance(model, nnx.Module) else []
    owners = (path for path, x in nodes if isinstance(x, nnx.Module) and hasattr(x, "cut_stacks"))
    return ["/".join(map(str, (*path, "blocks"))) for path in owners]


def find(model: ModelOrParams, names: list[str], patterns: Sequence[str] = ()) -> dict[str, str]:
    """For each stacked weight, the path of its stack: the outermost module that is all stacked."""
    found = set()
    for pattern in patterns:
        matched = [name for name in names if paths.matches(pattern, name)]
        if not matched:
            raise PolicyError(f"stacked={pattern!r} matches none of {', '.join(names[:12])}")
        found.update(matched)
    if isinstance(model, nnx.Module):
        for path, variable in nnx.to_flat_state(nnx.state(model, nnx.Param)):
            axes = variable.get_metadata().get("out_sharding")
            if isinstance(axes, tuple) and axes[:1] == (LAYER_AXIS,):
                found.add("/".join(map(str, path)))

    def stack_of(name: str) -> str:
        parts = name.split("/")
        prefixes = ("/".join(parts[:length]) for length in range(1, len(parts) + 1))
        return next(
            prefix
            for prefix in prefixes
            if all(other in found for other in names if f"{other}/".startswith(f"{prefix}/"))
        )

    return {name: stack_of(name) for name in found & set(names)}
