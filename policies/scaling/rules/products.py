"""Rules for matmuls and convolutions: narrow data in, float32 accumulation."""

import math
from typing import Any

from policies.numerics.exponents import times
from policies.scaling.rules.reductions import log2
from policies.scaling.rules.registry import rule, run_on_values, shifted, tensors_in
from policies.scaling.tensor import FLOAT32, Tensor, common_dtype
from policies.tracing import Equation, interpreter


@rule(
    "dot_general ragged_dot_general grouped_matmul conv_general_dilated",
    "a · b · √K, for K contracted elements",
)
def _product(eqn: Equation, values: list[Any]) -> list[Any]:
    traced = eqn.outvars[0].aval.dtype
    if len(values) > 3:  # A quantized operand of a grouped matmul brings its own scales.
        arrays = [value.value() if isinstance(value, Tensor) else value for value in values]
        (array,) = interpreter.bind(eqn, arrays, preferred_element_type=FLOAT32)
        return [Tensor(array, None, common_dtype(tensors_in(values[:1]), traced)).measured("l2")]
    if len(tensors_in(values)) < 2:
        (array,) = run_on_values(eqn, values)
        return [Tensor(array, None, traced).measured("l2") if traced.kind in "fV" else array]

    values, sizes = values[:2], values[2:]  # A grouped matmul also has the sizes of its groups.
    both_fp8 = all(value.dtype is not None and value.dtype.itemsize == 1 for value in values)
    widest = max((var.aval.dtype for var in eqn.invars[:2]), key=lambda dtype: dtype.itemsize)
    operand_dtype = common_dtype(values, widest)
    keeps_fp8 = both_fp8 and (
        eqn.primitive.name != "conv_general_dilated" or values[0].dtype == values[1].dtype
    )
    left, right = (v.rounded_to(v.dtype if keeps_fp8 else operand_dtype) for v in values)

    arrays = [value.array if value.rounded else value.value() for value in (left, right)]
    changes = {"precision": None} if left.rounded and not keeps_fp8 else {}
    (total,) = interpreter.bind(eqn, [*arrays, *sizes], preferred_element_type=FLOAT32, **changes)
    # We apply one scale at a time, since their product could leave float32's range.
    if left.rounded:
        total = times(times(total, left.data_exponent), right.data_exponent)
    exponent = shifted(shifted(left.exponent, right.exponent), log2(_contracted(eqn)) // 2)
    # Narrow operands with a float32 result mean that the user asked for float32.
    wide = traced == FLOAT32 and eqn.invars[0].aval.dtype.itemsize < 4
    dtype = FLOAT32 if wide else common_dtype(values, traced)
    masked = left.masked or right.masked
    return [Tensor(total, exponent, dtype, masked=masked).materialized()]


def _contracted(eqn: Equation) -> int:
    left, right = (var.aval for var in eqn.invars[:2])
    if form := eqn.params.get("form"):
        numbers = form.numbers
    elif ragged := eqn.params.get("ragged_dot_dimension_numbers"):
        numbers = ragged.dot_dimension_numbers
    else:
        numbers = eqn.params["dimension_numbers"]
    if eqn.primitive.name == "conv_general_dilated":
        return math.prod(right.shape[axis] for axis in numbers.rhs_spec[1:])
    return math.prod(left.shape[axis] for axis in numbers[0][0])
