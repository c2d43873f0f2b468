"""Rounds each weight once for its layer, as late as that allows.

A weight passes unrounded into calls, checkpoints and the scan that slices it. It is rounded before
any other loop, so a loop over tiles doesn't repeat the work, and before a `shard_map`, whose shards
might cut its blocks.
"""

from collections.abc import Callable, Collection, Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
from flax import struct
from jax import lax

from policies.compute import scopes
from policies.compute.higher_order import straight_through
from policies.compute.serving import views
from policies.compute.serving.adapters import Adapter
from policies.compute.serving.layouts import Axis
from policies.compute.serving.primitive import Unrounded
from policies.compute.value import Value
from policies.compute.widening import Deferred, Widening
from policies.errors import PolicyError
from policies.numerics import is_frozen
from policies.tracing import Equation, Jaxpr, interpreter, primitives

_ENTERED = primitives.CALLS | {"remat2", "cond"}


class _Both(struct.PyTreeNode):
    """A weight that a loop only reads. A model under another policy may share it, unrounded."""

    rounded: Value
    held: Any


class Serving(Widening):
    """`Widening`, for values that may be `Unrounded`."""

    def __init__(self, *args: Any, adapters: Collection[Adapter]) -> None:
        super().__init__(*args)
        self._firsts = {adapter.factors[0] for adapter in adapters}
        self._lasts = {adapter.factors[-1] for adapter in adapters}
        self._silenced: set[str] = set()  # those of `_lasts` that a matmul has read
        self._rounded: dict[Any, Value] = {}  # by the variables of the current jaxpr

    def enter(self, eqn: Equation, jaxpr: Jaxpr, iteration: jax.Array | None = None) -> Self:
        inner = super().enter(eqn, jaxpr, iteration)
        inner._rounded = {}
        return inner

    def widened(self, value: Value) -> Value:
        if isinstance(value.array, _Both):
            return value.array.rounded
        if isinstance(value.array, Unrounded):
            return value.replace(array=value.array.rounded(value.dtype))
        return super().widened(value)

    def materialize(self, value: Value) -> Value:
        return value if _is_waiting(value) else super().materialize(value)

    def loop_invariant(self, value: Value) -> Value:
        if not isinstance(both := value.array, _Both):
            return super().loop_invariant(value)
        return value.replace(array=both.replace(rounded=super().loop_invariant(both.rounded)))

    def handler(self, eqn: Equation) -> Callable[..., list[Value]]:
        run = super().handler(eqn)

        def handle(rules: Serving, eqn: Equation, values: list[Value]) -> list[Value]:
            if not any(map(_is_waiting, values)):
                return run(rules, eqn, values)
            if scopes.has(rules.stack_at(eqn), scopes.NESTED):
                return run(rules, eqn, [_as_stored(value) for value in values])
            if eqn.primitive.name in _ENTERED:
                return run(rules, eqn, values)
            if eqn.primitive.name == "scan":
                return run(rules, eqn, rules._for_scan(eqn, values))
            if (result := views.moved(eqn, values) or views.looked_up(eqn, values)) is not None:
                return [result]
            return run(rules, eqn, list(map(rules._once, eqn.invars, values)))

        return handle

    def apply(self, eqn: Equation, values: list[Value]) -> list[Value]:
        """An adapter is part of its rounded weight, so its own matmuls give only its gradients."""
        if eqn.primitive.name not in primitives.MATMULS:
            return super().apply(eqn, values)
        read = {value.weight for value in values}
        if read & self._firsts:
            values = [v if v.weight in self._firsts else lax.stop_gradient(v) for v in values]
        (result,) = super().apply(eqn, values)
        if not (lasts := self._lasts.intersection(read)):
            return [result]
        self._silenced.update(lasts)
        return [result.replace(array=straight_through(jnp.zeros_like(result.array), result.array))]

    def check_adapters(self, used: Collection[str | None]) -> None:
        """Refuses a call in which one of the `used` factors would have counted twice."""
        if missed := self._lasts.intersection(used) - self._silenced:
            raise PolicyError(
                f"serving can't follow the adapter {min(missed)} to its matmul, as when a loop "
                "carries it; let the loop close over it, or give its layer an override with "
                "serving=None"
            )

    def _once(self, atom: Any, value: Value) -> Value:
        if not _is_waiting(value):
            return value
        if atom not in self._rounded:
            self._rounded[atom] = self.widened(value)
        return self._rounded[atom]

    def _for_scan(self, eqn: Equation, values: Sequence[Value]) -> list[Value]:
        first_carry, first_x = interpreter.scan_inputs(eqn)

        def entering(place: int, value: Value) -> Value:
            if not _is_waiting(value) or (place >= first_x and _is_sliced(value.array)):
                return value
            rounded = self._once(eqn.invars[place], value)
            if place >= first_carry or not _has_nested_policy(eqn):
                return rounded
            return value.replace(array=_Both(rounded, value.array.held))

        return [entering(place, value) for place, value in enumerate(values)]


def _is_waiting(value: Value) -> bool:
    return isinstance(value.array, Unrounded | _Both)


def _is_sliced(weight: Any) -> bool:
    """Whether a scan over the first axis of `weight` gets whole matrices."""
    return isinstance(weight, Unrounded) and weight.layout[0] in (Axis.SCANNED, Axis.STACK)


def _has_nested_policy(eqn: Equation) -> bool:
    return any(
        scopes.has(inner.source_info.name_stack, scopes.NESTED) or _has_nested_policy(inner)
        for body in interpreter.bodies(eqn)
        for inner in body.eqns
    )


def _as_stored(value: Value) -> Value:
    if not _is_waiting(value):
        return value
    if is_frozen(held := value.array.held):
        return Value(Deferred(held), jnp.dtype("float32"), value.weight)
    return Value.from_array(held, weight=value.weight)
