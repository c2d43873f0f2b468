"""The gradients that `policy.value_and_grad` returns, and ways to read and change them."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax import struct

from policies import scaling
from policies.errors import PolicyError
from policies.numerics import widen
from policies.spec import Spec
from policies.tracing import PyTree, paths


class Gradients(struct.PyTreeNode):
    """Marks gradients as coming from `policy.value_and_grad`, where `jax.grad` would be wrong."""

    tree: PyTree
    maxima: Any = None  # this step's `Amax`, under delayed scaling

    @staticmethod
    def needed_by(policy: Spec) -> bool:
        return policy.scaling != "none" or policy.propagates or bool(policy.delayed_recipes)

    @staticmethod
    def checked(grads: PyTree, policy: Spec) -> "Gradients":
        """`grads` as `Gradients`. Raises if they are bare and the policy needs its own pass."""
        if isinstance(grads, Gradients):
            return grads
        if Gradients.needed_by(policy):
            raise PolicyError(
                f"{policy.name} can't take gradients from jax.grad or nnx.grad; "
                "get them from policy.value_and_grad"
            )
        return Gradients(grads)


def gradient_tree(grads: PyTree) -> PyTree:
    """Converts gradients to plain float32 arrays, for logging or inspection.

    Args:
      grads: the gradients from `policy.value_and_grad`.

    Returns:
      A tree like the parameters, with any scales multiplied in.

    Examples:
      >>> import jax.numpy as jnp, optax, policies
      >>> policy, params = policies.get("mixed_fp16"), {"w": jnp.array([0.25])}
      >>> state = policy.wrap(optax.sgd(0.1)).init(params)
      >>> _, grads = policy.value_and_grad(lambda p: jnp.sum(p["w"] ** 2))(params, state)
      >>> policies.gradient_tree(grads)["w"].tolist()
      [0.5]
    """
    tree = scaling.unscale(grads.tree if isinstance(grads, Gradients) else grads)
    return jax.tree.map(lambda leaf: widen(leaf) if paths.is_float(leaf) else leaf, tree)


def map_gradients(fn: Callable[..., jax.Array], grads: PyTree, *more: PyTree) -> Any:
    """Maps a function over the float32 values of gradients.

    Use it in place of `jax.tree.map`, which would apply `fn` to the gradients' scales as well.

    Args:
      fn: takes one float32 array from each tree of gradients.
      grads: the gradients from `policy.value_and_grad`.
      *more: more gradients of the same parameters.

    Returns:
      The new gradients, in the form that `update` takes.

    Examples:
      >>> import jax.numpy as jnp, policies
      >>> first, second = {"w": jnp.bfloat16(256)}, {"w": jnp.bfloat16(1)}
      >>> float(policies.map_gradients(jnp.add, first, second)["w"])
      257.0
    """
    tree = jax.tree.map(fn, *map(gradient_tree, (grads, *more)))
    if not isinstance(grads, Gradients):
        return tree
    maxima = jax.tree.map(lambda *xs: jnp.stack(xs).max(0), *(g.maxima for g in (grads, *more)))
    return Gradients(tree, maxima)
