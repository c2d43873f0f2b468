"""Rules for sums and extremes."""

import math
from typing import Any

from policies.scaling.rules.registry import results, rule, run_on_values, shifted
from policies.scaling.tensor import Tensor
from policies.tracing import Equation


def log2(count: int) -> int:
    """floor(log2(count)), and 0 for a count of 0."""
    return max(count, 1).bit_length() - 1


@rule("reduce_sum reduce_window_sum cumsum", "a · √N, for N terms; a · N for a sum of squares")
def _sum(eqn: Equation, values: list[Any]) -> list[Any]:
    (value,), arrays = values, run_on_values(eqn, values)
    if not isinstance(value, Tensor):
        return arrays
    shape, params = eqn.invars[0].aval.shape, eqn.params
    axes = params.get("axes", [params.get("axis")])
    terms = math.prod(params.get("window_dimensions") or [shape[axis] for axis in axes])
    exponent = shifted(value.exponent, log2(terms) if value.squares else log2(terms) // 2)
    return results(eqn, values, arrays, exponent, squares=value.squares, masked=value.masked)


@rule("reduce_max reduce_min reduce_window_max reduce_window_min cummax cummin", "The operand's")
def _extreme(eqn: Equation, values: list[Any]) -> list[Any]:
    (value,), arrays = values, run_on_values(eqn, values)
    if not isinstance(value, Tensor):
        return arrays
    return results(eqn, values, arrays, value.exponent, masked=value.masked)
