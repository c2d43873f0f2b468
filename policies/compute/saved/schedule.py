"""Runs a backward pass so that each value is recomputed only when it is needed.

Outside a loop, XLA would otherwise share the work with the forward pass and keep its results, or
do it for all layers at once. A barrier ties each kept value to the cotangent that first meets it.
"""

import collections
from collections.abc import Iterable, Sequence
from typing import Any

from jax import lax

from policies.tracing import Equation, manual, parts


def run(
    backward: parts.Part, arrays: Sequence[Any], sources: Iterable[Any], cotangents: Iterable[Any]
) -> list[Any]:
    """`backward(*arrays)`. `sources` and `cotangents` are among its input variables."""
    env = dict(zip(backward.invars, arrays, strict=True))
    moving = parts.downstream(backward.eqns, cotangents)
    untied = set(sources)
    waiting: dict[Any, tuple[int, Equation]] = {}

    def evaluate(eqns: Sequence[Equation], results: Sequence[Any]) -> list[Any]:
        known = [var for var in parts.read_by(eqns, results) if var in env]
        return parts.Part(known, eqns, results)(*map(env.get, known))

    def advance(eqns: list[Equation], operands: Sequence[Any]) -> None:
        """Runs `eqns`, after those that wait and that `operands` need."""
        eqns = [*_taken(waiting, operands), *eqns]
        if fresh := [var for var in parts.read_by(eqns) if var in untied]:
            untied.difference_update(fresh)
            _tie(env, [*fresh, *(var for var in dict.fromkeys(operands) if var in moving)])
        made = [var for eqn in eqns for var in eqn.outvars]
        env.update(zip(made, evaluate(eqns, made), strict=True))

    for index, eqn in enumerate(backward.eqns):
        operands = parts.variables(eqn.invars)
        if eqn.effects or not moving.isdisjoint(operands):
            advance([eqn], operands)
        else:
            waiting.update(dict.fromkeys(eqn.outvars, (index, eqn)))
    advance([], parts.variables(backward.outvars))
    return evaluate([], backward.outvars)


def _taken(waiting: dict[Any, tuple[int, Equation]], needed: Iterable[Any]) -> list[Equation]:
    """Takes the equations that make the `needed` variables out of `waiting`, in their order."""
    found, pending = {}, list(needed)
    while pending:
        if (var := pending.pop()) in waiting:
            index, eqn = waiting[var]
            found[index] = eqn
            for made in eqn.outvars:
                waiting.pop(made, None)
            pending += parts.variables(eqn.invars)
    return [found[index] for index in sorted(found)]


def _tie(env: dict[Any, Any], variables: Sequence[Any]) -> None:
    # In `shard_map`, a barrier would make all its operands vary as any of them does.
    groups: dict[Any, dict[Any, Any]] = collections.defaultdict(dict)
    for var in variables:
        groups[manual.varying_axes(env[var])][var] = env[var]
    for group in groups.values():
        env.update(zip(group, lax.optimization_barrier([*group.values()]), strict=True))
