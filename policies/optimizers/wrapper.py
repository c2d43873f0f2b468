"""Runs any Optax optimizer in float32 on state that is stored narrow.

Every array is widened, updated and narrowed again inside one elementwise pass, so no float32 copy
of a weight or a moment reaches memory.
"""

import functools
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from policies import paths
from policies.errors import PolicyError
from policies.gradients import Gradients
from policies.optimizers import collage, history, moments, sharding, weights
from policies.optimizers.loss_scale import LossScale
from policies.optimizers.state import PolicyState, state_of
from policies.paths import PyTree
from policies.rounding import widen
from policies.scaled_array import unscale
from policies.storage import is_stored
from policies.storage.noise import random_bits

if TYPE_CHECKING:
    from policies.policy import Policy


class Step(NamedTuple):
    """One step's outcome. `intended` is the float32 update before any rounding."""

    params: PyTree
    state: PolicyState
    intended: PyTree


class Wrapped(optax.GradientTransformationExtraArgs):
    """The Optax transformation that `policy.wrap` gives."""

    policy: "Policy"
    inner: optax.GradientTransformationExtraArgs

    def step(self, grads: PyTree, state: PolicyState, params: PyTree, **extra: Any) -> Step:
        """What one update would do."""
        return _step(self.inner, grads, state_of(state, self.policy), params, extra)

    def apply(
        self, grads: PyTree, state: PolicyState, params: PyTree, **extra: Any
    ) -> tuple[PyTree, PolicyState]:
        """`step`, for a caller that keeps the result."""
        params, state, _ = self.step(grads, state, params, **extra)
        # TPU compilers fuse a pair's two words only if they meet the high one first. The barrier
        # sees to that, in whichever order the caller returns them.
        params, rest = jax.lax.optimization_barrier((params, state.weights))
        return params, state.replace(weights=rest)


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
    state = inner.init(jax.tree.map(_as_float32, params))
    for name in collage.low_words(state):
        if set(vars(policy.at(name).formats).values()) != {"bfloat16"}:
            raise PolicyError(
                f"collage_adamw keeps its own pairs and can't run under {policy.name}; "
                "use the bf16 preset with it, or optax.adamw with this policy"
            )
    return PolicyState(
        weights=weights.remainders(policy, params),
        inner=moments.store(policy, state),
        count=jnp.int32(0),
        skipped=jnp.int32(0),
        skipped_in_a_row=jnp.int32(0),
        seed=jnp.asarray(seed % 2**32 if isinstance(seed, int) else seed, jnp.uint32),
        loss_scale=LossScale.initial() if policy.scaling == "loss" else None,
        history=history.empty(policy, capacity),
        policy=policy,
    )


def _step(
    inner: optax.GradientTransformationExtraArgs,
    grads: PyTree,
    state: PolicyState,
    boxed_params: PyTree,
    extra: dict[str, Any],
) -> Step:
    params = paths.unbox(boxed_params)
    stored = weights.join(params, state)
    old = jax.tree.map(_as_float32, weights.read(stored))
    given = Gradients.checked(grads, state.policy)
    grads = jax.tree.map(_as_float32, unscale(paths.unbox(given.tree)))
    if paths.by_name(grads).keys() != paths.by_name(old).keys():
        raise PolicyError(
            "the gradients and the parameters are different trees; "
            "differentiate the variables that the optimizer trains"
        )
    # The sum that clipping by the global norm takes too, so one read of the gradient serves both.
    finite = jnp.isfinite(optax.tree.norm(grads, squared=True))

    own_pairs = collage.low_words(state.inner)
    seen = paths.map_weights(lambda n, w: w.astype(jnp.bfloat16) if n in own_pairs else w, old)
    run = functools.partial(
        inner.update, grads, weights.read(state.inner), seen, **paths.unbox(extra)
    )
    updates, new_inner = run()
    intended = run(collage_intended=True)[0] if own_pairs else updates

    def write(path: Sequence[Any], before: Any, value: jax.Array) -> Any:
        if not is_stored(before):
            return jnp.where(finite, value, before).astype(before.dtype)
        noise = random_bits(state.seed, state.count, paths.name_of(path), value.shape)
        return before.write(value.astype(jnp.float32), noise, ~finite)

    def moved(path: Sequence[Any], before: Any, weight: jax.Array, update: jax.Array) -> jax.Array:
        if is_stored(before) or (
            _is_inexact(before) and not paths.is_collection(paths.name_of(path))
        ):
            return weight + update
        return before

    new = jax.tree.map_with_path(moved, stored, old, updates, is_leaf=is_stored)
    stored, new_inner = jax.tree.map_with_path(
        write, (stored, state.inner), (new, new_inner), is_leaf=is_stored
    )
    words = jax.tree.map(lambda x: x.held() if is_stored(x) else x, stored, is_leaf=is_stored)
    state = state.replace(
        weights=jax.tree.map(
            lambda x: x.rest() if is_stored(x) else None, stored, is_leaf=is_stored
        ),
        inner=new_inner,
        count=state.count + finite,
        skipped=state.skipped + ~finite,
        skipped_in_a_row=jnp.where(finite, 0, state.skipped_in_a_row + 1),
        loss_scale=None if state.loss_scale is None else state.loss_scale.after(finite),
        history=None if state.history is None else state.history.after(given.maxima, finite),
    )
    new_params = jax.tree.unflatten(jax.tree.structure(boxed_params), jax.tree.leaves(words))
    return Step(new_params, state, intended)


def _is_inexact(leaf: Any) -> bool:
    return bool(jnp.issubdtype(leaf.dtype, jnp.inexact))


def _as_float32(leaf: Any) -> jax.Array:
    """Optax takes its dtypes from its inputs. Integer state rides along as zeros."""
    if paths.is_float(leaf):
        return widen(leaf)
    return leaf if _is_inexact(leaf) else jnp.zeros(np.shape(leaf), jnp.float32)


def _difference(new: jax.Array, old: jax.Array) -> jax.Array:
    """An update that `optax.apply_updates` turns into `new`. In bfloat16 it would often miss."""
    return _as_float32(new) - _as_float32(old) if _is_inexact(old) else jnp.zeros_like(old)
