"""`policy.freeze`: which format each weight that isn't trained is held in."""

from collections.abc import Collection
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from policies.errors import PolicyError
from policies.numerics import frozen_array, is_frozen, unscale
from policies.spec import Spec, routers
from policies.tracing import PyTree, paths

# Quantizing these costs much quality for few bytes, so it takes an override that names them.
_SENSITIVE = ("*embed*", "head", "lm_head")
# These are vectors, even though a stack of them has two axes.
_VECTORS = ("bias", "scale", "*norm*")


def freeze(policy: Spec, params: PyTree) -> PyTree:
    if isinstance(params, nnx.Module):
        raise PolicyError(
            "freeze takes a pytree of parameters; for an NNX model use prepare's wrt="
        )
    return _frozen(policy, params, routers.find(paths.weights(params)))


def freeze_others(policy: Spec, model: nnx.Module, wrt: nnx.filterlib.Filter) -> None:
    """Freezes the parameters outside `wrt`, and widens any in it that were frozen, in place."""
    routing = routers.find(paths.weights(nnx.state(model, nnx.Param)))
    others = nnx.state(model, nnx.All(nnx.Param, nnx.Not(wrt)))
    nnx.update(model, _frozen(policy, others, routing))
    nnx.update(model, paths.map_weights(lambda _, w: _widened(w), nnx.state(model, wrt)))


def _frozen(policy: Spec, params: PyTree, routing: Collection[str]) -> PyTree:
    nodes = jax.tree.leaves_with_path(params, is_leaf=paths.is_variable)
    marked = {
        paths.name_of(path)
        for path, node in nodes
        if paths.is_variable(node) and not node.get_metadata().get("quantize", True)
    }
    named = [override.pattern for override in policy.overrides if override.frozen != "inherit"]

    def held(name: str, weight: Any) -> Any:
        format = routers.settings(policy, name, routing).frozen
        if format is None or frozen_array.is_published(weight):
            return weight
        is_named = any(paths.matches(pattern, name) for pattern in named)
        spared = _VECTORS if is_named else (*_VECTORS, *_SENSITIVE)
        is_spared = name in marked or any(paths.matches(pattern, name) for pattern in spared)
        is_matrix = len(weight.shape) > 1 and min(weight.shape) > 0
        inputs = -1 if name.endswith("embedding") else -2
        return _held(weight, format if is_matrix and not is_spared else "bfloat16", inputs)

    return paths.map_weights(held, params)


def _held(weight: Any, format: str, inputs: int) -> Any:
    if is_frozen(weight) and weight.held_as == format:
        return weight
    value = _widened(unscale(weight))
    return jnp.asarray(value, format) if format == "bfloat16" else _quantize(value, format, inputs)


def _widened(weight: Any) -> Any:
    return weight[...] if is_frozen(weight) else weight


_quantize = jax.jit(frozen_array.quantize, static_argnums=(1, 2))
