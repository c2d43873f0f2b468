"""Rules for operations that move, pick or join elements."""

import math
from typing import Any

from jax import lax

from policies.scaling.rules.registry import (
    fall_back,
    largest,
    results,
    rule,
    run_on_values,
    tensors_in,
)
from policies.scaling.tensor import Tensor
from policies.tracing import Equation, interpreter

_SAME = "The operand's; the data is moved as it is"


@rule(
    "reshape transpose squeeze slice dynamic_slice rev split unstack tile broadcast_in_dim gather",
    _SAME,
)
@rule("copy stop_gradient name keep_rows", _SAME, takes_many_scales=True)
@rule("sharding_constraint layout_constraint reshard pvary", _SAME, takes_many_scales=True)
def _move(eqn: Equation, values: list[Any]) -> list[Any]:
    source, *indices = values
    if not isinstance(source, Tensor):
        return interpreter.bind(eqn, values)
    fill = eqn.params.get("fill_value")
    # A gather's fill value isn't scaled, so the source must not be either. Zero, infinity and NaN
    # suit any scale.
    if not source.rounded or (fill and math.isfinite(fill)):
        source = source.unrounded()
        source = source.replace(array=source.value())
    moved = interpreter.bind(eqn, [source.array, *indices])
    return [source.replace(array=array) for array in moved]


@rule("optimization_barrier", _SAME, takes_many_scales=True)
def _barrier(eqn: Equation, values: list[Any]) -> list[Any]:
    return lax.optimization_barrier(values)


@rule("concatenate stack pad dynamic_update_slice scatter", "The largest part's")
def _join(eqn: Equation, values: list[Any]) -> list[Any]:
    tensors = tensors_in(values)
    exponent = largest(tensor.exponent for tensor in tensors)
    masked = any(tensor.masked for tensor in tensors)
    return results(eqn, values, run_on_values(eqn, values), exponent, masked=masked)


@rule("scatter-add", "The larger of the target's and the updates'")
def _scatter_add(eqn: Equation, values: list[Any]) -> list[Any]:
    target, indices, updates = values
    if not isinstance(target, Tensor):
        return interpreter.bind(eqn, values)
    # We make a new scatter, since the traced one may add in a narrow dtype.
    options = {key: eqn.params[key] for key in ("indices_are_sorted", "unique_indices", "mode")}
    numbers = eqn.params["dimension_numbers"]
    total = lax.scatter_add(target.value(), indices, updates.value(), numbers, **options)
    return results(eqn, values, [total], largest([target.exponent, updates.exponent]))


@rule("select_and_scatter_add", "The gradient's, which max pooling passes back")
def _unpool(eqn: Equation, values: list[Any]) -> list[Any]:
    return results(eqn, values, run_on_values(eqn, values), values[0].exponent)


rule(
    "psum psum_invariant reduce_scatter all_gather all_to_all ppermute",
    "Measured. True values travel, since each device has its own scale",
)(fall_back)
