"""Quantizes each weight once a step, before the loop over microbatches.

XLA moves invariant work out of a loop, but not out of the scan over layers inside it. So this
quantizes all the layers beforehand, and the loops then read their slices.
"""

from collections.abc import Callable, Sequence
from typing import Any, Self

import jax
from flax import struct
from jax import lax
from jax.extend import core

from policies.compute import scopes
from policies.compute.saved import cut
from policies.tracing import Equation, Function, Jaxpr, PyTree, interpreter, parts

# Hoisted results, by the ids of the equations that lead to them. Each scan on the way wraps a
# result in {"all": ...} if its iterations share it, and otherwise stacks it in {"each": ...}.
Hoisted = dict[tuple[int, ...], Any]

_ENTERED = interpreter.CALLS | {"scan", "remat2"}
# With the cheap operations, these are all that a scale is worked out by.
_FOR_SCALES = frozenset(
    "reduce_max reduce_sum bitcast_convert_type shift_left shift_right_arithmetic".split()
)


class _Invariant(struct.PyTreeNode):
    """An array that is the same in all microbatches."""

    array: Any
    of_weights: bool = struct.field(pytree_node=False, default=False)


def quantizing_once(fn: Function, params: PyTree, batch: PyTree) -> PyTree:
    """`fn(params, batch)`, with the quantized forms of `params` made before any loop."""
    closed, shapes = jax.make_jaxpr(fn, return_shape=True)(params, batch)
    (part, consts), weights = parts.whole(closed), jax.tree.leaves(params)
    examples = jax.tree.leaves(batch)
    inputs = [*map(_Invariant, consts), *(_Invariant(w, of_weights=True) for w in weights)]
    hoisted = jax.jit(lambda inputs: _hoist(part, inputs + [None] * len(examples), "")[1])(inputs)
    results = part.run(_Reading(hoisted), [*consts, *weights, *examples])
    return jax.tree.unflatten(jax.tree.structure(shapes), results)


def _hoist(closed: Any, inputs: Sequence[Any], stack: str) -> tuple[list[Any], Hoisted]:
    """Runs what it can of a jaxpr. An input or an output is None unless it is `_Invariant`."""
    jaxpr, hoisted = interpreter.opened(closed), {}
    env = dict(zip(jaxpr.invars, inputs, strict=True))

    def read(atom: Any) -> Any:
        return _Invariant(atom.val) if isinstance(atom, core.Literal) else env.get(atom)

    for eqn in jaxpr.eqns:
        name, here = eqn.primitive.name, f"{stack}/{eqn.source_info.name_stack}"
        values = [read(atom) for atom in eqn.invars]
        is_quantizing = scopes.MATMUL in here and not _multiplies(eqn)
        if name in _ENTERED:
            body = interpreter.body_of(eqn)
            results, inside = (
                _scan(eqn, values, here) if name == "scan" else _hoist(body, values, here)
            )
            hoisted.update({(id(eqn), *path): result for path, result in inside.items()})
        elif name == "optimization_barrier":
            results = values
        elif all(values) and not eqn.effects and (is_quantizing or _may_run_early(eqn)):
            with eqn.ctx.manager:
                arrays = interpreter.bind(eqn, [value.array for value in values])
            of_weights = any(value.of_weights for value in values)
            results = [_Invariant(array, of_weights) for array in arrays]
            if of_weights and is_quantizing and _is_worth_keeping(eqn):
                hoisted[(id(eqn),)] = arrays
        else:
            continue
        env.update(zip(eqn.outvars, results, strict=True))
    return [read(atom) for atom in jaxpr.outvars], hoisted


def _scan(eqn: Equation, values: list[Any], stack: str) -> tuple[list[Any], Hoisted]:
    first_carry, first_x = interpreter.scan_inputs(eqn)
    carry, xs = [None] * (first_x - first_carry), values[first_x:]

    def body(xs: list[Any]) -> tuple[list[Any], Hoisted]:
        return _hoist(interpreter.body_of(eqn), [*values[:first_carry], *carry, *xs], stack)

    _, shared = body([None] * len(xs))
    results, stacked = jax.vmap(body, axis_size=eqn.params["length"])(xs)
    hoisted = {path: {"each": result} for path, result in stacked.items()}
    hoisted.update({path: {"all": result} for path, result in shared.items()})
    return [*carry, *results[len(carry) :]], hoisted


def _multiplies(eqn: Equation) -> bool:
    return eqn.primitive.name in interpreter.MATMULS or any(interpreter.matmuls_inside(eqn))


def _may_run_early(eqn: Equation) -> bool:
    name = eqn.primitive.name
    if name in ("sharding_constraint", "reshard"):  # it would gather all the layers at once
        return False
    return name in _FOR_SCALES or cut.is_cheap(eqn)


def _is_worth_keeping(eqn: Equation) -> bool:
    """Whether `eqn` gives narrow elements or a maximum. All else is cheap to make again."""
    if eqn.primitive.name == "convert_element_type":
        return bool(eqn.outvars[0].aval.dtype.itemsize == 1)
    return eqn.primitive.name in ("reduce_max", "cond")  # delayed scaling's is in a branch


class _Reading(parts.AsTraced):
    """Gives an equation's hoisted result, and leaves what led to it as dead code."""

    counts_iterations = True

    def __init__(self, hoisted: Hoisted) -> None:
        self._hoisted = hoisted

    def handler(self, eqn: Equation) -> Callable[..., list[Any]]:
        if (id(eqn),) in self._hoisted:
            return lambda *_: self._hoisted[(id(eqn),)]
        if any(path[0] == id(eqn) for path in self._hoisted):
            return interpreter.CONTROL_FLOW[eqn.primitive.name]
        return super().handler(eqn)

    def enter(self, eqn: Equation, jaxpr: Jaxpr, iteration: jax.Array | None = None) -> Self:
        def own(result: Any) -> Any:
            if iteration is None:
                return result
            if "all" in result:
                return result["all"]
            return jax.tree.map(
                lambda x: lax.dynamic_index_in_dim(x, iteration, keepdims=False), result["each"]
            )

        inner = super().enter(eqn, jaxpr)
        inner._hoisted = {p[1:]: own(r) for p, r in self._hoisted.items() if p[0] == id(eqn)}
        return inner
