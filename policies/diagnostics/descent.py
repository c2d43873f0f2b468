"""How much of the optimizer's intended update reaches the stored weights."""

import functools
import math
from collections.abc import Callable, Container, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx, struct

from policies import paths
from policies.errors import PolicyError
from policies.gradients import gradient_tree
from policies.optimizers import step, weights
from policies.optimizers.state import PolicyState, params_of, state_of
from policies.optimizers.wrapper import Wrapped
from policies.paths import PyTree
from policies.rounding import widen
from policies.scaled_array import unscale

LAYER_AXIS = "layers"
_LARGE = 2**26  # elements
_SUMS = 6


class Descent(struct.PyTreeNode):
    """Sums over each layer of one step. Return it from `jit`, then read it on the host.

    Both readers give:
      edq: effective descent quality, the stored change projected on the intended update.
      edq_ratio: that over the intended update's norm; 1 when nothing is lost.
      lost_updates: the share of non-zero updates that changed nothing.
      edq_high, edq_ratio_high, lost_updates_high: the same for the high word alone.
    """

    sums: jax.Array
    layers: tuple[str, ...] = struct.field(pytree_node=False)

    def total(self) -> dict[str, float]:
        """The figures for the whole model."""
        return _figures(np.asarray(self.sums, np.float64).sum(axis=0))

    def by_layer(self) -> dict[str, dict[str, float]]:
        """The figures for each module that owns weights, and for each layer of a stack."""
        rows = np.asarray(self.sums, np.float64)
        return {name: _figures(row) for name, row in zip(self.layers, rows, strict=True)}


def descent(
    model: Any,
    optimizer: Any,
    grads: Any,
    *,
    tx: Wrapped | None = None,
    stacked: Sequence[str] = (),
    **extra: Any,
) -> Descent:
    """Measures the step that `grads` would cause, and changes nothing. Call it before `update`.

    Args:
      model: an NNX model, or a pytree of parameters.
      optimizer: its optimizer, or the state of `tx`.
      grads: as `update` takes them.
      tx: the result of `policy.wrap`, for a pytree.
      stacked: patterns for the weights whose leading axis is a stack of layers. An NNX parameter
        whose first axis is named `layers` needs none.
      **extra: the optimizer's extra arguments.
    """
    tx = optimizer.tx if isinstance(optimizer, nnx.Optimizer) else tx
    if not isinstance(tx, Wrapped):
        raise PolicyError("descent needs the optimizer: pass tx=, the result of policy.wrap")
    params, state = params_of(model, optimizer), state_of(optimizer)
    patterns = [stacked] if isinstance(stacked, str) else stacked
    found = stacks(model, paths.weight_names(params), patterns)
    inner, arrays = tx.inner, paths.by_name(params)
    inputs = (grads, state_of(state, tx.policy), params)

    def measure(wanted: Container[str], after: Any = None, layer: Any = None) -> dict[str, Any]:
        # The barrier keeps the update from being worked out any earlier.
        given = inputs if after is None else jax.lax.optimization_barrier((after, inputs))[1]
        grads, state, params = given
        take = functools.partial(step.take, inner, grads, state, params, extra)
        return sums(take, grads, params, state, found, wanted, layer)

    large = [name for name, array in arrays.items() if math.prod(array.shape) > _LARGE]
    stack = [name for name in large if name in found]
    if len(depths := {arrays[name].shape[0] for name in stack}) != 1:
        return collect(model, measure(arrays), patterns)

    def piece_by_piece() -> dict[str, jax.Array]:
        # A GPU would store all updates in float32 at once. Of a slice, it computes no more.
        rows = jax.lax.map(lambda layer: measure(stack, layer, layer), jnp.arange(*depths))
        measured = measure(set(arrays) - set(large)) | {name: rows[name][:, 0] for name in stack}
        for name in sorted(set(large) - set(stack)):
            measured = measured | measure([name], measured)
        return measured

    measured = jax.lax.platform_dependent(cuda=piece_by_piece, default=lambda: measure(arrays))
    return collect(model, {name: measured[name] for name in arrays if name in measured}, patterns)


def sums(
    take: Callable[..., step.Step],
    grads: Any,
    params: PyTree,
    state: PolicyState,
    stacked: Container[str],
    wanted: Container[str],
    layer: jax.Array | None = None,
) -> dict[str, jax.Array]:
    """The sums for each `wanted` weight, with a row for each layer of a `stacked` one.

    With `layer`, all that are wanted must be stacked, and only that row is made.
    """
    # The step's own guard would need the new moments' scales, and this needs no new moment.
    outcome, is_finite = take(guard=False), step.is_finite(gradient_tree(grads))
    taken = is_finite & (outcome.state.count > state.count)
    before = weights.full_precision(params, state)
    after = weights.merged(outcome.stored, outcome.state)
    names = paths.map_weights(lambda name, _: name, params, lambda _: False)
    trees = (names, outcome.intended, before, after, unscale(params), unscale(outcome.params))
    found = {}
    for name, update, old, new, old_high, new_high in zip(
        *map(jax.tree.leaves, trees), strict=True
    ):
        if name is not False and name in wanted:
            changes = [new - old, widen(new_high) - widen(old_high)]
            if layer is not None:
                update, *changes = (
                    jax.lax.dynamic_slice_in_dim(x, layer, 1) for x in (update, *changes)
                )
            found[name] = jnp.where(taken, _sums(update, changes, keep_first=name in stacked), 0)
    return found


