"""Reads a program that was compiled for a GPU: its kernels, and the bytes that they move."""

import json
import math
import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

_INSTRUCTION = re.compile(r"\s+(?:ROOT )?%(\S+) = (.+?) ([a-z][\w-]*)\(([^)]*)\)(.*)")
_ARRAY = re.compile(r"\b(pred|[a-z]+(\d+)\w*)\[([\d,]*)\]")
_FREE = {"parameter", "constant", "tuple", "get-tuple-element", "bitcast", "opt-barrier"}
_SLICES = {"slice", "dynamic-slice", "gather"}
_IN_PLACE = {"dynamic-update-slice": 1, "scatter": 2}  # with the operand that holds the new part


class Instruction(NamedTuple):
    name: str
    shape: str
    opcode: str
    operands: list[str]
    attributes: str

    @property
    def arrays(self) -> list[tuple[str, int]]:
        """The dtype and the bytes of each result."""
        found = [
            (dtype, math.prod(map(int, filter(None, dims.split(",")))) * int(bits or 8) // 8)
            for dtype, bits, dims in _ARRAY.findall(self.shape)
        ]
        return found[:-1] or found if "__cublas" in self.attributes else found  # less its workspace

    @property
    def size(self) -> int:
        return sum(size for _, size in self.arrays)

    def attribute(self, key: str) -> str:
        return re.search(rf'\b{key}="?%?([^", ]*)', self.attributes + f" {key}=").group(1)


class Kernel(NamedTuple):
    instruction: Instruction
    runs: float
    bytes: int  # read and written, in one run
    matmuls: tuple[tuple[str, int], ...] = ()  # each one's dtype of operands, and its FLOPs


Computation = dict[str, Instruction]  # its root comes last


def kernels(text: str, trips: float = 1) -> list[Kernel]:
    """Every kernel of `compiled.as_text()`. Of two branches, the first counts.

    A loop whose length the compiler doesn't know counts `trips` times.

    A kernel reads each operand once, or the slice of it that it takes, and writes each result
    once, or the slice that it updates. Caches and a matmul's repeated reads are left out.
    """
    computations: dict[str, Computation] = {}
    for line in text.splitlines():
        if header := re.match(r"(ENTRY )?%(\S+) \(.*\{$", line):
            current = computations.setdefault("ENTRY" if header[1] else header[2], {})
        elif found := _INSTRUCTION.match(line):
            name, shape, opcode, operands, attributes = found.groups()
            operands = re.findall(r"%([^\s,]+)", operands)
            current[name] = Instruction(name, shape, opcode, operands, attributes)
    return list(_run(computations, "ENTRY", 1, trips))


def _run(
    computations: dict[str, Computation], name: str, runs: float, trips: float
) -> Iterator[Kernel]:
    body = computations[name]
    for step in body.values():
        if step.opcode == "while":
            config = json.loads(step.attributes.partition("backend_config=")[2] or "{}")
            length = int(known["n"]) if (known := config.get("known_trip_count")) else trips
            yield from _run(computations, step.attribute("body"), runs * length, trips)
        elif step.opcode == "conditional":
            first = re.search(
                r"(?:false_computation=|branch_computations=\{)%([^,}]+)", step.attributes
            )[1]
            yield from _run(computations, first, runs, trips)
        elif step.opcode in ("call", "async-start"):
            called = step.attribute("to_apply") or step.attribute("calls")
            yield from _run(computations, called, runs, trips)
        elif step.opcode in ("fusion", "fusion-start"):
            fusion = computations[step.attribute("calls")]
            yield Kernel(step, runs, _moved_by(fusion), _matmuls(fusion.values(), fusion))
        elif step.opcode == "all-gather-done":  # its start's shape repeats the operands
            read = sum(body[x].size for x in body[step.operands[0]].operands)
            yield Kernel(step._replace(opcode="all-gather"), runs, step.size + read)
        elif step.opcode not in _FREE and not step.opcode.endswith(("-done", "all-gather-start")):
            moved = step.size + sum(body[x].size for x in step.operands)
            yield Kernel(step, runs, moved, _matmuls([step], body))


def _matmuls(steps: Iterable[Instruction], body: Computation) -> tuple[tuple[str, int], ...]:
    found = []
    for step in steps:
        if summed := re.search(r'lhs_contracting_dim\w*(?:=\{|":\[)([^]}]+)', step.attributes):
            dtype, _, sizes = _ARRAY.search(body[step.operands[0]].shape).groups()
            terms = (sizes.split(",")[int(axis)] for axis in re.findall(r"\d+", summed[1]))
            results = _ARRAY.search(step.shape)[3].split(",")
            found.append((dtype, 2 * math.prod(map(int, (*terms, *results)))))
    return tuple(found)


def _moved_by(fusion: Computation) -> int:
    def read(value: Instruction) -> int:
        total = 0
        for user in (step for step in fusion.values() if value.name in step.operands):
            is_source = user.operands[0] == value.name
            if user.opcode == "bitcast":
                total += read(user)
            elif not (is_source and user.opcode in _IN_PLACE):
                total += user.size if is_source and user.opcode in _SLICES else value.size
        return min(total, value.size)

    def written(value: Instruction) -> int:
        if value.opcode in ("tuple", "bitcast"):
            return sum(written(fusion[name]) for name in value.operands)
        if value.opcode in _IN_PLACE:
            return fusion[value.operands[_IN_PLACE[value.opcode]]].size
        return value.size

    *_, root = fusion.values()
    return written(root) + sum(read(x) for x in fusion.values() if x.opcode == "parameter")
