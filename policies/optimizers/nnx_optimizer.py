"""The `nnx.Optimizer` that `policy.prepare` gives."""

from typing import Any

import jax
from flax import nnx

from policies.optimizers import sharding
from policies.optimizers.state import PolicyState, params_of, state_of, write_state
from policies.optimizers.wrapper import Wrapped
from policies.tracing import PyTree, paths


class Optimizer(nnx.Optimizer[Any]):
    """The `nnx.Optimizer` that `policy.prepare` returns.

    It writes the new weights directly, which `optax.apply_updates` can't do in one pass.

    Attributes:
      tx: the optimizer, as `policy.wrap` returns it.
      opt_state: its `PolicyState`, with each array in an NNX variable.
      step: the number of updates, skipped ones included.
      wrt: the filter for the variables that it trains.
    """

    tx: Wrapped

    def __init__(self, model: nnx.Module, tx: Wrapped, *, wrt: nnx.filterlib.Filter) -> None:
        super().__init__(model, tx, wrt=wrt)
        params = nnx.state(model, wrt)
        variables = {
            paths.name_of(path): variable
            for path, variable in jax.tree.leaves_with_path(params, is_leaf=paths.is_variable)
        }

        def annotate(leaf: jax.Array, name: str | None) -> nnx.Variable[Any]:
            if name is None:
                return nnx.OptArray(leaf)
            metadata = variables[name].get_metadata()
            inherited = {k: v for k, v in metadata.items() if "sharding" in k or k == "mesh"}
            if inherited.get("out_sharding"):
                inherited["out_sharding"] = sharding.annotation(variables[name], leaf.shape)
            return nnx.OptVariable(leaf, **inherited)

        self.opt_state = nnx.data(
            sharding.map_with_owner(annotate, state_of(self), paths.unbox(params))
        )

    def update(self, model: nnx.Module, grads: PyTree, /, **extra: object) -> None:
        """Takes one step, in place. A non-finite gradient skips the step.

        Args:
          model: the model from `policy.prepare`.
          grads: the gradients from `policy.value_and_grad`.
          **extra: the Optax optimizer's extra arguments.

        Examples:
          >>> import optax, policies
          >>> from flax import nnx
          >>> policy, linear = policies.get("fp32"), nnx.Linear(1, 1, rngs=nnx.Rngs(0))
          >>> model, optimizer = policy.prepare(linear, optax.sgd(0.5))
          >>> _, grads = policy.value_and_grad(lambda m: m.bias[...].sum())(model, optimizer)
          >>> optimizer.update(model, grads)
          >>> model.bias[...].tolist()
          [-0.5]
        """
        self.write(model, *self.tx.apply(grads, self.opt_state, params_of(model, self), **extra))

    def write(self, model: nnx.Module, params: PyTree, state: PolicyState) -> None:
        """Stores the result of a step that was computed elsewhere, and increments `step`.

        Args:
          model: the model from `policy.prepare`, which is updated in place.
          params: the new values of its trained variables.
          state: the new optimizer state.

        Examples:
          >>> import optax, policies
          >>> from flax import nnx
          >>> policy, linear = policies.get("fp32"), nnx.Linear(1, 1, rngs=nnx.Rngs(0))
          >>> model, optimizer = policy.prepare(linear, optax.sgd(0.5))
          >>> params = grads = nnx.state(model, nnx.Param)
          >>> new = policy.update(optimizer.tx, grads, optimizer.opt_state, params)
          >>> optimizer.write(model, *new)
          >>> int(optimizer.step[...])
          1
        """
        nnx.update(model, params)
        write_state(self, state)
        self.step[...] += 1

    @property
    def skipped(self) -> jax.Array:
        """How many steps were skipped for a non-finite gradient."""
        return state_of(self).skipped

    @property
    def skipped_in_a_row(self) -> jax.Array:
        """How many steps were skipped since the last good one."""
        return state_of(self).skipped_in_a_row
