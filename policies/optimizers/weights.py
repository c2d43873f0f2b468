"""Converts weights and moments between float32 and a policy's formats."""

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
    """Rounds the weights in `params` to the high words that the model holds."""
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
    """Reads the weights as float32, with their low words added in.

    Args:
      model: an NNX model, or a pytree of parameters.
      optimizer: its `Optimizer`, or for a pytree its `PolicyState`.

    Returns:
      For a model, an `nnx.State` of all its parameters, frozen ones too. For a pytree, a tree like
        it.

    Examples:
      >>> import jax.numpy as jnp, optax, policies
      >>> policy, weights = policies.get("collage_plus"), {"w": jnp.array([256.5])}
      >>> params, state = policy.cast(weights), policy.wrap(optax.sgd(0.1)).init(weights)
      >>> params["w"].tolist(), policies.full_precision(params, state)["w"].tolist()
      ([256.0], [256.5])
    """
    state = state_of(optimizer)
    groups = Groups.of(params_of(model, optimizer), state)
    by_name = {g.name: g.layout.weight(g.layout.unpack(g.tensors)) for g in groups.weights}
    if isinstance(model, nnx.Module) and isinstance(optimizer, nnx.Optimizer):
        model = nnx.state(model, nnx.Any(nnx.Param, optimizer.wrt))
    # A copy, since a float32 weight would otherwise be lost when the step donates its buffer.
    return paths.map_weights(lambda n, w: jnp.array(unscale(by_name.get(n, w)), jnp.float32), model)


def optax_state(optimizer: OptimizerOrState) -> PyTree:
    """Reads the wrapped Optax optimizer's own state.

    Args:
      optimizer: an `Optimizer`, or a `PolicyState`.

    Returns:
      The state as Optax would hold it, with its moments decoded to float32.

    Examples:
      >>> import jax.numpy as jnp, optax, policies
      >>> state = policies.get("collage_plus").wrap(optax.adam(1e-3)).init({"w": jnp.ones(2)})
      >>> policies.optax_state(state)[0].nu["w"].dtype.name
      'float32'
    """
    groups = Groups({}, state_of(optimizer).inner)
    return groups.inner_with([group.read() for group in groups])
