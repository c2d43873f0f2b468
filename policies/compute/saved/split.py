"""Splits a linearized function into its two passes, with as little as possible between them."""

import dataclasses
from collections.abc import Collection, Sequence
from typing import Any

import jax

from policies.compute.saved import cut, packing, tolerance
from policies.compute.saved.kinds import Kind, Kinds
from policies.spec import Spec
from policies.tracing import Equation, interpreter, parts

NESTED = frozenset({"scan", "cond", "shard_map"})  # their bodies are split in their turn


@dataclasses.dataclass(frozen=True)
class Split:
    """The two passes.

    Attributes:
      forward: gives the function's results, and then the values to keep.
      linear: takes the kept values and the tangents, and gives the tangents that aren't zero.
      moving: which of the results those tangents belong to.
      packed: which of the kept values go into fp8.
      sources: which of the kept values are activations that something is recomputed from.
    """

    forward: parts.Part
    linear: parts.Part
    moving: list[int]
    packed: list[int]
    sources: list[int]


def split(
    policy: Spec, both: parts.Part, inputs: Sequence[Kind], held: Collection[int], stack: str
) -> Split:
    """Splits `both`, which maps inputs and tangents to results and as many tangents.

    Args:
      policy: says what goes into fp8.
      both: none of its equations gives both a result and a tangent.
      inputs: the kinds of its inputs before the tangents.
      held: those inputs that are in memory anyway, and cost nothing to keep.
      stack: the names of the scopes around it.
    """
    primals, tangents = both.invars[: len(inputs)], both.invars[len(inputs) :]
    results, changes = (both.outvars[at] for at in _halves(len(both.outvars)))
    is_linear = parts.downstream(both.eqns, tangents)
    moving = [i for i, atom in enumerate(changes) if is_linear.intersection(parts.variables([atom]))]
    changes = [changes[i] for i in moving]
    forward = [eqn for eqn in both.eqns if is_linear.isdisjoint(parts.variables(eqn.invars))]
    linear = [eqn for eqn in both.eqns if not is_linear.isdisjoint(parts.variables(eqn.invars))]
    linear = parts.upstream(linear, changes)
    needed = [var for var in _read_by(linear) if var not in is_linear]

    kinds = Kinds(parts.Part(primals, forward, []), inputs)
    cheap = parts.upstream(cut.recomputable(forward, kinds), needed)
    free = {primals[i] for i in held}
    settled = free | _kept_by_bodies(forward, results)
    exact = None
    if policy.saves_in_fp8:
        exact = tolerance.needs(policy, parts.Part([], cheap + linear, []), tangents, stack)

    def packs(var: Any) -> bool:
        if exact is None or exact.get(var) or var in settled or kinds[var] != Kind.ACTIVATION:
            return False
        return packing.can_pack(var.aval) and not _is_offloaded(var)

    def cost(var: Any) -> int:
        if var in free:
            return 0
        return packing.size(var.aval) if packs(var) else packing.unpacked_size(var.aval)

    kept = cut.cheapest(needed, cheap, cost)
    again = parts.upstream(cheap, needed, kept)
    packed = [i for i, var in enumerate(kept) if packs(var)]
    sources = {var for var in _read_by(again) if kinds[var] == Kind.ACTIVATION}
    return Split(
        parts.Part(primals, parts.upstream(forward, [*results, *kept]), [*results, *kept]),
        parts.Part([*kept, *tangents], again + linear, changes),
        moving,
        packed,
        [i for i, var in enumerate(kept) if var in sources or i in packed],
    )


def _halves(count: int) -> tuple[slice, slice]:
    return slice(count // 2), slice(count // 2, None)


def _read_by(eqns: Sequence[Equation]) -> list[Any]:
    return list(dict.fromkeys(var for eqn in eqns for var in parts.variables(eqn.invars)))


def has_bodies(eqn: Equation) -> bool:
    """Whether `eqn` is, or calls, control flow whose bodies choose what they keep."""
    name = eqn.primitive.name
    return name in NESTED or (name in interpreter.CALLS and any(interpreter.inside(eqn, NESTED)))


def _kept_by_bodies(forward: Sequence[Equation], results: Sequence[Any]) -> set[Any]:
    """What loops and branches give out for their own backward pass alone."""
    read = {*_read_by(forward), *parts.variables(results)}
    return {var for eqn in filter(has_bodies, forward) for var in eqn.outvars} - read


def _is_offloaded(var: Any) -> bool:
    return bool(var.aval.memory_space != jax.memory.Space.Device)
