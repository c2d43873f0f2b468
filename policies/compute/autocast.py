"""Runs a jaxpr that was traced in float32 in a policy's compute dtype.

Tracing in float32 means that any model that runs as written runs here: no loop's carry and no
branch changes its type under it, and no constant is rounded.
"""

import math
import warnings
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax import lax

from policies.compute import custom_derivatives, lookup, operations, quantized_matmul
from policies.compute.stats import TENSORS, StatsTable
from policies.compute.value import Value
from policies.errors import EscapedMatmulWarning, PolicyError
from policies.spec import Spec
from policies.tracing import Aval, Equation, Jaxpr, interpreter, paths
from policies.tracing.interpreter import bind

# The scope around each matmul that follows a policy. It survives differentiation.
FOLLOWED = "policy_matmul"


class Autocast(interpreter.Rules[Value]):
    def __init__(
        self, policy: Spec, jaxpr: Jaxpr, narrow_outputs: list[bool], stats: StatsTable | None
    ) -> None:
        self.policy = policy
        self.counts_iterations = stats is not None
        self._cursor = stats.begin(jaxpr) if stats else None
        self.scopes: set[str] = set()  # all that the walk has met, for checking overrides
        self._narrow = operations.narrow_uses(jaxpr, narrow_outputs)

    def enter(self, eqn: Equation, jaxpr: Jaxpr, iteration: jax.Array | None = None) -> Self:
        inner = super().enter(eqn, jaxpr)
        inner._cursor = self._cursor.enter(eqn, jaxpr, iteration) if self._cursor else None
        inner._narrow = operations.narrow_uses(
            jaxpr, operations.narrow_outputs(eqn, jaxpr, self._narrow)
        )
        return inner

    def lift(self, array: Any) -> Value:
        return Value.of(array)

    def materialize(self, value: Value) -> Value:
        return value.replace(array=value.rounded())

    def loop_invariant(self, value: Value) -> Value:
        # The loop sums this value's gradient over its iterations, and must do so in float32.
        return value.replace(array=value.astype(jnp.float32)) if value.narrow else value

    def carry(self, value: Value, aval: Aval, like: Value | None) -> Value:
        return Value.of(value.rounded()) if like is None else value.like(like)

    def unify(self, value: Value, aval: Aval) -> Value:
        return Value.of(value.astype(aval.dtype))

    def apply(self, eqn: Equation, values: list[Value]) -> list[Value]:
        name = eqn.primitive.name
        if name in interpreter.MATMULS:
            return [self._matmul(eqn, values)]
        if any(interpreter.bodies(eqn)) and FOLLOWED in self.stack_at(eqn):
            return [Value.of(result) for result in _as_traced(eqn, values)]  # a fused kernel
        if name in interpreter.CUSTOM_DERIVATIVES and not operations.is_elementwise(eqn):
            return custom_derivatives.rebuild(self, eqn, values)
        if all(getattr(out.aval, "dtype", None) == jnp.float32 for out in eqn.outvars):
            if name == "convert_element_type" and eqn.invars[0].aval.dtype == jnp.float32:
                return values  # only drops a weak type
            if name in operations.MOVEMENT and len(values) and values[0].narrow:
                return _move(eqn, values)
            if operations.is_elementwise(eqn):
                return self._elementwise(eqn, values)
        if any(interpreter.matmuls_inside(eqn)):
            self._escapes(eqn)
        keeps_identity = name in operations.MOVEMENT or name == "convert_element_type"
        weight = values[0].weight if keeps_identity and name != "gather" else None
        logarithmic = name in operations.LOGARITHMS or (keeps_identity and values[0].logarithmic)
        results = _as_traced(eqn, values)
        return [Value.of(r, weight=weight, logarithmic=logarithmic) for r in results]

    def _settings(self, eqn: Equation, *weights: str) -> Spec:
        if not self.policy.overrides:
            return self.policy
        scope = paths.scope_of(self.stack_at(eqn))
        self.scopes.add(scope)
        return self.policy.at(scope, *weights)

    def _escapes(self, eqn: Equation) -> None:
        message = (
            f"the matmuls inside {eqn.primitive.name} at {interpreter.user_line(eqn)} don't follow "
            f"{self.policy.name}; cast their operands yourself, or transform the inner function"
        )
        if self.policy.strict:
            raise PolicyError(message)
        if self.policy.compute_dtype != "float32" or self.policy.recipes:
            warnings.warn(message, EscapedMatmulWarning, stacklevel=2)

    def _matmul(self, eqn: Equation, values: list[Value]) -> Value:
        stack = self.stack_at(eqn)
        # A policy further in has been here, or the user has quantized the operands.
        if FOLLOWED in stack or not all(_is_ordinary(value) for value in values[:2]):
            return Value.of(_as_traced(eqn, values)[0])
        weights = [value.weight for value in values if value.weight is not None]
        if not weights and operations.is_outer_product(eqn):
            return Value.of(operations.outer_product(eqn, *(v.astype(jnp.float32) for v in values)))
        settings = self._settings(eqn, *weights)
        dtype, recipe = jnp.dtype(settings.compute_dtype), settings.fp8
        label = weights[0] if weights else paths.scope_of(stack)
        with paths.absolute_scope(label), jax.named_scope(FOLLOWED):
            operands = [v.astype(dtype) if paths.is_float(v) else v.array for v in values]
            if recipe is None or not (weights or recipe.attention):
                # Unless told, accelerators round float32 operands to bfloat16 or TF32.
                precision = (lax.Precision.HIGHEST,) * 2 if dtype == jnp.float32 else None
                (result,) = bind(eqn, operands, precision=precision, preferred_element_type=dtype)
                return Value.of(result)

            left, right = (
                quantized_matmul.store_gradient_as(
                    array, None if value.weight is None else settings.gradient_dtype
                )
                for array, value in zip(operands[:2], values, strict=False)
            )
            row, rates = None, False
            if self._cursor is not None:
                sides = ["input" if value.weight is None else "weight" for value in values[:2]]
                tensors = (*sides, TENSORS[2]) if len(set(sides)) == 2 else TENSORS
                row, rates = self._cursor.row(eqn, label, tensors), self._cursor.stats.rates
            return Value.of(quantized_matmul.matmul(recipe, eqn, left, right, row, rates))

    def _elementwise(self, eqn: Equation, values: list[Value]) -> list[Value]:
        floats = [value for value in values if paths.is_float(value)]
        tensors = [value for value in floats if jnp.ndim(value.array)]
        of_weights = bool(tensors) and all(value.weight is not None for value in tensors)
        weight = tensors[0].weight if of_weights else None
        logarithmic = any(value.logarithmic for value in tensors)
        # A weight alone narrows nothing: a norm's scale times its statistic stays float32.
        narrows = any(v.narrow and (of_weights or v.weight is None) for v in tensors)
        narrows = narrows and not logarithmic and any(out in self._narrow for out in eqn.outvars)
        dtype = jnp.dtype(self._settings(eqn, weight or "").compute_dtype if narrows else "float32")

        # With broadcasting, the backward pass holds a sum, which must be float32.
        joins = eqn.primitive.name in ("concatenate", "dynamic_update_slice")
        alike = joins or len({jnp.shape(value.array) for value in floats}) == 1
        native = narrows and alike and eqn.primitive.name != "custom_jvp_call"
        if native and all(value.dtype == dtype for value in floats):
            results = bind(eqn, [value.rounded() for value in values])
        else:
            results = _as_traced(eqn, values)
        return [Value(result, dtype, weight, logarithmic) for result in results]


def _is_ordinary(value: Value) -> bool:
    return paths.is_float(value) and value.dtype.itemsize > 1


def _as_traced(eqn: Equation, values: list[Value]) -> list[Any]:
    pairs = zip(values, eqn.invars, strict=True)
    return bind(
        eqn, [v.astype(var.aval.dtype) if paths.is_float(v) else v.array for v, var in pairs]
    )


def _move(eqn: Equation, values: list[Value]) -> list[Value]:
    source, *indices = values
    if eqn.primitive.name == "gather":
        return [
            source.replace(array=lookup.gather(eqn, source.array, indices[0].array), weight=None)
        ]
    if math.prod(eqn.outvars[0].aval.shape) > jnp.size(source.array):
        results = _as_traced(eqn, values)  # the backward pass sums over the copies
    else:
        results = bind(eqn, [value.array for value in values])
    return [source.replace(array=result) for result in results]
