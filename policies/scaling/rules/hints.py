"""Rules for the operations in `scaling.hints`, and for rounding to a served format."""

from typing import Any

import jax.numpy as jnp

from policies.errors import PolicyError
from policies.numerics import exponents
from policies.scaling.rules.registry import largest, results, rule, tensors_in
from policies.scaling.tensor import FLOAT32, Tensor
from policies.tracing import Equation, interpreter, paths


@rule("set_scale", "The one given", takes_many_scales=True)
def _set_scale(eqn: Equation, values: list[Any]) -> list[Any]:
    value, scale = values
    if jnp.ndim(scale.array):
        raise PolicyError(
            f"set_scale at {interpreter.user_line(eqn)} takes one scale, "
            f"not an array of shape {jnp.shape(scale.array)}"
        )
    if not isinstance(value, Tensor):
        return [value]
    exponent = exponents.exponent_of(scale.value())
    return [value.unrounded().replace(exponent=exponent, stacked=False)]


@rule("get_scale", "The operand's, as a number")
def _get_scale(eqn: Equation, values: list[Any]) -> list[Any]:
    exponent = getattr(values[0], "exponent", None)
    exponent = 0 if exponent is None else exponents.bounded(exponent)
    return [Tensor(exponents.power_of_two(exponent), exponent, None)]


@rule("rescale", "Measured by the norm given", takes_many_scales=True)
def _rescale(eqn: Equation, values: list[Any]) -> list[Any]:
    (value,), norm = values, eqn.params["forward"]
    if norm is None or not isinstance(value, Tensor):
        return values
    return [value.measured(norm)]


@rule("round_to_served served_exponent", "The weight's; it is rounded by its true value")
def _served(eqn: Equation, values: list[Any]) -> list[Any]:
    arrays = [value.value() if isinstance(value, Tensor) else value for value in values]
    if not paths.is_float(eqn.outvars[0].aval):
        return interpreter.bind(eqn, arrays)
    # The true value may lie outside the range of the result's dtype.
    rounded = interpreter.bind(eqn, arrays, dtype=FLOAT32)
    return results(eqn, values, rounded, largest(each.exponent for each in tensors_in(values[:1])))


@rule("cast_data", "The operand's; only the data is rounded", takes_many_scales=True)
def _cast(eqn: Equation, values: list[Any]) -> list[Any]:
    (value,), dtype = values, eqn.params["forward"]
    if dtype is None or not isinstance(value, Tensor):
        return values
    return [value.rounded_to(dtype, headroom=False)]
