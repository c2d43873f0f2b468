"""Chooses the fewest bytes from which cheap operations give all that the backward pass reads."""

import collections
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from policies.compute import operations
from policies.compute.saved.kinds import Kind, Kinds
from policies.tracing import Equation, interpreter, parts, paths

# These fuse into whatever reads their results. A reduction's small result is kept instead, and so
# are sines and random bits, which are slow.
_CHEAP = (operations.MOVEMENT | operations.ELEMENTWISE) - frozenset(
    "sin cos gather device_put reduce_window_max reduce_window_min ppermute all_to_all all_gather "
    "all_gather_invariant".split()
) | frozenset(
    "convert_element_type reduce_precision iota square sqrt rsqrt pow exp exp2 expm1 log log1p "
    "one_minus_square round floor ceil is_finite eq ne lt le gt ge and or not".split()
)
# A value is recomputed from at most this many activations. Otherwise an unrolled model's residual
# stream would be summed again from its first layer.
_MOST_SOURCES = 4


def is_cheap(eqn: Equation) -> bool:
    if eqn.primitive.name in interpreter.CALLS | {"custom_jvp_call"}:
        return all(map(is_cheap, interpreter.opened(interpreter.body_of(eqn)).eqns))
    return eqn.primitive.name in _CHEAP and not eqn.effects


def recomputable(eqns: Iterable[Equation], kinds: Kinds) -> list[Equation]:
    """Those of the forward pass's `eqns` that the backward pass may run again."""
    sources: dict[Any, frozenset[Any]] = {}
    found = []
    for eqn in filter(is_cheap, eqns):
        if any(kinds[var] == Kind.ACTIVATION and _is_fp8(var.aval) for var in eqn.outvars):
            continue  # a matmul's operand: keeping it moves fewer bytes than casting it again
        read = [var for var in parts.variables(eqn.invars) if kinds[var] == Kind.ACTIVATION]
        origins = frozenset().union(*(sources.get(var, {var}) for var in read))
        if len(origins) <= _MOST_SOURCES:
            sources.update(dict.fromkeys(eqn.outvars, origins))
            found.append(eqn)
    return found


def _is_fp8(aval: Any) -> bool:
    return paths.is_float(aval) and aval.dtype.itemsize == 1


def cheapest(
    needed: Sequence[Any], eqns: Sequence[Equation], cost: Callable[[Any], int]
) -> list[Any]:
    """The variables of least `cost` from which `eqns` compute all the `needed` ones.

    It is a minimum cut, and of equal ones that which recomputes least. Flow runs from the needed
    variables back to those that `eqns` don't make. Each variable is an edge, from `(var, 0)` to
    `(var, 1)`, whose capacity is its cost.
    """
    operands = {var: parts.variables(eqn.invars) for eqn in eqns for var in eqn.outvars}
    room: dict[Any, dict[Any, float]] = collections.defaultdict(dict)
    everything = dict.fromkeys([*needed, *(var for read in operands.values() for var in read)])
    for var in everything:
        room[var, 0][var, 1] = cost(var)
        ends = [(operand, 0) for operand in operands[var]] if var in operands else [None]
        room[var, 1].update(dict.fromkeys(ends, math.inf))

    reached: dict[Any, Any] = {}  # from a needed variable, with no way on to the end
    for var in needed:
        while None in (previous := _search(room, (var, 0), reached)):
            _fill(room, previous)
        reached.update(previous)
    return [var for var in everything if (var, 0) in reached and (var, 1) not in reached]


def _search(room: dict[Any, Any], start: Any, dead_ends: dict[Any, Any]) -> dict[Any, Any]:
    """The nodes with room on the way from `start`, each with the one before it. None is the end."""
    previous, queue = {start: start}, collections.deque([start])
    while queue and None not in previous:
        node = queue.popleft()
        for other, left in room[node].items():
            if left > 0 and other not in previous and other not in dead_ends:
                previous[other] = node
                queue.append(other)
    return previous


def _fill(room: dict[Any, Any], previous: dict[Any, Any]) -> None:
    """Sends all that fits along the path that `_search` found."""
    path, node = [], None
    while previous[node] != node:
        path.append((previous[node], node))
        node = previous[node]
    flow = min(room[a][b] for a, b in path)
    for a, b in path:
        room[a][b] -= flow
        room[b][a] = room[b].get(a, 0) + flow
