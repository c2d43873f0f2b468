"""Widens a frozen weight only where it is used, and again there in the backward pass.

Until then the weight passes through calls, loops, checkpoints and `shard_map` in its frozen format.
So a scan over layers slices the codes, and neither pass keeps a wide copy. A grouped matmul gets
the codes themselves, and widens a few experts at a time.
"""

from collections.abc import Callable, Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
from flax import struct

from policies.compute import frozen_views, grouped
from policies.compute.autocast import Autocast
from policies.compute.value import Value
from policies.numerics import FrozenArray, Quantized, is_frozen
from policies.spec import Spec
from policies.tracing import Aval, Equation, Jaxpr, interpreter, primitives


class Deferred(struct.PyTreeNode):
    """The array of a `Value` that is a frozen weight which hasn't been widened yet.

    Attributes:
      held: a `FrozenArray`, or a bfloat16 array.
      views: the reshapes, casts and the like that it has been through. They run once it is widened.
    """

    held: Any
    views: tuple[Equation, ...] = struct.field(pytree_node=False, default=())


def weight(settings: Spec, name: str, held: Any, is_whole: bool) -> Value:
    """A weight as the model reads it: in the compute dtype of its `settings`, or else whole."""
    dtype = jnp.dtype("float32" if is_whole else settings.compute_dtype)
    if is_frozen(held) or (settings.frozen and held.dtype == jnp.bfloat16 and dtype != held.dtype):
        return Value(Deferred(held), dtype, name)
    return Value.from_array(held if is_whole else jnp.asarray(held, dtype), weight=name)


class Widening(Autocast):
    """`Autocast`, for values that may be `Deferred`."""

    _is_shard = False  # whether the current jaxpr is the body of a `shard_map`

    def enter(self, eqn: Equation, jaxpr: Jaxpr, iteration: jax.Array | None = None) -> Self:
        inner = super().enter(eqn, jaxpr, iteration)
        inner._is_shard = eqn.primitive.name == "shard_map"
        return inner

    def run(self, jaxpr: Jaxpr, values: Sequence[Value]) -> list[Value]:
        if not self._is_shard:
            return super().run(jaxpr, values)
        shards = [
            value.replace(array=Deferred(frozen_views.sized(value.array.held, var.aval)))
            if _is_deferred(value)
            else value
            for value, var in zip(values, jaxpr.invars, strict=True)
        ]
        return [self.widened(result) for result in super().run(jaxpr, shards)]

    def widened(self, value: Value) -> Value:
        if not _is_deferred(value):
            return value
        wide = value.replace(array=jnp.asarray(value.array.held[...], value.dtype))
        for eqn in value.array.views:
            (wide,) = self.apply(eqn, [wide])
        return wide

    def handler(self, eqn: Equation) -> Callable[..., list[Value]]:
        name, run = eqn.primitive.name, super().handler(eqn)

        def handle(rules: Widening, eqn: Equation, values: list[Value]) -> list[Value]:
            def use(values: list[Value]) -> list[Value]:
                if grouped.adopted(eqn).primitive is grouped.PRIMITIVE:
                    values = [values[0], _as_experts(values[1]), *values[2:]]
                return run(rules, eqn, [rules.widened(value) for value in values])

            if not any(map(_is_deferred, values)):
                return run(rules, eqn, values)
            if name in primitives.VIEWS and len(values) == 1:
                return [values[0].replace(array=_viewed(values[0].array, eqn))]
            if name not in interpreter.CONTROL_FLOW:
                # The checkpoint makes the backward pass widen the weight again.
                return jax.checkpoint(use)(values)
            if run is not interpreter.CONTROL_FLOW[name]:
                return use(values)
            if name == "shard_map":
                pairs = zip(values, eqn.params["in_specs"], strict=True)
                values = [rules._for_shards(v, eqn.params["mesh"], spec) for v, spec in pairs]
            return run(rules, eqn, values)

        return handle

    def _for_shards(self, value: Value, mesh: Any, spec: jax.P) -> Value:
        value = _settled(value)
        is_held = _is_deferred(value) and not value.array.views
        if is_held and frozen_views.divides(value.array.held, mesh, spec):
            return value
        return self.widened(value)

    def materialize(self, value: Value) -> Value:
        value = _settled(value)
        if _is_deferred(value) and not value.array.views:
            return value
        return super().materialize(self.widened(value))

    def unstack(self, value: Value) -> Value:
        held = value.array.held if _is_deferred(value) else None
        cuts_blocks = is_frozen(held) and held.axis == -held.ndim  # type: ignore[union-attr]
        return self.widened(value) if cuts_blocks else value

    def loop_invariant(self, value: Value) -> Value:
        return value if _is_deferred(value) else super().loop_invariant(value)

    def carry(self, value: Value, aval: Aval, like: Value | None) -> Value:
        return super().carry(self.widened(value), aval, like)

    def unify(self, value: Value, aval: Aval) -> Value:
        return super().unify(self.widened(value), aval)


def _is_deferred(value: Value) -> bool:
    return isinstance(value.array, Deferred)


def _settled(value: Value) -> Value:
    """`value`, with its views applied to what it holds, if all of them can be."""
    if not _is_deferred(value):
        return value
    held = value.array.held
    for eqn in value.array.views:
        if eqn.params.get("new_dtype") == value.dtype:  # Widening gives this dtype anyway.
            continue
        if (held := frozen_views.apply(eqn, held)) is None:
            return value
    return value.replace(array=Deferred(held))


def _as_experts(value: Value) -> Value:
    """Deferred kernels as a `Quantized`, if each expert can be decoded without the others."""
    value = _settled(value)
    if not _is_deferred(value) or value.array.views or value.array.held.ndim != 3:
        return value
    held = value.array.held
    if not is_frozen(held):
        return value.replace(array=Quantized(held, jnp.ones_like(held[:, :1, :1]), held.dtype.name))
    return value if held.axis == -held.ndim else value.replace(array=held)


def _viewed(deferred: Deferred, eqn: Equation) -> Deferred:
    if eqn.params.get("new_dtype") == eqn.invars[0].aval.dtype:  # The cast only drops a weak type.
        return deferred
    if eqn.primitive.name == "transpose" and not deferred.views:
        # `nnx.scan` transposes to bring the layers' axis first, and must then slice the codes.
        transpose = FrozenArray.transposed if is_frozen(deferred.held) else jnp.transpose
        return Deferred(transpose(deferred.held, eqn.params["permutation"]))
    return deferred.replace(views=(*deferred.views, eqn))
