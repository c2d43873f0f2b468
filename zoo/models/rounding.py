"""A model as it is served: which policy says so, and its weights once they are rounded."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

import policies
from policies.extend import binding_of, routers, serving, unknown
from zoo.errors import UserError
from zoo.models import lazy

NONE = "none"  # In place of a format, it stands for the unrounded weights.
CHOICES = (*serving.FORMATS, NONE)


def with_format(policy: policies.Policy, name: str) -> policies.Policy:
    """`policy` with the format `name`, or with no format at all; or as it is, if that is empty."""
    if name not in ("", *CHOICES):
        raise UserError(unknown("serving", name, CHOICES))
    if name == NONE:
        return policy.without_serving
    return policy.replace(serving=name) if name else policy


def served_like(policy: policies.Policy, other: policies.Policy) -> policies.Policy:
    """`policy`, with the served formats of `other` and of its overrides."""
    own, naming = policy.without_serving, (o for o in other.overrides if o.serving != "inherit")
    overrides = [policies.Override(each.pattern, serving=each.serving) for each in naming]
    return own.replace(serving=other.serving, overrides=[*own.overrides, *overrides])


def rounded_once(model: Any) -> Any:
    """A copy of `model` that holds what its policy's `serving` would round at every call.

    The copy has those weights in the compute dtype, and shares the others. A model that isn't
    served is returned as it is.
    """
    policy = binding_of(model).policy
    if not (isinstance(policy, policies.Policy) and policy.serves):
        return model
    found = policy.served_weights(lambda each: each(np.zeros((1, 1), np.int32)), model)
    model = nnx.clone(model)
    nodes = {"/".join(map(str, path)): node for path, node in nnx.iter_graph(model)}
    for name, weight in found.items():
        dtype = routers.settings(policy, name).compute_dtype
        nodes[name].set_raw_value(_by_layer(weight, nodes[name].get_raw_value(), dtype))
        if weight.merged:
            nodes[name.rpartition("/")[0]].lora = None
    # `apply` itself would copy every array, and cast it to the parameters' dtype.
    graphdef = nnx.graphdef(nnx.eval_shape(policy.without_serving.apply, model))
    return nnx.merge(graphdef, nnx.state(model))


def _by_layer(weight: policies.ServedWeight, held: Any, dtype: str) -> jax.Array:
    """The served value, on the devices that `held` is on. No stack is ever held in float32."""
    data = max(jax.tree.leaves(held), key=jnp.size)
    sharding = data.sharding if data.committed else None
    like = jax.ShapeDtypeStruct(held.shape, dtype, sharding=sharding)
    parts = lazy.Lazy(like, lazy.as_lazy(weight).read)
    return lazy.fill(lazy.allocate(like), parts, policies.ServedWeight.value)
