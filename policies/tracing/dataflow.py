"""Follows values through a jaxpr without running it."""

from collections.abc import Callable, Collection
from typing import Any

from jax.extend import core

from policies.tracing import interpreter
from policies.tracing.interpreter import Equation, Jaxpr

# What NNX's transforms do to a variable that they only pass in and out again.
_ROUND_TRIP = frozenset(
    "transpose copy convert_element_type sharding_constraint reshard device_put pvary "
    "stop_gradient".split()
)


def forwarded(closed: Jaxpr) -> list[int | None]:
    """For each output: the index of the input that it is, unchanged; or None."""
    jaxpr = interpreter.opened(closed)
    origins: dict[Any, int | None] = {var: index for index, var in enumerate(jaxpr.invars)}

    def origin(atom: Any) -> int | None:
        return None if isinstance(atom, core.Literal) else origins.get(atom)

    for eqn in jaxpr.eqns:
        if any(origin(atom) is not None for atom in eqn.invars):
            for var, index in zip(eqn.outvars, _forwarded_by(eqn), strict=False):
                origins[var] = None if index is None else origin(eqn.invars[index])
    return [origin(atom) for atom in jaxpr.outvars]


def _forwarded_by(eqn: Equation) -> list[int | None]:
    name = eqn.primitive.name
    if name in _ROUND_TRIP or name == "optimization_barrier":
        return list(range(len(eqn.outvars)))
    by_body = [
        [None if index is None else first + index for index in forwarded(body)]
        for body, first in _bodies(eqn)
    ]
    return [first if set(rest) <= {first} else None for first, *rest in zip(*by_body, strict=True)]


def read_by(
    closed: Jaxpr, reader: Callable[[Equation], bool], through: Collection[str]
) -> set[int]:
    """The indices of the inputs that a `reader` reads, directly or `through` these primitives."""
    jaxpr = interpreter.opened(closed)
    found: set[Any] = set()
    for eqn in reversed(jaxpr.eqns):
        name, atoms = eqn.primitive.name, []
        if reader(eqn) or (name in through and not found.isdisjoint(eqn.outvars)):
            atoms = eqn.invars
        else:
            for body, first in _bodies(eqn):
                atoms += [eqn.invars[first + index] for index in read_by(body, reader, through)]
        found.update(atom for atom in atoms if not isinstance(atom, core.Literal))
    return {index for index, var in enumerate(jaxpr.invars) if var in found}


def _bodies(eqn: Equation) -> list[tuple[Jaxpr, int]]:
    """Each body of a control-flow equation, and where its inputs start among the equation's."""
    name = eqn.primitive.name
    if name not in interpreter.CONTROL_FLOW and name not in interpreter.CUSTOM_DERIVATIVES:
        return []
    bodies = [eqn.params["body_jaxpr"]] if name == "while" else interpreter.bodies(eqn)
    return [(body, len(eqn.invars) - len(interpreter.opened(body).invars)) for body in bodies]
