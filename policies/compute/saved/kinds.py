"""Tells a jaxpr's activations from its weights, its statistics and its constants."""

import enum
from collections.abc import Sequence
from typing import Any

from jax.extend import core

from policies.tracing import Equation, dataflow, interpreter

_REDUCTIONS = frozenset({"reduce_sum", "reduce_max", "reduce_min", "reduce_prod"})


class Kind(enum.IntEnum):
    """A result has the highest kind among its operands, except as `_of_result` says."""

    CONSTANT = 0  # made of literals and integers alone, as masks and rotary angles are
    WEIGHT = 1
    STATISTIC = 2  # made of reductions, as a norm's variance is
    ACTIVATION = 3


class Kinds:
    """The kind of each variable of a jaxpr, given those of its inputs."""

    def __init__(self, jaxpr: Any, inputs: Sequence[Kind]) -> None:
        jaxpr = interpreter.opened(jaxpr)
        self._kinds = dict(zip(jaxpr.invars, inputs, strict=True))
        for eqn in jaxpr.eqns:
            self._kinds.update(zip(eqn.outvars, self._of_results(eqn), strict=True))
        self.outputs = [self[atom] for atom in jaxpr.outvars]

    def __getitem__(self, atom: Any) -> Kind:
        if isinstance(atom, core.Literal):
            return Kind.CONSTANT
        return self._kinds.get(atom, Kind.CONSTANT)

    def entering(self, eqn: Equation, body: Any) -> list[Kind]:
        """The kinds of the inputs of a body of `eqn`."""
        count = len(interpreter.opened(body).invars)
        inputs = [self[atom] for atom in eqn.invars[len(eqn.invars) - count :]]
        if eqn.primitive.name == "scan":  # a carry may start as zeros
            first, end = interpreter.scan_inputs(eqn)
            inputs[first:end] = [self[var] for var in eqn.outvars[: end - first]]
        return inputs

    def _of_results(self, eqn: Equation) -> list[Kind]:
        inputs = [self[atom] for atom in eqn.invars]
        if eqn.primitive.name == "scan":
            return _of_scan(eqn, inputs)
        if eqn.primitive.name != "while" and (bodies := dataflow.bodies(eqn)):
            by_body = [Kinds(body, inputs[first:]).outputs for body, first in bodies]
            return [max(kinds) for kinds in zip(*by_body, strict=True)]
        return [_of_result(eqn.primitive.name, inputs)] * len(eqn.outvars)


def _of_scan(eqn: Equation, inputs: list[Kind]) -> list[Kind]:
    first, end = interpreter.scan_inputs(eqn)
    while True:
        outputs = Kinds(interpreter.body_of(eqn), inputs).outputs
        carry = list(map(max, inputs[first:end], outputs))
        if carry == inputs[first:end]:
            return carry + outputs[end - first :]
        inputs[first:end] = carry


def _of_result(name: str, inputs: list[Kind]) -> Kind:
    highest = max(inputs, default=Kind.CONSTANT)
    if name == "gather" and inputs == [Kind.WEIGHT, Kind.CONSTANT]:  # an embedding
        return Kind.ACTIVATION
    if name in interpreter.MATMULS and (highest > Kind.WEIGHT or inputs[0] != inputs[1]):
        return Kind.ACTIVATION
    return min(highest, Kind.STATISTIC) if name in _REDUCTIONS else highest
