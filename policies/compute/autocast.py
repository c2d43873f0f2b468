"""Runs a jaxpr that was traced in float32 in a policy's compute dtype.

Tracing in float32 lets any model that runs as written run here too: the policy can't change the
traced type of a loop's carry or of a branch, and no constant is rounded.
"""

import contextlib
import math
import warnings
from collections.abc import Callable, Collection
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax import lax

from policies.compute import (
    custom_derivatives,
    grouped,
    lookup,
    operations,
    quantized_matmul,
    scopes,
)
from policies.compute.stats import TENSORS, StatsTable
from policies.compute.value import Value
from policies.errors import EscapedMatmulWarning, PolicyError
from policies.numerics import Quantized
from policies.scaling import hints
from policies.spec import Spec, routers
from policies.spec.base import PRESETS
from policies.spec.spared import Spared
from policies.tracing import Aval, Equation, Jaxpr, enclosing, interpreter, paths, primitives
from policies.tracing.interpreter import bind


class Autocast(interpreter.Rules[Value]):
    """The interpreter's rules that choose each operation's dtype."""

    def __init__(
        self,
        policy: Spec,
        jaxpr: Jaxpr,
        narrow_outputs: list[bool],
        stats: StatsTable | None,
        routers: Collection[str],
        spared: Spared,
    ) -> None:
        self.policy, self._routers, self._spared = policy, routers, spared
        self._name = policy.name if policy.name in PRESETS else "custom"
        self.counts_iterations = stats is not None
        self._cursor = stats.begin(jaxpr) if stats else None
        self.scopes: set[str] = set()  # every scope seen so far, to check overrides against
        self._narrow = operations.narrow_uses(jaxpr, narrow_outputs)
        self._straight_through = enclosing.needs_more_than_a_gradient()

    def enter(self, eqn: Equation, jaxpr: Jaxpr, iteration: jax.Array | None = None) -> Self:
        inner = super().enter(eqn, jaxpr)
        inner._cursor = self._cursor.enter(eqn, jaxpr, iteration) if self._cursor else None
        outputs = operations.narrow_outputs(eqn, jaxpr, self._narrow)
        inner._narrow = operations.narrow_uses(jaxpr, outputs)
        return inner

    def lift(self, array: Any) -> Value:
        return Value.from_array(array)

    def materialize(self, value: Value) -> Value:
        return value.replace(array=value.rounded())

    def loop_invariant(self, value: Value) -> Value:
        # The loop sums this value's gradient over its iterations, and must do so in float32.
        return value.replace(array=value.astype(jnp.float32)) if value.narrow else value

    def carry(self, value: Value, aval: Aval, like: Value | None) -> Value:
        return Value.from_array(value.rounded()) if like is None else value.like(like)

    def unify(self, value: Value, aval: Aval) -> Value:
        return Value.from_array(value.astype(aval.dtype))

    def handler(self, eqn: Equation) -> Callable[..., list[Value]]:
        stack, name, run = self.stack_at(eqn), eqn.primitive.name, super().handler(eqn)
        is_kernel = scopes.MATMUL in stack  # `fused` puts its kernel in this scope.
        if is_kernel or scopes.has(stack, scopes.NESTED):
            return lambda _, eqn, values: [Value.from_array(r) for r in _as_traced(eqn, values)]
        if scopes.has(stack, scopes.FLOAT32) and name not in primitives.MOVEMENT:
            return lambda rules, eqn, values: run(rules, eqn, _widened(eqn, values))
        return run

    def apply(self, eqn: Equation, values: list[Value]) -> list[Value]:
        name = eqn.primitive.name
        if name in primitives.MATMULS:
            return [Value.from_array(self._matmul(eqn, values))]
        if operations.needs_policy_inside(eqn):
            return custom_derivatives.rebuild(self, eqn, values)
        if all(getattr(out.aval, "dtype", None) == jnp.float32 for out in eqn.outvars):
            if name == "convert_element_type" and eqn.invars[0].aval.dtype == jnp.float32:
                return values  # The cast only drops a weak type.
            if name in primitives.MOVEMENT and len(values) and values[0].narrow:
                return _move(eqn, values)
            if operations.is_elementwise(eqn):
                return self._elementwise(eqn, values)
        if any(interpreter.matmuls_inside(eqn)) and not self._is_in_float32(eqn):
            self._escapes(eqn)
        keeps_identity = name in primitives.MOVES_AND_CASTS
        weight = values[0].weight if name in primitives.COPIES else None
        logarithmic = operations.is_logarithm(eqn) or (keeps_identity and values[0].logarithmic)
        results = _as_traced(eqn, values)
        return [Value.from_array(r, weight=weight, logarithmic=logarithmic) for r in results]

    def _is_in_float32(self, eqn: Equation) -> bool:
        return scopes.has(self.stack_at(eqn), scopes.FLOAT32)

    def _settings(self, eqn: Equation, *weights: str) -> Spec:
        if self._is_in_float32(eqn):
            return Spec()
        scope = paths.scope_of(self.stack_at(eqn)) if self.policy.overrides else ""
        self.scopes.add(scope)
        if router := next((name for name in weights if name in self._routers), None):
            return routers.settings(self.policy, router, self._routers)
        return self.policy.at(scope, *weights)

    def _escapes(self, eqn: Equation) -> None:
        """Warns, or raises if strict, that the policy can't reach the matmuls inside `eqn`."""
        message = (
            f"the matmuls inside {eqn.primitive.name} at {interpreter.user_line(eqn)} don't follow "
            f"{self.policy.name}; call a kernel through policies.fused, or keep them as they "
            "are with policies.in_float32()"
        )
        if self.policy.strict:
            raise PolicyError(message)
        if self.policy.compute_dtype != "float32" or self.policy.recipes:
            warnings.warn(message, EscapedMatmulWarning, stacklevel=2)

    def _matmul(self, written: Equation, values: list[Value]) -> jax.Array:
        eqn = grouped.adopted(written)
        if not all(_is_unquantized(value) for value in values[:2]):
            return _as_traced(eqn, values)[0]
        weights = [value.weight for value in values if value.weight is not None]
        if not weights and operations.is_outer_product(eqn):
            return operations.outer_product(eqn, *(v.astype(jnp.float32) for v in values))
        settings = self._settings(eqn, *weights)
        label = weights[0] if weights else paths.scope_of(self.stack_at(eqn))
        dtype = jnp.dtype(settings.compute_dtype)
        # A matmul whose operands the user made narrow keeps the result's dtype that it asked for.
        is_users_dtype = all(var.aval.dtype.itemsize < 4 for var in eqn.invars[:2])
        asked = eqn.outvars[0].aval.dtype
        wanted = asked if is_users_dtype or asked.itemsize < 4 else dtype
        # The backward pass must read a router's input unrounded, or it may choose other experts.
        is_exact = label in self._routers and settings.saved_activations is None
        with (
            scopes.in_float32() if is_exact else contextlib.nullcontext(),
            paths.absolute_scope(label),
            jax.named_scope(f"{scopes.MATMUL}/{self._name}"),
        ):
            operands = [_operand(value, dtype) for value in values]
            is_empty = any(0 in var.aval.shape for var in eqn.invars)
            if not is_empty and self._quantizes(eqn, settings, weights):
                return self._quantized(written, settings, values, operands, label).astype(wanted)
            precision = None
            if dtype == jnp.float32:
                # By default, accelerators round float32 operands to bfloat16 or TF32.
                precision = (lax.Precision.HIGHEST,) * 2
                if self.policy.propagates:
                    operands[:2] = [_cast(x, dtype, gradient=dtype) for x in operands[:2]]
            total = wanted if wanted.itemsize > dtype.itemsize else dtype
            if eqn.primitive is grouped.PRIMITIVE:
                return grouped.bind(eqn, operands, total, precision).astype(wanted)
            (result,) = bind(eqn, operands, precision=precision, preferred_element_type=total)
            return result.astype(wanted)

    def _quantizes(self, eqn: Equation, settings: Spec, weights: list[str]) -> bool:
        """Whether `eqn` is quantized. If the recipe can't take it, it keeps the compute dtype."""
        if settings.fp8 is None or not (weights or settings.fp8.attention):
            return False
        if any(self._spared(settings.fp8, name) for name in weights):
            return False
        # JAX must transpose this matmul, and it can't transpose a rounding.
        if scopes.has(self.stack_at(eqn), scopes.TANGENT):
            return False
        is_taken = quantized_matmul.takes(settings.fp8, eqn)
        if self.policy.strict and not is_taken:
            raise PolicyError(
                f"{eqn.primitive.name} at {interpreter.user_line(eqn)} can't run under "
                f"{settings.fp8}, and the policy is strict; use Fp8(scaling='current'), or give "
                "it an Override with fp8=None"
            )
        return is_taken

    def _quantized(
        self, eqn: Equation, settings: Spec, values: list[Value], operands: list[Any], label: str
    ) -> jax.Array:
        for side, value in enumerate(values[:2]):
            if value.weight is not None and settings.gradient_dtype is not None:
                # Narrow the weight's gradient where it is made, so a scan stacks it narrow.
                operands[side] = _cast(operands[side], None, gradient=settings.gradient_dtype)
        row, rates = None, False
        if self._cursor is not None:
            sides = ["input" if value.weight is None else "weight" for value in values[:2]]
            tensors = (*sides, TENSORS[2]) if len(set(sides)) == 2 else TENSORS
            row, rates = self._cursor.row(eqn, label, tensors), self._cursor.stats.rates
        assert settings.fp8 is not None
        weights = [side for side, value in enumerate(values[:2]) if value.weight is not None]
        is_wide = scopes.has(self.stack_at(eqn), scopes.WIDE_FORWARD)
        eqn = grouped.adopted(eqn)  # The cursor knows only the equation as it was written.
        return quantized_matmul.matmul(
            settings.fp8, eqn, operands, weights, row, rates, self._straight_through, is_wide
        )

    def _elementwise(self, eqn: Equation, values: list[Value]) -> list[Value]:
        floats = [value for value in values if paths.is_float(value)]
        tensors = [value for value in floats if jnp.ndim(value.array)]
        only_weights = bool(tensors) and all(value.weight is not None for value in tensors)
        weight = tensors[0].weight if only_weights else None
        logarithmic = any(value.logarithmic for value in tensors)
        # A narrow weight alone doesn't make an activation narrow. For example, a norm's scale times
        # its float32 statistic stays float32.
        narrows = any(v.narrow and (only_weights or v.weight is None) for v in tensors)
        narrows = narrows and not logarithmic and any(out in self._narrow for out in eqn.outvars)
        narrows = narrows or scopes.has(self.stack_at(eqn), scopes.CAST)
        dtype = jnp.dtype(self._settings(eqn, weight or "").compute_dtype if narrows else "float32")

        # If the operands are broadcast, the backward pass sums over the copies, which needs
        # float32.
        joins = eqn.primitive.name in primitives.JOINS
        alike = joins or len({jnp.shape(value.array) for value in floats}) == 1
        runs_narrow = narrows and alike and eqn.primitive.name != "custom_jvp_call"
        if runs_narrow and all(value.dtype == dtype for value in floats):
            results = bind(eqn, [value.rounded() for value in values])
        else:
            results = _as_traced(eqn, values)
        return [Value(result, dtype, weight, logarithmic) for result in results]


