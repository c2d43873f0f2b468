"""Gives a function a derivative that keeps few bytes between its two passes.

Left alone, JAX keeps the operands of every product in the backward pass: eight arrays for a
LayerNorm and a GELU. Here JAX linearizes the function as ever, and `split` then moves the line
between the passes back to the narrow arrays that those come from. Both passes run the same
operations on the same values as before.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero

from policies.compute import operations
from policies.compute.autocast import Autocast
from policies.compute.saved import deferred, packing, split
from policies.compute.saved.deferred import replaced
from policies.compute.saved.kinds import Kind, Kinds
from policies.compute.value import Value
from policies.errors import PolicyError
from policies.spec import Spec
from policies.tracing import Equation, Jaxpr, interpreter, parts, paths


@dataclasses.dataclass(frozen=True)
class _Site:
    """Where a function is called.

    Attributes:
      kinds: of its inputs.
      carry: in a scan, the inputs that each iteration must keep for itself; otherwise None.
      stack: the names of the scopes around it.
      is_looped: whether a loop parts its passes, so that the compiler can't share their work.
    """

    policy: Spec
    kinds: Sequence[Kind]
    carry: range | None = None
    stack: str = ""
    is_looped: bool = False


def evaluate(rules: Autocast, jaxpr: Jaxpr, values: Sequence[Value]) -> list[Value]:
    """`interpreter.evaluate`, with the derivative that the policy of `rules` asks for."""
    run = functools.partial(interpreter.evaluate, rules, jaxpr)
    arrays = jax.tree.leaves(values)
    if not any(isinstance(x, jax.core.Tracer) for x in (*arrays, *parts.whole(jaxpr)[1])):
        return run(values)
    if _uses_refs(jaxpr):  # what flows through one doesn't show in the jaxpr's variables
        if rules.policy.saves_in_fp8:
            raise PolicyError(
                "saved_activations='float8' can't follow values through a jax.Ref; "
                "use arrays, or saved_activations=None"
            )
        return run(values)
    closed, shapes = jax.make_jaxpr(run, return_shape=True)(values)
    part, consts = parts.whole(closed)
    kinds = [Kind.CONSTANT] * len(consts)
    kinds += [_kind_of(value, leaf) for value in values for leaf in jax.tree.leaves(value)]
    results = _call(_Site(rules.policy, kinds), part, [*consts, *arrays])
    return list(jax.tree.unflatten(jax.tree.structure(shapes), results))


def _uses_refs(jaxpr: Jaxpr) -> bool:
    """Outside kernels and custom derivatives, which keep their refs to themselves."""
    return any(
        any(isinstance(atom.aval, jax.ref.AbstractRef) for atom in eqn.invars)
        or (
            eqn.primitive.name in interpreter.CONTROL_FLOW
            and any(map(_uses_refs, interpreter.bodies(eqn)))
        )
        for eqn in interpreter.opened(jaxpr).eqns
    )


def _kind_of(value: Value, leaf: Any) -> Kind:
    if value.weight is not None:
        return Kind.WEIGHT
    return Kind.ACTIVATION if paths.is_float(leaf) else Kind.CONSTANT


def _call(site: _Site, part: parts.Part, arrays: Sequence[Any]) -> list[Any]:
    function = jax.custom_jvp(part.__call__)
    function.defjvp(functools.partial(_jvp, site, part), symbolic_zeros=True)
    return list(function(*arrays))


def _jvp(site: _Site, part: parts.Part, arrays: Sequence[Any], tangents: Sequence[Any]) -> Any:
    moving = [i for i, t in enumerate(tangents) if _moves(t)]
    moves = [tangents[i] for i in moving]
    rules = _Bodies(site, Kinds(part, site.kinds))

    def both(arrays: Sequence[Any], moves: Sequence[Any]) -> list[Any]:
        def run(*inputs: Any) -> Any:
            results = part.run(rules, replaced(arrays, moving, inputs))
            return [x if _is_inexact(x) else None for x in results], results

        _, push, results = jax.linearize(run, *(arrays[i] for i in moving), has_aux=True)
        return [*results, *(0 if change is None else change for change in push(*moves))]

    try:
        linearized, consts = parts.whole(jax.make_jaxpr(both)(arrays, moves))
    except ValueError:  # a rule may serve `jax.jvp` alone; any other error comes again
        inputs = [arrays[i] for i in moving]
        return jax.jvp(lambda *xs: part(*replaced(arrays, moving, xs)), inputs, moves)
    held = [*range(len(consts)), *(len(consts) + i for i in _held(site, moving))]
    kinds = [*[Kind.CONSTANT] * len(consts), *site.kinds]
    passes = split.split(site.policy, linearized, kinds, held, site.stack)

    outputs, count = _forward(passes, [*consts, *arrays]), len(part.outvars)
    results, kept = outputs[:count], outputs[count:]
    kept = replaced(kept, passes.packed, [packing.pack(kept[i]) for i in passes.packed])
    leaves, structure = jax.tree.flatten((kept, moves))
    owners = [i for i, value in enumerate(kept) for _ in jax.tree.leaves(value)]
    sources = [] if site.is_looped else [at for at, i in enumerate(owners) if i in passes.sources]
    linear = functools.partial(_linear, passes, structure)
    changes = deferred.call(linear, leaves, sources) if passes.moving else []
    zeros = [SymbolicZero(jax.typeof(result).to_tangent_aval()) for result in results]
    return results, replaced(zeros, passes.moving, changes)


def _forward(passes: split.Split, arrays: Sequence[Any]) -> list[Any]:
    """Where XLA skips a rounding, a maximum may not be among the values that were kept."""

    def rounded(variables: Sequence[Any], values: Sequence[Any]) -> list[Any]:
        pairs = zip(variables, values, strict=True)
        return [packing.rounded(x) if var in passes.rounded else x for var, x in pairs]

    class Rounding(parts.AsTraced):
        def handler(self, eqn: Equation) -> Callable[..., list[Any]]:
            return lambda _, eqn, values: rounded(eqn.outvars, interpreter.bind(eqn, values))

    return passes.forward.run(Rounding(), rounded(passes.forward.invars, arrays))


def _linear(passes: split.Split, structure: Any, *leaves: Any) -> list[Any]:
    kept, moves = structure.unflatten(leaves)
    unpacked = [packing.unpack(kept[i], passes.linear.invars[i].aval) for i in passes.packed]
    return passes.linear(*replaced(kept, passes.packed, unpacked), *moves)


def _is_inexact(x: Any) -> bool:
    return bool(jnp.issubdtype(jax.typeof(x).dtype, jnp.inexact))


def _moves(tangent: Any) -> bool:
    return not isinstance(tangent, SymbolicZero) and _is_inexact(tangent)


def _held(site: _Site, moving: Sequence[int]) -> list[int]:
    """The inputs that cost nothing to keep: weights, the batch, and what a scan doesn't carry."""
    if site.carry is not None:
        return [i for i in range(len(site.kinds)) if i not in site.carry]
    return [i for i, kind in enumerate(site.kinds) if kind != Kind.ACTIVATION or i not in moving]


