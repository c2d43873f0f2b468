"""Splits a linearized function into its two passes, with as little as possible between them."""

import dataclasses
from collections.abc import Collection, Sequence
from typing import Any

from policies.compute.saved import cut, packing, tolerance
from policies.compute.saved.kinds import Kind, Kinds
from policies.spec import Spec
from policies.tracing import Equation, interpreter, parts, primitives


@dataclasses.dataclass(frozen=True)
class Split:
    """The two passes.

    Attributes:
      forward: returns the function's results, and then the values to keep.
      linear: takes the kept values and the tangents, and returns the tangents that aren't zero.
      moving: the indices of the results that those tangents belong to.
      packed: the indices of the kept values that go into fp8.
      sources: the indices of the kept activations that are unpacked, or that others are recomputed
        from, and of the weights that are rounded again.
      rounded: the narrow variables that `forward` must really round, so that both passes read the
        same values. They are chosen without regard to fp8, so fp8 never changes the forward pass.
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
      both: the linearized function. None of its equations may give both a result and a tangent.
      inputs: the kinds of its inputs before the tangents.
      held: the indices of the inputs that are in memory anyway, and cost nothing to keep.
      stack: the names of the scopes around it.
    """
    primals, tangents = both.invars[: len(inputs)], both.invars[len(inputs) :]
    count = len(both.outvars) // 2
    results, changes = both.outvars[:count], both.outvars[count:]
    on_tangents = parts.downstream(both.eqns, tangents)
    moving = [i for i, atom in enumerate(changes) if parts.any_among([atom], on_tangents)]
    changes = [changes[i] for i in moving]
    forward = [eqn for eqn in both.eqns if not parts.any_among(eqn.invars, on_tangents)]
    linear = [eqn for eqn in both.eqns if parts.any_among(eqn.invars, on_tangents)]
    linear = parts.upstream(linear, changes)
    needed = [var for var in parts.read_by(linear) if var not in on_tangents]

    kinds = Kinds(parts.Part(primals, forward, []), inputs)
    cheap = parts.upstream(cut.recomputable(forward, kinds), needed)
    free = {primals[i] for i in held}
    packable: set[Any] = set()

    def cost(var: Any) -> int:
        return 0 if var in free else packing.size(var.aval, is_packed=var in packable)

    def choose() -> tuple[list[Any], list[Equation], set[Any]]:
        """What to keep, the equations to run again, and the kept activations that those read."""
        kept = cut.cheapest(needed, cheap, cost)
        again = parts.upstream(cheap, needed, kept)
        read = {var for var in parts.read_by(again) if kinds[var] == Kind.ACTIVATION}
        return kept, again, read.intersection(kept)

    kept, again, sources = choose()
    rounded = {var for var in sources - free if packing.is_narrow(var.aval)}
    if policy.saves_in_fp8:  # Packing makes some values cheaper to keep, so we choose again.
        exact = tolerance.needs(policy, parts.Part([], cheap + linear, []), tangents, stack)
        candidates = {*needed, *parts.read_by(cheap)} - free - _kept_by_bodies(forward, results)
        packable.update(
            var
            for var in candidates
            if kinds[var] == Kind.ACTIVATION and not exact.get(var) and packing.can_pack(var.aval)
        )
        kept, again, sources = choose()
    roundings = [eqn for eqn in again if eqn.primitive.name in primitives.SERVING]
    sources |= set(parts.read_by(parts.upstream(again, parts.read_by(roundings)) + roundings))
    return Split(
        forward=parts.Part(primals, parts.upstream(forward, [*results, *kept]), [*results, *kept]),
        linear=parts.Part([*kept, *tangents], again + linear, changes),
        moving=moving,
        packed=[i for i, var in enumerate(kept) if var in packable],
        sources=[i for i, var in enumerate(kept) if var in sources or var in packable],
        rounded=rounded,
    )


def has_bodies(eqn: Equation) -> bool:
    """Whether `eqn` is, or calls, control flow whose bodies choose what they keep."""
    if eqn.primitive.name in primitives.CALLS:
        return any(interpreter.inside(eqn, primitives.KEEP_OWN_RESIDUALS))
    return eqn.primitive.name in primitives.KEEP_OWN_RESIDUALS


def _kept_by_bodies(forward: Sequence[Equation], results: Sequence[Any]) -> set[Any]:
    """The residuals that loops and branches return only for their own backward pass."""
    read = set(parts.read_by(forward, results))
    return {var for eqn in filter(has_bodies, forward) for var in eqn.outvars} - read
