"""Chooses what to keep: the fewest bytes from which the backward pass can cheaply get the rest."""

import collections
import math
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any

from policies.compute.saved.kinds import Kind, Kinds
from policies.tracing import Equation, interpreter, parts, paths, primitives

# A value is recomputed from at most this many activations. Otherwise an unrolled model's residual
# stream would be summed again from its first layer.
_MOST_SOURCES = 4

# A graph gives the remaining capacity from each node to its neighbours. Each variable has the two
# nodes `(var, _IN)` and `(var, _OUT)`.
Graph = dict[Any, dict[Any, float]]
_IN, _OUT, _SINK = "in", "out", "sink"


def is_cheap(eqn: Equation, names: Collection[str] = primitives.CHEAP) -> bool:
    """Whether running `eqn` again costs little. A call is cheap if all that it does is."""
    if eqn.primitive.name in primitives.CALLS | {"custom_jvp_call"}:
        return all(is_cheap(inner, names) for inner in interpreter.body_of(eqn).eqns)
    return eqn.primitive.name in names and not eqn.effects


def recomputable(eqns: Iterable[Equation], kinds: Kinds) -> list[Equation]:
    """Those of the forward pass's `eqns` that the backward pass may run again."""
    sources: dict[Any, frozenset[Any]] = {}  # the activations that each is recomputed from
    found = []
    for eqn in (eqn for eqn in eqns if is_cheap(eqn, primitives.RECOMPUTED)):
        # An fp8 activation is a matmul's operand. Keeping it moves fewer bytes than casting again.
        if any(kinds[var] == Kind.ACTIVATION and _is_fp8(var.aval) for var in eqn.outvars):
            continue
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

    This is a minimum cut, which we find as a maximum flow. Each variable is an edge whose capacity
    is its cost. The flow starts at the needed variables, and runs through their operands back to
    the variables that `eqns` don't make. Of several equal cuts, we return the one nearest to the
    needed variables, since it recomputes least.
    """
    operands = {var: parts.variables(eqn.invars) for eqn in eqns for var in eqn.outvars}
    capacity: Graph = collections.defaultdict(dict)
    variables = dict.fromkeys([*needed, *(var for read in operands.values() for var in read)])
    for var in variables:
        capacity[var, _IN][var, _OUT] = cost(var)
        ends = [(operand, _IN) for operand in operands[var]] if var in operands else [_SINK]
        capacity[var, _OUT].update(dict.fromkeys(ends, math.inf))

    reached: set[Any] = set()  # The flow gets to these nodes, but can't go on to the sink.
    for var in needed:
        while _SINK in (previous := _search(capacity, (var, _IN), reached)):
            _augment(capacity, previous)
        reached.update(previous)
    return [var for var in variables if (var, _IN) in reached and (var, _OUT) not in reached]


def _search(capacity: Graph, start: Any, dead_ends: set[Any]) -> dict[Any, Any]:
    """Searches breadth first for the sink. Maps each node that it visits to the one before it."""
    previous, queue = {start: start}, collections.deque([start])
    while queue and _SINK not in previous:
        node = queue.popleft()
        for other, left in capacity[node].items():
            if left > 0 and other not in previous and other not in dead_ends:
                previous[other] = node
                queue.append(other)
    return previous


def _augment(capacity: Graph, previous: dict[Any, Any]) -> None:
    """Sends as much flow as fits along the path to the sink that `_search` found."""
    path, node = [], _SINK
    while previous[node] != node:
        path.append((previous[node], node))
        node = previous[node]
    flow = min(capacity[a][b] for a, b in path)
    for a, b in path:
        capacity[a][b] -= flow
        capacity[b][a] = capacity[b].get(a, 0) + flow
