"""Finds which axes of a weight are its inputs, by following it to the matmul that reads it."""

import enum
import itertools
import math
import operator
from collections.abc import Sequence
from typing import Any

from policies.compute import grouped, scopes
from policies.tracing import Equation, Jaxpr, dataflow, interpreter, parts, primitives


class Axis(enum.Enum):
    INPUT = enum.auto()  # A matmul sums over it, so blocks run along it.
    OUTPUT = enum.auto()
    STACK = enum.auto()  # It has a matrix at each index, as the axis of experts does.
    SCANNED = enum.auto()  # It is a stack whose matrices a scan takes in turn.
    WINDOW = enum.auto()  # It belongs to a convolution.


Layout = tuple[Axis, ...]


def of_inputs(jaxpr: Jaxpr, outputs: Sequence[Layout | None] = ()) -> list[Layout | None]:
    """The layout of each input, given any of the outputs'. Of several uses, the first counts."""
    found: dict[Any, Layout] = {}

    def note(atoms: Sequence[Any], layouts: Sequence[Layout | None]) -> None:
        for atom, layout in zip(atoms, layouts, strict=False):
            if layout is not None:
                found.update(dict.fromkeys(parts.variables([atom]), layout))

    note(jaxpr.outvars, outputs)
    for eqn in reversed(jaxpr.eqns):
        if scopes.has(eqn.source_info.name_stack, scopes.NESTED):
            continue
        results = [found.get(var) for var in eqn.outvars]
        if eqn.primitive.name == "scan":
            note(eqn.invars, _of_scan(eqn, results))
        elif bodies := dataflow.bodies(eqn):
            for body, first in bodies:
                note(eqn.invars[first:], of_inputs(body, results))
        else:
            note(eqn.invars, _of_operands(eqn, next(filter(None, results), None)))
    return [found.get(var) for var in jaxpr.invars]


def _of_scan(eqn: Equation, results: list[Layout | None]) -> list[Layout | None]:
    first_carry, first_x = interpreter.scan_inputs(eqn)
    carries = first_x - first_carry
    outputs = [*results[:carries], *(layout and layout[1:] for layout in results[carries:])]
    inside = of_inputs(interpreter.body_of(eqn), outputs)
    return [*inside[:first_x], *(layout and (Axis.SCANNED, *layout) for layout in inside[first_x:])]


def _of_operands(eqn: Equation, result: Layout | None) -> list[Layout | None]:
    name, ranks = eqn.primitive.name, [getattr(atom.aval, "ndim", 0) for atom in eqn.invars]
    if name == "conv_general_dilated":
        return [(Axis.WINDOW,) * rank for rank in ranks]
    if name == "dot_general":
        return list(map(_layout, ranks, *eqn.params["dimension_numbers"]))
    if name == "ragged_dot_general":
        numbers = eqn.params["ragged_dot_dimension_numbers"]
        (_, inputs), (_, batch) = numbers.dot_dimension_numbers
        return [None, _layout(ranks[1], inputs, (*batch, *numbers.rhs_group_dimensions))]
    if eqn.primitive is grouped.PRIMITIVE and ranks[1] == 3:
        return [None, _layout(3, [1 + eqn.params["form"].contracted[1]], [0])]
    if name == "gather":
        return [_of_table(eqn, result)]
    if result is None:
        return []
    if name in primitives.COPIES:
        return [_before_moving(eqn, result)]
    if name in ("mul", "div") and 0 in ranks:
        return [result if rank else None for rank in ranks]
    return []


def _layout(rank: int, inputs: Sequence[int], stacks: Sequence[int]) -> Layout | None:
    kinds = dict.fromkeys(inputs, Axis.INPUT) | dict.fromkeys(stacks, Axis.STACK)
    return tuple(kinds.get(axis, Axis.OUTPUT) for axis in range(rank)) if inputs else None


def _of_table(eqn: Equation, result: Layout | None) -> Layout | None:
    """A `gather` takes rows from an embedding, or whole matrices from a stack."""
    numbers, rank = eqn.params["dimension_numbers"], eqn.invars[0].aval.ndim
    indexed = (*numbers.collapsed_slice_dims, *numbers.operand_batching_dims)
    kept = [axis for axis in range(rank) if axis not in indexed]
    if len(kept) == 1:
        return _layout(rank, kept, numbers.operand_batching_dims)
    if result is None:
        return None
    kinds = {axis: result[place] for axis, place in zip(kept, numbers.offset_dims, strict=True)}
    return tuple(kinds.get(axis, Axis.STACK) for axis in range(rank))


def _before_moving(eqn: Equation, result: Layout) -> Layout | None:
    name, params = eqn.primitive.name, eqn.params
    before, after = eqn.invars[0].aval.shape, eqn.outvars[0].aval.shape
    if name == "transpose":
        return tuple(result[params["permutation"].index(axis)] for axis in range(len(before)))
    if name == "broadcast_in_dim":
        return tuple(result[axis] for axis in params["broadcast_dimensions"])
    if name in ("squeeze", "unstack"):
        dropped, rest = params.get("dimensions", [params.get("axis")]), iter(result)
        return tuple(Axis.STACK if axis in dropped else next(rest) for axis in range(len(before)))
    if name == "reshape":
        return _before_reshape(before, after, result)
    return result if len(before) == len(after) else None


def _before_reshape(before: Sequence[int], after: Sequence[int], result: Layout) -> Layout | None:
    """Each axis takes the kind of the one that holds its neighbouring elements afterwards."""
    if 0 in before:
        return None
    spans = list(itertools.accumulate(reversed(after), operator.mul))

    def kind(axis: int) -> Axis:
        stride = math.prod(before[axis + 1 :])
        kinds = (each for each, span in zip(reversed(result), spans, strict=True) if span > stride)
        return next(kinds) if before[axis] > 1 else Axis.OUTPUT

    return tuple(map(kind, range(len(before))))