class _Bodies(parts.AsTraced):
    """Gives the bodies of scans, branches and `shard_map`s such derivatives too."""

    def __init__(self, site: _Site, kinds: Kinds) -> None:
        self._site, self._kinds, self.name_stack = site, kinds, site.stack
        self._is_call = False

    def handler(self, eqn: Equation) -> Callable[..., list[Any]]:
        if split.has_bodies(eqn) and (self._site.policy.saves_in_fp8 or not _is_checkpoint(eqn)):
            return interpreter.CONTROL_FLOW[eqn.primitive.name]
        return super().handler(eqn)

    def enter(self, eqn: Equation, jaxpr: Jaxpr, iteration: jax.Array | None = None) -> Self:
        inner, carry, is_looped = super().enter(eqn, jaxpr), None, self._site.is_looped
        if eqn.primitive.name == "scan":
            carry = range(*interpreter.scan_inputs(eqn))
            is_looped = 0 < eqn.params["unroll"] <= eqn.params["length"] // 2
        kinds = self._kinds.entering(eqn, jaxpr)
        inner._site = _Site(self._site.policy, kinds, carry, inner.name_stack, is_looped)
        inner._is_call = eqn.primitive.name in interpreter.CALLS
        return inner

    def run(self, jaxpr: Jaxpr, values: Sequence[Any]) -> list[Any]:
        if self._is_call:
            self._kinds = Kinds(jaxpr, self._site.kinds)
            return super().run(jaxpr, values)
        part, consts = parts.whole(jaxpr)
        site, count = self._site, len(consts)
        carry = (
            None if site.carry is None else range(site.carry.start + count, site.carry.stop + count)
        )
        site = dataclasses.replace(site, kinds=[*[Kind.CONSTANT] * count, *site.kinds], carry=carry)
        return _call(site, part, [*consts, *values])


def _is_checkpoint(eqn: Equation) -> bool:
    """Whether the bodies of `eqn` only call checkpoints, which have chosen what to keep."""
    names = {e.primitive.name for b in interpreter.bodies(eqn) for e in interpreter.opened(b).eqns}
    return names <= operations.MOVEMENT | {"remat2", "convert_element_type"}
