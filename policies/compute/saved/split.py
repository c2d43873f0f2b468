"""Splits a linearized function into its two passes, with as little as possible between them."""

import dataclasses
from collections.abc import Collection, Sequence
from typing import Any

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
      rounded: the narrow variables that `forward` must really round, so that both passes read the
        same values. They don't depend on fp8, which leaves the forward pass as it is.
    """

    forward: parts.Part
    linear: parts.Part
    moving: list[int]
    packed: list[int]
    sources: list[int]
    rounded: set[Any]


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
    moving = [
        i for i, atom in enumerate(changes) if is_linear.intersection(parts.variables([atom]))
    ]
    changes = [changes[i] for i in moving]
    forward = [eqn for eqn in both.eqns if is_linear.isdisjoint(parts.variables(eqn.invars))]
    linear = [eqn for eqn in both.eqns if not is_linear.isdisjoint(parts.variables(eqn.invars))]
    linear = parts.upstream(linear, changes)
    needed = [var for var in parts.read_by(linear) if var not in is_linear]

    kinds = Kinds(parts.Part(primals, forward, []), inputs)
    cheap = parts.upstream(cut.recomputable(forward, kinds), needed)
    free = {primals[i] for i in held}
    packable: set[Any] = set()

    def cost(var: Any) -> int:
        return 0 if var in free else packing.size(var.aval, is_packed=var in packable)

    def choose() -> tuple[list[Any], list[Equation], set[Any]]:
        kept = cut.cheapest(needed, cheap, cost)
        again = parts.upstream(cheap, needed, kept)
        return (
            kept,
            again,
            {v for v in parts.read_by(again) if kinds[v] == Kind.ACTIVATION} & {*kept},
        )

    kept, again, sources = choose()
    rounded = {var for var in sources - free if packing.is_narrow(var.aval)}
    if policy.saves_in_fp8:
        exact = tolerance.needs(policy, parts.Part([], cheap + linear, []), tangents, stack)
        candidates = {*needed, *parts.read_by(cheap)} - free - _kept_by_bodies(forward, results)
        packable.update(
            var
            for var in candidates
            if kinds[var] == Kind.ACTIVATION and not exact.get(var) and packing.can_pack(var.aval)
        )
        kept, again, sources = choose()
    return Split(
        parts.Part(primals, parts.upstream(forward, [*results, *kept]), [*results, *kept]),
        parts.Part([*kept, *tangents], again + linear, changes),
        moving,
        [i for i, var in enumerate(kept) if var in packable],
        [i for i, var in enumerate(kept) if var in sources or var in packable],
        rounded,
    )


def _halves(count: int) -> tuple[slice, slice]:
    return slice(count // 2), slice(count // 2, None)


def has_bodies(eqn: Equation) -> bool:
    """Whether `eqn` is, or calls, control flow whose bodies choose what they keep."""
    name = eqn.primitive.name
    return name in NESTED or (name in interpreter.CALLS and any(interpreter.inside(eqn, NESTED)))


def _kept_by_bodies(forward: Sequence[Equation], results: Sequence[Any]) -> set[Any]:
    """What loops and branches give out for their own backward pass alone."""
    read = set(parts.read_by(forward, results))
    return {var for eqn in filter(has_bodies, forward) for var in eqn.outvars} - read
