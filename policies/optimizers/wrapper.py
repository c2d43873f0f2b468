"""`policy.wrap`: any Optax optimizer, with its state in a policy's formats."""

import functools
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import optax

from policies import paths
from policies.errors import PolicyError
from policies.gradients import Gradients
from policies.optimizers import collage, history, moments, packing, sharding, weights
from policies.optimizers.loss_scale import LossScale
from policies.optimizers.state import PolicyState, state_of
from policies.optimizers.step import Step, as_float32, in_fusing_order, is_inexact, take
from policies.paths import PyTree
from policies.scaled_array import unscale

if TYPE_CHECKING:
    from policies.policy import Policy


class Wrapped(optax.GradientTransformationExtraArgs):
    """The Optax transformation that `policy.wrap` gives."""

    policy: "Policy"
    inner: optax.GradientTransformationExtraArgs

    def step(self, grads: PyTree, state: PolicyState, params: PyTree, **extra: Any) -> Step:
        """What one update would do."""
        return take(self.inner, grads, state_of(state, self.policy), params, extra)

    def apply(
        self, grads: PyTree, state: PolicyState, params: PyTree, **extra: Any
    ) -> tuple[PyTree, PolicyState]:
        """`step`, for a caller that keeps the result."""
        return in_fusing_order(*self.step(grads, state, params, **extra)[:2])


def wrap(policy: "Policy", tx: optax.GradientTransformation, seed: int, capacity: int) -> Wrapped:
    if isinstance(tx, Wrapped):
        raise PolicyError(f"this optimizer is already under {tx.policy.name}; pass the plain one")
    if not (hasattr(tx, "init") and hasattr(tx, "update")):
        raise PolicyError(f"expected an Optax optimizer such as optax.adamw(3e-4), not {tx!r}")
    if isinstance(tx, optax.MultiSteps):
        tx = optax.GradientTransformationExtraArgs(tx.init, tx.update)
    inner = optax.with_extra_args_support(tx)

    def init(params: PyTree) -> PolicyState:
        # State left in a Variable would inherit sharding names that don't fit its shape.
        params = unscale(paths.unbox(params))
        policy.check_patterns(paths.weight_names(params), storage_only=True)
        build = functools.partial(_init, policy, inner, seed, capacity)
        placement = None
        if sharding.named_shardings(params):
            placement = sharding.state_shardings(jax.eval_shape(build, params), params)
        # Compiled, so that the float32 moments never exist.
        return jax.jit(build, out_shardings=placement)(params)

    def update(
        updates: PyTree, state: PolicyState, params: PyTree = None, **extra: Any
    ) -> tuple[PyTree, PolicyState]:
        if Gradients.needed_by(policy):
            raise PolicyError(
                f"{policy.name} can't go through tx.update and optax.apply_updates; "
                "use policy.value_and_grad and policy.update"
            )
        step = wrapped.step(updates, state, params, **extra)
        return jax.tree.map(_difference, step.params, params), step.state

    wrapped = Wrapped(init, update)
    wrapped.policy, wrapped.inner = policy, inner
    return wrapped


def check_wrapped(tx: object, policy: "Policy") -> None:
    if not isinstance(tx, Wrapped):
        raise PolicyError("this optimizer isn't under a policy; pass the result of policy.wrap(tx)")
    if tx.policy != policy:
        raise PolicyError(
            f"the optimizer was wrapped by {tx.policy.name}, not {policy.name}; "
            "use one policy for both"
        )


def _init(
    policy: "Policy", inner: optax.GradientTransformation, seed: int, capacity: int, params: PyTree
) -> PolicyState:
    state = inner.init(jax.tree.map(as_float32, params))
    for name in collage.low_words(state):
        if set(vars(policy.at(name).formats).values()) != {"bfloat16"}:
            raise PolicyError(
                f"collage_adamw keeps its own pairs and can't run under {policy.name}; "
                "use the bf16 preset with it, or optax.adamw with this policy"
            )
    state = moments.store(policy, state)
    remainders, state = packing.pack(
        weights.remainders(policy, params, packing.hosts(state)), state
    )
    return PolicyState(
        weights=remainders,
        inner=state,
        count=jnp.int32(0),
        skipped=jnp.int32(0),
        skipped_in_a_row=jnp.int32(0),
        seed=jnp.asarray(seed % 2**32 if isinstance(seed, int) else seed, jnp.uint32),
        loss_scale=LossScale.initial() if policy.scaling == "loss" else None,
        history=history.empty(policy, capacity),
        policy=policy,
    )


def _difference(new: jax.Array, old: jax.Array) -> jax.Array:
    """An update that `optax.apply_updates` turns into `new`. In bfloat16 it would often miss."""
    return as_float32(new) - as_float32(old) if is_inexact(old) else jnp.zeros_like(old)
