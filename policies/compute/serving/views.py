"""Moves a weight, or looks up its rows, without rounding all of it."""

import dataclasses

import jax
import jax.numpy as jnp
from jax import lax

from policies.compute import frozen_views, lookup
from policies.compute.serving.layouts import Axis
from policies.compute.serving.primitive import Unrounded
from policies.compute.value import Value
from policies.numerics import adapted, is_frozen
from policies.tracing import Equation, interpreter, primitives


def moved(eqn: Equation, values: list[Value]) -> Value | None:
    """A weight after a cast, or a stack after a move on its way to a scan; or else None."""
    (value, *others), name = values, eqn.primitive.name
    if others or not isinstance(weight := value.array, Unrounded):
        return None
    if name == "convert_element_type":
        if (dtype := eqn.params["new_dtype"]) == jnp.float32:
            return value
        return value.replace(dtype=dtype) if dtype in (jnp.bfloat16, jnp.float16) else None
    if Axis.SCANNED not in weight.layout:
        return None
    if name in primitives.MARKERS:
        held = frozen_views.apply(eqn, weight.held)
        return None if held is None else value.replace(array=weight.replace(held=held))
    if weight.factors or (layout := _layout_after(eqn, weight)) is None:
        return None
    if (held := frozen_views.apply(eqn, weight.held)) is None:
        return None
    exponent = None if weight.exponent is None else _moved_exponent(eqn, weight)
    return value.replace(array=weight.replace(held=held, exponent=exponent).with_layout(layout))


def _layout_after(eqn: Equation, weight: Unrounded) -> tuple[Axis, ...] | None:
    """The layout of the result of `eqn`, if that only moves whole matrices of `weight`."""
    if eqn.primitive.name == "transpose":
        order = eqn.params["permutation"]
        inputs = tuple(axis for axis in order if weight.layout[axis] is Axis.INPUT)
        keeps_blocks = inputs == weight.axes(Axis.INPUT)
        return tuple(weight.layout[axis] for axis in order) if keeps_blocks else None
    if eqn.primitive.name not in ("slice", "reshape") or eqn.params.get("dimensions"):
        return None
    first = weight.axes(Axis.INPUT, Axis.OUTPUT)[0]
    matrix, after = weight.held.shape[first:], eqn.outvars[0].aval.shape
    if after[-len(matrix) :] != matrix:
        return None
    return (Axis.SCANNED,) * (len(after) - len(matrix)) + weight.layout[first:]


def _moved_exponent(eqn: Equation, weight: Unrounded) -> jax.Array:
    """The exponents of the matrices, after a move that `_layout_after` has accepted."""
    exponent, params = weight.exponent, eqn.params
    if eqn.primitive.name == "transpose":
        return exponent.transpose(params["permutation"])
    first = weight.axes(Axis.INPUT, Axis.OUTPUT)[0]
    if eqn.primitive.name == "reshape":
        matrix = exponent.shape[first:]
        return exponent.reshape(*params["new_sizes"][: -len(matrix)], *matrix)
    strides = params["strides"] or [1] * first
    return exponent[*map(slice, params["start_indices"][:first], params["limit_indices"], strides)]


def looked_up(eqn: Equation, values: list[Value]) -> Value | None:
    """The result of `table[ids]`, for which only those rows are rounded; or else None."""
    table = values[0].array
    if eqn.primitive.name != "gather" or not isinstance(table, Unrounded):
        return None
    rank, numbers = eqn.outvars[0].aval.ndim, eqn.params["dimension_numbers"]
    takes_rows = (
        table.layout == (Axis.OUTPUT, Axis.INPUT)
        and eqn.params["slice_sizes"] == (1, table.held.shape[1])
        and numbers.offset_dims == (rank - 1,)
        and numbers.start_index_map == (0,)
    )
    adapter = table.rounding.adapter
    if (
        not takes_rows
        or is_frozen(table.held)
        or (adapter and adapter.add is not adapted.plus_rows)
    ):
        return None
    if adapter is not None:
        ids, tokens = dict(adapter.options)["ids"], values[1].array[..., 0]
        added = adapted.added_at(lax.stop_gradient(table.factors[0]), ids, tokens)
        adapter = dataclasses.replace(adapter, add=adapted.plus, options=())
        rounding = dataclasses.replace(table.rounding, adapter=adapter)
        table = table.replace(rounding=rounding, factors=(added,))
    if table.held.dtype.itemsize < 4:
        rows = lookup.gather(eqn, table.held, values[1].array)
    else:
        (rows,) = interpreter.bind(eqn, [table.held, values[1].array])
    exponent = None if table.exponent is None else table.exponent.reshape([1] * rank)
    taken = table.replace(held=rows, exponent=exponent)
    taken = taken.with_layout((*[Axis.OUTPUT] * (rank - 1), Axis.INPUT))
    return Value.from_array(taken.rounded(values[0].dtype))
