"""Gradients as the update takes them."""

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
    """Gradients under a policy whose backward pass `jax.grad` can't stand in for."""

    tree: PyTree
    maxima: Any = None  # this step's `Amax`, under delayed scaling

    @staticmethod
    def needed_by(policy: Spec) -> bool:
        return policy.scaling != "none" or policy.propagates or bool(policy.delayed_recipes)

    @staticmethod
    def checked(grads: PyTree, policy: Spec) -> "Gradients":
        """`grads`, once they are known to come from the right backward pass."""
        if isinstance(grads, Gradients):
            return grads
        if Gradients.needed_by(policy):
            raise PolicyError(
                f"{policy.name} can't take gradients from jax.grad or nnx.grad; "
                "get them from policy.value_and_grad"
            )
        return Gradients(grads)


def gradient_tree(grads: PyTree) -> PyTree:
    """The true gradients from `policy.value_and_grad`, as a float32 tree like the parameters."""
    tree = scaling.unscale(grads.tree if isinstance(grads, Gradients) else grads)
    return jax.tree.map(lambda leaf: widen(leaf) if paths.is_float(leaf) else leaf, tree)


def map_gradients(fn: Callable[..., jax.Array], grads: PyTree, *more: PyTree) -> Any:
    """`jax.tree.map` over true float32 gradients, giving what `update` takes.

    Mapping over the gradients themselves would add or average their scales as well.
    """
    tree = jax.tree.map(fn, *map(gradient_tree, (grads, *more)))
    if not isinstance(grads, Gradients):
        return tree
    maxima = jax.tree.map(lambda *xs: jnp.stack(xs).max(0), *(g.maxima for g in (grads, *more)))
    return Gradients(tree, maxima)
