"""`policy.value_and_grad`: the backward pass, with loss scaling and accumulation."""

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
from flax import nnx, struct

from policies import calls, paths
from policies.errors import PolicyError
from policies.microbatches import accumulate
from policies.optimizers.state import state_of
from policies.paths import PyTree

if TYPE_CHECKING:
    from policies.policy import Policy


class Gradients(struct.PyTreeNode):
    """Gradients under a policy whose backward pass `jax.grad` can't stand in for."""

    tree: PyTree

    @staticmethod
    def needed_by(policy: "Policy") -> bool:
        return policy.scaling != "none"

    @staticmethod
    def open(grads: Any, policy: "Policy") -> PyTree:
        """The tree of gradients, once it is known to come from the right backward pass."""
        if isinstance(grads, Gradients):
            return grads.tree
        if Gradients.needed_by(policy):
            raise PolicyError(
                f"{policy.name} can't take gradients from jax.grad or nnx.grad; "
                "get them from policy.value_and_grad"
            )
        return grads


def value_and_grad(
    policy: "Policy",
    loss_fn: Callable[..., Any],
    has_aux: bool,
    microbatches: int,
    weight_fn: Callable[..., Any] | None,
) -> Callable[..., Any]:
    if not isinstance(microbatches, int) or microbatches < 1:
        raise PolicyError(f"microbatches must be a whole number from 1, not {microbatches!r}")
    forward = policy.transform(loss_fn)

    @functools.wraps(loss_fn)
    def loss_and_grads(model: Any, optimizer: Any, /, *args: Any, **kwargs: Any) -> Any:
        loss_scale = state_of(optimizer, policy).loss_scale
        is_nnx = isinstance(model, nnx.Module) and isinstance(optimizer, nnx.Optimizer)
        params = nnx.state(model, optimizer.wrt) if is_nnx else model
        call = calls.Call((model if is_nnx else None, *args), kwargs)
        batch_length = len(jax.tree.leaves((model if is_nnx else None, args), calls.is_object))
        batch, whole = call.arrays[:batch_length], call.arrays[batch_length:]

        def objective(params: PyTree, state: Any, batch: list[Any]) -> Any:
            objects, (copy, *rest), keywords = call.rebuild(call.params, state, batch + whole)
            if is_nnx:
                nnx.update(copy, params)
            output = forward(copy if is_nnx else params, *rest, **keywords)
            loss, aux = _loss_and_aux(output, has_aux)
            scaled = loss if loss_scale is None else loss * loss_scale.scale
            return scaled, (loss, aux, calls.changed_state(objects, state))

        def differentiate(state: Any, batch: list[Any]) -> Any:
            backward = jax.grad(objective, has_aux=True, allow_int=True)
            grads, (loss, aux, changes) = backward(params, state, batch)
            if microbatches > 1:
                changes = _overwrite(state, changes)
            return loss, aux, grads, changes

        def weigh(batch: list[Any]) -> Any:
            _, (_, *rest), _ = call.rebuild(call.params, call.state, batch + whole)
            return 1 if weight_fn is None else weight_fn(*rest)

        if microbatches == 1:
            loss, aux, grads, changes = differentiate(call.state, batch)
        else:
            loss, aux, grads, changes = accumulate(
                differentiate, weigh, params, call.state, batch, microbatches
            )
        call.commit(changes)
        if loss_scale is not None:
            grads = jax.tree.map(lambda g: g / loss_scale.scale if paths.is_float(g) else g, grads)
        if Gradients.needed_by(policy):
            grads = Gradients(grads)
        return ((loss, aux) if has_aux else loss), grads

    return loss_and_grads


def _loss_and_aux(output: Any, has_aux: bool) -> tuple[jax.Array, Any]:
    if has_aux and not (isinstance(output, tuple | list) and len(output) == 2):
        raise PolicyError("with has_aux=True the loss function must return (loss, aux)")
    loss, aux = output if has_aux else (output, None)
    if not paths.is_float(loss) or loss.shape != ():
        found = jax.typeof(loss) if paths.is_array(loss) else type(loss).__name__
        raise PolicyError(
            f"the loss must be one floating-point number, not {found}; "
            "take a mean, or pass has_aux=True to return more"
        )
    return loss.astype(jnp.float32), aux


def _overwrite(state: nnx.State[Any, Any], changes: nnx.State[Any, Any]) -> nnx.State[Any, Any]:
    """`state` with its new values. A loop's carry has no room for variables made on the way."""
    new = dict(nnx.to_flat_state(changes))
    return nnx.from_flat_state((path, new.get(path, old)) for path, old in nnx.to_flat_state(state))
