"""`policy.value_and_grad`: the backward pass, with loss scaling, propagation and accumulation."""

import dataclasses
import functools
import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx

from policies import scaling
from policies.compute.stats import StatsTable
from policies.compute.transform import autocast
from policies.errors import PolicyError
from policies.optimizers.gradients import Gradients
from policies.optimizers.history import Maxima
from policies.optimizers.state import OptimizerOrState, state_of
from policies.spec import Spec
from policies.tracing import Function, ModelOrParams, PyTree, calls, edits, manual, paths
from policies.tracing.edits import Edit, Snapshot
from policies.training.hoisting import quantizing_once
from policies.training.microbatches import accumulate


class Passes(NamedTuple):
    """The results of the forward and backward passes.

    `edits` are what the loss did to its NNX objects. `figures` is a `StatsTable.table` for
    each microbatch.
    """

    loss: jax.Array
    aux: Any
    grads: PyTree
    edits: list[Edit]
    figures: Any


def value_and_grad(
    policy: Spec, loss_fn: Function, has_aux: bool, microbatches: int, weight_fn: Function | None
) -> Function:
    if not isinstance(microbatches, int) or microbatches < 1:
        raise PolicyError(f"microbatches must be a whole number from 1, not {microbatches!r}")

    @with_optimizer(loss_fn)
    def loss_and_grads(
        model: ModelOrParams, optimizer: OptimizerOrState, /, *args: object, **kwargs: object
    ) -> Any:
        history = state_of(optimizer, policy).history
        stats = None if history is None else StatsTable(history.table(), made_for=history.matmuls)
        step = Differentiation(loss_fn, has_aux, model, optimizer, args, kwargs, stats)
        passes = step.run(microbatches, weight_fn)
        step.commit(passes)
        grads, maxima = passes.grads, None
        if stats is not None:
            values = manual.maximum(passes.figures[..., 0].max(axis=0))
            maxima = Maxima.from_values(values, stats.matmuls)
        if Gradients.needed_by(policy):
            grads = Gradients(grads, maxima)
        return ((passes.loss, passes.aux) if has_aux else passes.loss), grads

    return loss_and_grads


