"""`policy.wrap`: any Optax optimizer, with its state in a policy's formats."""

import warnings

import jax
import jax.numpy as jnp
import optax

from policies.errors import OffloadWarning, PolicyError
from policies.numerics import is_frozen, unscale
from policies.optimizers import history, host, sharding, step
from policies.optimizers.gradients import Gradients
from policies.optimizers.groups import Groups
from policies.optimizers.kernels import Kernels
from policies.optimizers.leaves import as_float32, is_inexact
from policies.optimizers.loss_scale import LossScale
from policies.optimizers.offload import offloaded
from policies.optimizers.state import PolicyState, state_of
from policies.spec import Spec
from policies.tracing import PyTree, paths


class Wrapped(optax.GradientTransformationExtraArgs):
    """The Optax transformation that `policy.wrap` gives."""

    policy: Spec
    inner: optax.GradientTransformationExtraArgs
    kernels: Kernels
    offload: host.Offload

    def apply(
        self, grads: PyTree, state: PolicyState, params: PyTree, **extra: object
    ) -> tuple[PyTree, PolicyState]:
        """Takes one step, and returns the new `(params, state)`."""
        state = state_of(state, self.policy)
        given = Gradients.checked(grads, self.policy)
        by_name = step.gradients_by_name(given.tree, params)
        params, state, finite = step.take(self.inner, self.kernels, by_name, state, params, extra)
        return params, self.placed(state.counted(finite, given.maxima), params)

    def placed(self, state: PolicyState, params: PyTree) -> PolicyState:
        """`state` where `offload` keeps it. One that was restored to the device moves."""
        return offloaded(state, paths.unbox(params)) if self.offload.optimizer else state


def wrap(
    policy: Spec,
    tx: optax.GradientTransformation,
    seed: int,
    capacity: int,
    kernels: Kernels,
    offload: str = "none",
) -> Wrapped:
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
        if name := next((n for n, w in paths.by_name(params).items() if is_frozen(w)), None):
            raise PolicyError(f"{name!r} is frozen; give the optimizer only the trained weights")
        policy.check_patterns(paths.weight_names(params), storage_only=True)

        def build(params: PyTree) -> PolicyState:
            return wrapped.placed(_init(policy, inner, seed, capacity, params), params)

        placement = None
        if placed := sharding.named_shardings(params):
            kernels.seen = placed
            shapes = jax.eval_shape(build, params)
            placement = sharding.state_shardings(shapes, params, offload=offload)
        if offload != "none":
            host.check((kernels.shardings or placed).values())
        # Compiled, so that the float32 moments never exist.
        state: PolicyState = jax.jit(build, out_shardings=placement)(params)
        if wrapped.offload.optimizer and not host.holds(state):
            message = "offload moves nothing: this optimizer has no state shaped like a parameter"
            warnings.warn(message, OffloadWarning, stacklevel=1)
        return state

    def update(
        updates: PyTree, state: PolicyState, params: PyTree = None, **extra: object
    ) -> tuple[PyTree, PolicyState]:
        if Gradients.needed_by(policy):
            raise PolicyError(
                f"{policy.name} can't go through tx.update and optax.apply_updates; "
                "use policy.value_and_grad and policy.update, or with Linen policies.TrainState"
            )
        new, state = wrapped.apply(updates, state, params, **extra)
        return jax.tree.map(_difference, new, params), state

    wrapped = Wrapped(init, update)
    wrapped.policy, wrapped.inner, wrapped.kernels = policy, inner, kernels
    wrapped.offload = host.Offload.named(offload)
    return wrapped


def check_wrapped(tx: object, policy: Spec | None = None) -> None:
    if not isinstance(tx, Wrapped):
        raise PolicyError("this optimizer isn't under a policy; pass the result of policy.wrap(tx)")
    if policy is not None and tx.policy != policy:
        raise PolicyError(
            f"the optimizer was wrapped by {tx.policy.name}, not {policy.name}; "
            "use one policy for both"
        )


def _init(
    policy: Spec, inner: optax.GradientTransformation, seed: int, capacity: int, params: PyTree
) -> PolicyState:
    state = inner.init(jax.tree.map(as_float32, params))
    # A weakly typed leaf would change its type in the first step, and compile a second one.
    state = jax.tree.map(lambda leaf: jnp.asarray(leaf, jnp.result_type(leaf)), state)
    groups = Groups(params, state)
    stored = [group.stored_under(policy) for group in groups]
    return PolicyState(
        weights=groups.low_words_with(stored),
        inner=groups.inner_with(stored),
        count=jnp.int32(0),
        skipped=jnp.int32(0),
        skipped_in_a_row=jnp.int32(0),
        seed=jnp.asarray(seed % 2**32 if isinstance(seed, int) else seed, jnp.uint32),
        loss_scale=LossScale.initial() if policy.scaling == "loss" else None,
        history=history.empty(policy, capacity),
        policy=policy,
    )


def _difference(new: jax.Array, old: jax.Array) -> jax.Array:
    """The float32 update that `optax.apply_updates` turns into `new`; bfloat16 would often miss."""
    return as_float32(new) - as_float32(old) if is_inexact(old) else jnp.zeros_like(old)
