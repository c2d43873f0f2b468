"""Follows values through a jaxpr without running it."""

from collections.abc import Callable, Collection
from typing import Any

import jax.numpy as jnp
from jax.extend import core

from policies.tracing import interpreter
from policies.tracing.interpreter import Equation, Jaxpr

NO_CHANGE = "no_change"  # a named scope for a cast that `forwarded` should see through
# What NNX's transforms do to a variable that they only pass in and out again, besides moving axes.
_IDENTITIES = frozenset(
    "copy sharding_constraint reshard device_put pvary stop_gradient optimization_barrier".split()
)


def forwarded(closed: Jaxpr) -> list[int | None]:
    """For each output: the index of the input that it is, unchanged; or None."""
    jaxpr = interpreter.opened(closed)
    # Each variable that is an input, with the transposes that it has been through.
    origins = {var: (index, ()) for index, var in enumerate(jaxpr.invars)}

    def origin(atom: Any) -> Any:
        return None if isinstance(atom, core.Literal) else origins.get(atom)

    for eqn in jaxpr.eqns:
        if eqn.primitive.name == "transpose" and (found := origin(eqn.invars[0])):
            (index, order), permutation = found, eqn.params["permutation"]
            order = tuple(order[axis] for axis in permutation) if order else permutation
            origins[eqn.outvars[0]] = (index, () if list(order) == sorted(order) else order)
        elif any(map(origin, eqn.invars)):
            for var, source in zip(eqn.outvars, _forwarded_by(eqn), strict=False):
                if source is not None and (found := origin(eqn.invars[source])):
                    origins[var] = found
    return [found[0] if found and not found[1] else None for found in map(origin, jaxpr.outvars)]


def _forwarded_by(eqn: Equation) -> list[int | None]:
    if eqn.primitive.name == "convert_element_type":
        is_exact = eqn.params["new_dtype"] in (jnp.float32, eqn.invars[0].aval.dtype)
        return [0] if is_exact or NO_CHANGE in str(eqn.source_info.name_stack) else []
    if eqn.primitive.name in _IDENTITIES:
        return list(range(len(eqn.outvars)))
    by_body = [
        [None if index is None else first + index for index in forwarded(body)]
        for body, first in bodies(eqn)
    ]
    return [first if set(rest) <= {first} else None for first, *rest in zip(*by_body, strict=True)]


def read_by(
    closed: Jaxpr,
    reader: Callable[[Equation], bool],
    through: Collection[str],
    outputs: Collection[int] = (),
) -> set[int]:
    """The indices of the inputs that reach a `reader` or one of `outputs`, only `through` these."""
    jaxpr = interpreter.opened(closed)
    found = {atom for i in outputs if not isinstance(atom := jaxpr.outvars[i], core.Literal)}
    for eqn in reversed(jaxpr.eqns):
        read, atoms = [i for i, var in enumerate(eqn.outvars) if var in found], []
        if reader(eqn) or (read and eqn.primitive.name in through):
            atoms = eqn.invars
        else:
            for body, first in bodies(eqn):
                atoms += [eqn.invars[first + i] for i in read_by(body, reader, through, read)]
        found.update(atom for atom in atoms if not isinstance(atom, core.Literal))
    return {index for index, var in enumerate(jaxpr.invars) if var in found}


def bodies(eqn: Equation) -> list[tuple[Jaxpr, int]]:
    """Each body of a control-flow equation, and where its inputs start among the equation's."""
    name = eqn.primitive.name
    if name not in interpreter.CONTROL_FLOW and name not in interpreter.CUSTOM_DERIVATIVES:
        return []
    found = [eqn.params["body_jaxpr"]] if name == "while" else interpreter.bodies(eqn)
    return [(body, len(eqn.invars) - len(interpreter.opened(body).invars)) for body in found]