def with_optimizer(loss_fn: Function) -> Callable[[Function], Function]:
    """`functools.wraps(loss_fn)`, with the optimizer as the second argument of the signature.

    `jit` finds static and donated arguments by their names there.
    """
    parameters = calls.parameters_of(loss_fn)
    if not parameters or parameters[0].kind > inspect.Parameter.POSITIONAL_OR_KEYWORD:
        parameters.insert(0, inspect.Parameter("_model", inspect.Parameter.POSITIONAL_ONLY))
    name = "optimizer_" if any(p.name == "optimizer" for p in parameters) else "optimizer"
    first = parameters[0].replace(default=inspect.Parameter.empty)
    parameters[:1] = [first, inspect.Parameter(name, first.kind)]

    def wrap(fn: Any) -> Function:
        functools.update_wrapper(fn, loss_fn)
        fn.__signature__ = inspect.Signature(parameters)
        return fn

    return wrap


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
        keeps_scale: bool = False,
    ) -> None:
        """With `keeps_scale`, the caller must pass each gradient through `unscaled`."""
        self.keeps_scale = keeps_scale
        self.loss_fn, self.has_aux, self.stats = loss_fn, has_aux, stats
        self.optimizer_state = state = state_of(optimizer)
        self.policy, self.loss_scale = state.policy, state.loss_scale
        self.is_nnx = isinstance(model, nnx.Module) and isinstance(optimizer, nnx.Optimizer)
        self.params = nnx.state(model, optimizer.wrt) if self.is_nnx else model  # type: ignore[union-attr]
        args = (model if self.is_nnx else None, *args)
        self.call = calls.Call(args, kwargs)
        count = self.call.positional
        self.batch, self.keywords = self.call.arrays[:count], self.call.arrays[count:]

    def run(self, microbatches: int = 1, weight_fn: Function | None = None) -> Passes:
        if microbatches == 1:
            passes = self.passes(self.params, self.call.state, self.batch)
            return passes._replace(figures=jax.tree.map(lambda table: table[None], passes.figures))

        def part(params: PyTree, state: calls.State, batch: list[Any]) -> Any:
            loss, aux, grads, made, figures = self.passes(params, state, batch)
            refuse_written_params(made, "microbatches", "microbatches=1")
            return scaling.unscale(grads), (loss, (aux, figures), self._state_after(state, made))

        def weigh(batch: list[Any]) -> Any:
            _, (_, *args), _ = self._arguments(self.call.state, batch)
            return 1 if weight_fn is None else weight_fn(*args)

        def loop(params: PyTree, batch: list[Any]) -> Any:
            inputs = (params, self.call.state, batch, microbatches, self.optimizer_state)
            return accumulate(part, weigh, *inputs)

        run = functools.partial(quantizing_once, loop) if self.policy.recipes else loop
        loss, (aux, figures), grads, state = run(self.params, self.batch)
        objects, _, _ = self._arguments(self.call.state, self.batch)
        snapshot = Snapshot(objects)
        nnx.update(objects, state)
        return Passes(loss, aux, grads, snapshot.edits(), figures)

    def commit(self, passes: Passes) -> None:
        """Makes the loss's edits on the caller's objects, except those that would leave a NaN."""
        trained = paths.by_name(self.params) if self.is_nnx else {}
        for edit in passes.edits:
            weight = trained.get(edit.name) if edit.is_param and edit.path[0] == 0 else None
            if weight is not None and weight.dtype != jnp.float32:
                raise PolicyError(f"the loss assigns {edits.rounded_away(edit.name, weight)}")
        unless_spoilt = functools.partial(_unless_spoilt, jnp.isfinite(passes.loss))
        edits.apply(passes.edits, self.call.objects, unless_spoilt)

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
        if table is not None:  # This way each device's maxima come back, and not their sum.
            table = manual.varying(table)
        (grads, figures), (loss, aux, made) = backward(params, table, state, batch)

        def finish(path: Any, grad: jax.Array) -> jax.Array:
            if grad.dtype == jax.dtypes.float0:
                return jnp.zeros(grad.shape)
            return grad if self.keeps_scale else self.unscaled(paths.name_of(path), grad)

        return Passes(loss, aux, jax.tree.map_with_path(finish, grads), made, figures)

    def unscaled(self, name: str, grad: jax.Array) -> jax.Array:
        """The gradient of the parameter `name`, without the loss scale."""
        if self.loss_scale is None or paths.is_overwritten(name):
            return grad
        return self.loss_scale.unscaled(grad)

    def _arguments(self, state: calls.State, batch: list[Any]) -> tuple[list[Any], Any, Any]:
        return self.call.rebuild(self.call.params, state, batch + self.keywords)

    def _state_after(self, state: calls.State, made: list[Edit]) -> calls.State:
        """`state` with its new values. New variables are dropped: a scan's carry can't grow."""
        objects, _, _ = self._arguments(state, self.batch)
        edits.apply(made, objects)
        new = dict(nnx.to_flat_state(nnx.state(objects, graph=True)))
        return nnx.from_flat_state((at, new.get(at, old)) for at, old in nnx.to_flat_state(state))

    def _objective(self, params: PyTree, table: Any, state: calls.State, batch: list[Any]) -> Any:
        objects, (model, *args), kwargs = self._arguments(state, batch)
        if self.is_nnx:
            nnx.update(model, params)
        snapshot = Snapshot(objects)
        # We use a copy, so that no tracer leaks into the caller's table.
        stats = None if self.stats is None else dataclasses.replace(self.stats, table=table)
        loss_fn = autocast(self.policy, self.loss_fn, stats)
        output = loss_fn(model if self.is_nnx else params, *args, **kwargs)
        if self.stats is not None and stats is not None:
            self.stats.matmuls = stats.matmuls
        loss, aux = loss_and_aux(output, self.has_aux)
        scaled = loss if self.loss_scale is None else loss * self.loss_scale.scale
        return scaled, (loss, aux, snapshot.edits())


def loss_and_aux(output: PyTree, has_aux: bool) -> tuple[jax.Array, Any]:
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


def refuse_written_params(made: list[Edit], feature: str, remedy: str) -> None:
    if name := next((edit.name for edit in made if edit.is_param), None):
        raise PolicyError(
            f"the loss assigns the parameter {name!r}, which can't be done with {feature}; "
            f"make it an nnx.Variable if it needs no gradient, or use {remedy}"
        )


def _unless_spoilt(loss_is_finite: jax.Array, new: Any, old: Any) -> Any:
    """`new`, or `old` if `new` would spoil a statistic in a step that is skipped.

    An infinity is kept while the loss is finite, since it may be meant as a mask.
    """
    if not (paths.is_float(new) and paths.is_float(old)) or old.shape != new.shape:
        return new
    is_bad = jnp.isnan(new) | (jnp.isinf(new) & ~loss_is_finite)
    spoils = jnp.any(is_bad & jnp.isfinite(old))
    return jnp.where(spoils, old.astype(new.dtype), new)
