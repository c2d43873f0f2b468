"""What a wrapped optimizer keeps between steps."""

from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
from flax import nnx, struct

from policies.errors import PolicyError
from policies.optimizers.history import Amax, Maxima
from policies.optimizers.loss_scale import LossScale
from policies.spec import Spec
from policies.tracing import ModelOrParams, PyTree, paths


class PolicyState(struct.PyTreeNode):
    """The state of `policy.wrap(tx)`.

    Attributes:
      weights: for each parameter, a `Stored` with the words that the model doesn't hold.
      inner: the state of `tx`, with each recognised moment as a `Stored`.
      count: the steps taken, without the skipped ones.
      skipped: the steps skipped for a non-finite gradient.
      skipped_in_a_row: those of them since the last good step.
      seed: the seed of stochastic rounding.
      loss_scale: the state of dynamic loss scaling, or None without it.
      history: the recent maxima that delayed fp8 scaling uses, or None without it.
      policy: the policy that made this state, which is static.
    """

    weights: PyTree
    inner: PyTree
    count: jax.Array
    skipped: jax.Array
    skipped_in_a_row: jax.Array
    seed: jax.Array
    loss_scale: LossScale | None
    history: Amax | None
    policy: Spec = struct.field(pytree_node=False)

    @property
    def inner_state(self) -> PyTree:
        """`inner`, as Optax's wrappers name it. Tunix looks there for the learning rate to log."""
        return self.inner

    def counted(self, finite: jax.Array, maxima: Maxima | None = None) -> "PolicyState":
        """Advances the counters, loss scale and history by a step, skipped unless `finite`."""
        history = self.history
        return self.replace(
            count=self.count + finite,
            skipped=self.skipped + ~finite,
            skipped_in_a_row=jnp.where(finite, 0, self.skipped_in_a_row + 1),
            loss_scale=None if self.loss_scale is None else self.loss_scale.after(finite),
            history=None if history is None or maxima is None else history.after(maxima, finite),
        )


OptimizerOrState: TypeAlias = nnx.Optimizer | PolicyState


def state_of(optimizer: OptimizerOrState, policy: Spec | None = None) -> PolicyState:
    """The `PolicyState` of an optimizer or a state. Checks that `policy`, if given, made it."""
    state = optimizer.opt_state if isinstance(optimizer, nnx.Optimizer) else optimizer
    if not isinstance(state, PolicyState):
        raise PolicyError(
            "expected the optimizer from policy.prepare or the state from policy.wrap(tx).init, "
            f"not {type(state).__name__}; in a chain, policy.wrap goes outermost"
        )
    if policy is not None and state.policy != policy:
        raise PolicyError(
            f"the optimizer's state was made under {state.policy.name}, not {policy.name}; "
            "use one policy for both"
        )
    return paths.unbox(state)


def write_state(optimizer: nnx.Optimizer[Any], state: PolicyState) -> None:
    """The inverse of `state_of`: puts `state` into the optimizer's variables."""
    variables = jax.tree.leaves(optimizer.opt_state, is_leaf=paths.is_variable)
    for variable, value in zip(variables, jax.tree.leaves(state), strict=True):
        variable.set_value(value)


def params_of(model: ModelOrParams, optimizer: OptimizerOrState) -> PyTree:
    """The arrays that `optimizer` trains: those of an NNX model, or the pytree itself."""
    if isinstance(model, nnx.Module) and isinstance(optimizer, nnx.Optimizer):
        model = nnx.state(model, optimizer.wrt)
    return paths.unbox(model)
