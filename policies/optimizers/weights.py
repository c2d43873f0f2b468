"""Weights in their formats: the high word in the model, the rest in the optimizer's state."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from policies import storage
from policies.errors import PolicyError
from policies.numerics import unscale
from policies.optimizers.groups import Groups
from policies.optimizers.state import OptimizerOrState, params_of, state_of
from policies.spec import Spec
from policies.tracing import ModelOrParams, PyTree, paths


def cast(policy: Spec, params: PyTree) -> PyTree:
    """The words of `params` that the model holds."""
    if isinstance(params, nnx.Module):
        raise PolicyError("cast takes a pytree of parameters; for an NNX model use policy.apply")
    policy.check_patterns(paths.weight_names(params), storage_only=True)

    def held(name: str, weight: Any) -> Any:
        return _held(storage.get(policy.at(name).formats.weights), unscale(weight))

    return paths.map_weights(held, params)


@functools.partial(jax.jit, static_argnums=0)  # so that the low words are never made
def _held(format: storage.Format, weight: jax.Array) -> Any:
    return format.store(weight).held()


def full_precision(model: ModelOrParams, optimizer: OptimizerOrState) -> PyTree:
    """The weights as float32, low words included.

    Takes `(model, optimizer)` and gives an `nnx.State` of all parameters, frozen ones too;
    or takes `(params, state)` and gives a tree like `params`.
    """
    state = state_of(optimizer)
    groups = Groups.of(params_of(model, optimizer), state)
    by_name = {g.name: g.layout.weight(g.layout.unpack(g.tensors)) for g in groups.weights}
    if isinstance(model, nnx.Module) and isinstance(optimizer, nnx.Optimizer):
        model = nnx.state(model, nnx.Any(nnx.Param, optimizer.wrt))
    # A copy, since a float32 weight would otherwise be lost when the step donates its buffer.
    return paths.map_weights(lambda n, w: jnp.array(unscale(by_name.get(n, w)), jnp.float32), model)


def optax_state(optimizer: OptimizerOrState) -> PyTree:
    """The wrapped optimizer's own state, with its moments as float32."""
    groups = Groups({}, state_of(optimizer).inner)
    return groups.inner_with([group.read() for group in groups])
