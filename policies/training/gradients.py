"""`policy.value_and_grad`: the backward pass, with loss scaling, propagation and accumulation."""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jax.tree_util import KeyPath

from policies import scaling
from policies.compute.stats import StatsTable
from policies.compute.transform import autocast
from policies.errors import PolicyError
from policies.optimizers.gradients import Gradients
from policies.optimizers.history import Amax
from policies.optimizers.state import OptimizerOrState, state_of
from policies.spec import Spec
from policies.tracing import Function, ModelOrParams, PyTree, calls, paths
from policies.training.microbatches import accumulate


class Passes(NamedTuple):
    """The results of the forward and backward passes.

    `changes` has the NNX variables that the loss changed. `figures` is a `StatsTable.table` for
    each microbatch.
    """

    loss: jax.Array
    aux: Any
    grads: PyTree
    changes: calls.State
    figures: Any


def value_and_grad(
    policy: Spec,
    loss_fn: Function,
    has_aux: bool,
    microbatches: int,
    weight_fn: Function | None,
) -> Function:
    if not isinstance(microbatches, int) or microbatches < 1:
        raise PolicyError(f"microbatches must be a whole number from 1, not {microbatches!r}")

    @functools.wraps(loss_fn)
    def loss_and_grads(
        model: ModelOrParams, optimizer: OptimizerOrState, /, *args: object, **kwargs: object
    ) -> Any:
        history = state_of(optimizer, policy).history
        stats = None if history is None else StatsTable(history.table(), made_for=history.matmuls)
        step = Differentiation(loss_fn, has_aux, model, optimizer, args, kwargs, stats)
        passes = step.run(microbatches, weight_fn)
        step.call.commit(revert_nonfinite(passes.changes, step.call.state))
        grads, maxima = passes.grads, None
        if stats is not None:
            maxima = Amax(passes.figures[..., 0].max(axis=0), jnp.int32(stats.matmuls))
        if Gradients.needed_by(policy):
            grads = Gradients(grads, maxima)
        return ((passes.loss, passes.aux) if has_aux else passes.loss), grads

    return loss_and_grads


class Differentiation:
    """One call of a loss function, ready to be differentiated. It changes none of its arguments."""

    def __init__(
        self,
        loss_fn: Function,
        has_aux: bool,
        model: ModelOrParams,
        optimizer: OptimizerOrState,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        stats: StatsTable | None,
    ) -> None:
        self.loss_fn, self.has_aux, self.stats = loss_fn, has_aux, stats
        self.optimizer_state = state = state_of(optimizer)
        self.policy, self.loss_scale = state.policy, state.loss_scale
        self.is_nnx = isinstance(model, nnx.Module) and isinstance(optimizer, nnx.Optimizer)
        self.params = nnx.state(model, optimizer.wrt) if self.is_nnx else model  # type: ignore[union-attr]
        args = (model if self.is_nnx else None, *args)
        self.call = calls.Call(args, kwargs)
        count = len(jax.tree.leaves(args, is_leaf=calls.is_argument))
        self.batch, self.keywords = self.call.arrays[:count], self.call.arrays[count:]

    def run(self, microbatches: int = 1, weight_fn: Function | None = None) -> Passes:
        if microbatches == 1:
            passes = self.passes(self.params, self.call.state, self.batch)
            return passes._replace(figures=jax.tree.map(lambda table: table[None], passes.figures))

        def part(params: PyTree, state: calls.State, batch: list[Any]) -> Any:
            loss, aux, grads, changes, figures = self.passes(params, state, batch)
            return scaling.unscale(grads), (loss, (aux, figures), _overwrite(state, changes))

        def weigh(batch: list[Any]) -> Any:
            _, (_, *args), _ = self._arguments(self.call.state, batch)
            return 1 if weight_fn is None else weight_fn(*args)

        inputs = (self.params, self.call.state, self.batch, microbatches, self.optimizer_state)
        loss, (aux, figures), grads, changes = accumulate(part, weigh, *inputs)
        return Passes(loss, aux, grads, changes, figures)

    def passes(self, params: PyTree, state: calls.State, batch: list[Any]) -> Passes:
        table = None if self.stats is None else self.stats.table
        if not self.policy.propagates:
            return self._plain_passes(params, table, state, batch)

        def narrowed(name: str, grad: jax.Array) -> jax.Array:
            settings = self.policy.at(name)
            dtype = jnp.dtype(settings.gradient_dtype or settings.param_dtype)
            # Fp8 has too little range for a predicted scale, so measure it.
            return scaling.cast(scaling.rescale(grad) if dtype.itemsize == 1 else grad, dtype)

        def scaled_passes(*inputs: PyTree) -> Passes:
            passes = self._plain_passes(*inputs)
            return passes._replace(grads=paths.map_weights(narrowed, passes.grads))

        propagated = scaling.scalify(scaled_passes, strict=self.policy.strict)
        passes = propagated(params, table, state, batch)
        return scaling.unscale(passes._replace(grads=None))._replace(grads=passes.grads)

    def _plain_passes(
        self, params: PyTree, table: Any, state: calls.State, batch: list[Any]
    ) -> Passes:
        backward = jax.grad(self._objective, argnums=(0, 1), has_aux=True, allow_int=True)
        (grads, figures), (loss, aux, changes) = backward(params, table, state, batch)

        def finish(grad: jax.Array) -> jax.Array:
            if grad.dtype == jax.dtypes.float0:
                return jnp.zeros(grad.shape)
            return grad if self.loss_scale is None else grad / self.loss_scale.scale

        return Passes(loss, aux, jax.tree.map(finish, grads), changes, figures)

    def _arguments(self, state: calls.State, batch: list[Any]) -> tuple[list[Any], Any, Any]:
        return self.call.rebuild(self.call.params, state, batch + self.keywords)

    def _objective(self, params: PyTree, table: Any, state: calls.State, batch: list[Any]) -> Any:
        objects, (model, *args), kwargs = self._arguments(state, batch)
        if self.is_nnx:
            nnx.update(model, params)
        # A copy, so that no tracer leaks into the caller's table.
        stats = None if self.stats is None else dataclasses.replace(self.stats, table=table)
        loss_fn = autocast(self.policy, self.loss_fn, stats)
        output = loss_fn(model if self.is_nnx else params, *args, **kwargs)
        if self.stats is not None and stats is not None:
            self.stats.matmuls = stats.matmuls
        loss, aux = _loss_and_aux(output, self.has_aux)
        scaled = loss if self.loss_scale is None else loss * self.loss_scale.scale
        return scaled, (loss, aux, calls.changed_state(objects, state))


def _loss_and_aux(output: PyTree, has_aux: bool) -> tuple[jax.Array, Any]:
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


def revert_nonfinite(changes: calls.State, state: calls.State) -> calls.State:
    """Reverts variables that became non-finite, so a skipped step leaves no NaN in a statistic."""
    before = paths.by_name(state)

    def choose(path: KeyPath, new: jax.Array) -> jax.Array:
        old = before.get(paths.name_of(path))
        if old is None or not paths.is_float(new) or old.shape != new.shape:
            return new
        return jnp.where(jnp.isfinite(old).all() & ~jnp.isfinite(new).all(), old, new)

    return jax.tree.map_with_path(choose, changes)


def _overwrite(state: calls.State, changes: calls.State) -> nnx.State[Any, Any]:
    """`state` with its new values. New variables are dropped: a scan's carry can't grow."""
    new = dict(nnx.to_flat_state(changes))
    return nnx.from_flat_state((path, new.get(path, old)) for path, old in nnx.to_flat_state(state))