def zero_sums(model: Any, params: PyTree) -> dict[str, jax.Array]:
    names, arrays = paths.weight_names(params), paths.by_name(params)
    found = stacks(model, names)
    return {n: jnp.zeros((*arrays[n].shape[: int(n in found)], _SUMS)) for n in names}


def collect(model: Any, by_weight: dict[str, jax.Array], patterns: Sequence[str] = ()) -> Descent:
    """Adds up the sums of each module, and of each layer of a stack."""
    found = stacks(model, list(by_weight), patterns)
    layers: dict[str, jax.Array] = {}
    for name, values in by_weight.items():
        if name in found:
            rows = {f"{found[name]}/{index}": row for index, row in enumerate(values)}
        else:
            rows = {name.rpartition("/")[0] or name: values}
        for layer, row in rows.items():
            layers[layer] = layers.get(layer, 0) + row
    return Descent(jnp.stack(list(layers.values())), tuple(layers))


def if_asked(asked: Any, measure: Callable[[], PyTree]) -> PyTree:
    """`measure()`, or zeros at no cost. A branch, so that the update's bits can't depend on it."""
    traced = jax.jit(measure)
    zeros = jax.tree.map(jnp.zeros_like, jax.eval_shape(traced))
    return jax.lax.cond(asked, traced, lambda: zeros)


def stacks(model: Any, names: list[str], patterns: Sequence[str] = ()) -> dict[str, str]:
    """For each stacked weight, the path of its stack: the outermost module that is all stacked."""
    found = set()
    for pattern in patterns:
        matched = [name for name in names if paths.matches(pattern, name)]
        if not matched:
            raise PolicyError(f"stacked={pattern!r} matches none of {', '.join(names[:12])}")
        found.update(matched)
    if isinstance(model, nnx.Module):
        for path, variable in nnx.to_flat_state(nnx.state(model, nnx.Param)):
            axes = variable.get_metadata().get("out_sharding")
            if isinstance(axes, tuple) and axes[:1] == (LAYER_AXIS,):
                found.add("/".join(map(str, path)))

    def stack_of(name: str) -> str:
        parts = name.split("/")
        prefixes = ("/".join(parts[:length]) for length in range(1, len(parts) + 1))
        return next(
            prefix
            for prefix in prefixes
            if all(other in found for other in names if f"{other}/".startswith(f"{prefix}/"))
        )

    return {name: stack_of(name) for name in found & set(names)}


def _sums(update: jax.Array, changes: Sequence[jax.Array], keep_first: bool) -> jax.Array:
    moving = update != 0
    terms = [update * update, moving]
    for change in changes:
        terms += [update * change, moving & (change == 0)]
    shape = update.shape if update.ndim > keep_first else (*update.shape, 1)

    def summed(first_axis: int, *terms: jax.Array) -> jax.Array:
        # One reduction for all, so that the update is computed once and never stored.
        rows = jax.lax.reduce(
            tuple(term.astype(jnp.float32).reshape(shape) for term in terms),
            (np.float32(0),) * len(terms),
            lambda a, b: tuple(x + y for x, y in zip(a, b, strict=True)),
            range(first_axis, len(shape)),
        )
        sums = jnp.stack(rows, axis=-1).sum(range(int(keep_first), first_axis))
        # Without this a GPU finds the branch that measures cheap, and runs it at every step.
        return jax.lax.optimization_barrier(sums)

    # Over more than the last axis, a CPU's float32 sum would stall and a GPU would store the
    # update. A TPU takes all at once, which spares a pod gathering each chip's rows.
    return jax.lax.platform_dependent(
        *terms,
        tpu=functools.partial(summed, int(keep_first)),
        default=functools.partial(summed, len(shape) - 1),
    )


def _figures(sums: np.ndarray[Any, Any]) -> dict[str, float]:
    totals = sums.tolist()
    squared_norm, moving = totals[:2]
    figures = {}
    for suffix, (projection, lost) in (("", totals[2:4]), ("_high", totals[4:6])):
        figures[f"edq{suffix}"] = projection / squared_norm**0.5 if squared_norm else 0
        figures[f"edq_ratio{suffix}"] = projection / squared_norm if squared_norm else 1
        figures[f"lost_updates{suffix}"] = lost / moving if moving else 0
    return {name: float(value) for name, value in figures.items()}