def _is_unquantized(value: Value) -> bool:
    """Whether `value` is a float of 16 bits or more, and so not already quantized."""
    return paths.is_float(value) and value.dtype.itemsize > 1


def _operand(value: Value, dtype: Any) -> Any:
    """A matmul's operand in `dtype`. A grouped matmul widens frozen kernels itself."""
    is_cast = paths.is_float(value) and not isinstance(value.array, Quantized)
    return value.astype(dtype) if is_cast else value.array


def _cast(operand: Any, dtype: Any, gradient: Any) -> Any:
    if isinstance(operand, Quantized):
        return operand
    return hints.cast(operand, dtype, gradient=gradient)


def _widened(eqn: Equation, values: list[Value]) -> list[Value]:
    """`values` in the dtypes that they were traced with."""
    return [
        v.replace(array=v.astype(var.aval.dtype), dtype=var.aval.dtype) if v.narrow else v
        for v, var in zip(values, eqn.invars, strict=True)
    ]


def _as_traced(eqn: Equation, values: list[Value]) -> list[Any]:
    """Runs `eqn` in the dtypes that it was traced with."""
    pairs = zip(values, eqn.invars, strict=True)
    return bind(
        eqn, [v.astype(var.aval.dtype) if paths.is_float(v) else v.array for v, var in pairs]
    )


def _move(eqn: Equation, values: list[Value]) -> list[Value]:
    """Runs a data-movement primitive on a narrow value, which keeps its dtype."""
    source, *indices = values
    if eqn.primitive.name == "gather":
        rows = lookup.gather(eqn, source.array, indices[0].array)
        return [source.replace(array=rows, weight=None)]
    grows = math.prod(eqn.outvars[0].aval.shape) > jnp.size(source.array)
    # The backward pass sums over the copies, which needs float32. An all-gather is the exception,
    # since it should send few bytes.
    if grows and eqn.primitive.name not in primitives.ALL_GATHERS:
        results = _as_traced(eqn, values)
    else:
        results = bind(eqn, [value.array for value in values])
    return [source.replace(array=result) for result in results]
