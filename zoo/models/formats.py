"""The formats that a model's quantized weights were published in: `model.published_formats`.

A run's state follows from its config alone, so the config records them. An entry reads
`blocks/mlp/up/kernel=int4/128/bfloat16`. If a weight's layers differ, the entry has a format for
each, with `|` between them and `-` for none, and that pattern repeats.

Such a weight is widened a layer at a time as the model runs. Zero points double its bytes. One that
trains is widened for good and dithered, unless its values are spread over their rounding cells
already. Activations follow the policy, even if a server would quantize them.
"""

import functools
import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Self

import jax

import policies
from policies.extend import PUBLISHED, Quantized, depths

FP4, FP8, E8M0 = "float4_e2m1fn", "float8_e4m3fn", "float8_e8m0fnu"
SCALES = ("float32", "bfloat16", "float16", FP8, E8M0)
_FORMAT = re.compile(rf"(int4|int8|int16|{FP4}|{FP8})/(\d+)/({'|'.join(SCALES)})(/global)?")
_NONE = "-"


class Format(NamedTuple):
    """Codes in blocks along a matrix's inputs, with a scale for each block of each output.

    A scale that a file has once for several outputs is repeated. So the arrays can be split and
    sharded along the outputs as the weight would be.

    Attributes:
      elements: the codes' dtype. A byte holds two codes of 4 bits.
      block: how many inputs share a scale; 0 for all.
      scale: the scales' dtype.
      has_global_scale: whether the scales have a float32 scale of their own, as in NVFP4.
    """

    elements: str
    block: int
    scale: str
    has_global_scale: bool = False

    @classmethod
    def parse(cls, text: str) -> Self:
        if not (match := _FORMAT.fullmatch(text)):
            raise ValueError(f"{text!r} is no format")
        return cls(match[1], int(match[2]), match[3], bool(match[4]))

    def __str__(self) -> str:
        text = f"{self.elements}/{self.block}/{self.scale}"
        return f"{text}/global" if self.has_global_scale else text

    @property
    def is_packed(self) -> bool:
        return self.elements in ("int4", FP4)

    def blocks(self, inputs: int) -> tuple[int, int]:
        """How many blocks a row of `inputs` has, and how long they are with any padding."""
        length = min(self.block or inputs, inputs)
        return -(-inputs // length), length + length % 2 if self.is_packed else length

    def like(self, name: str, shape: tuple[int, ...]) -> Any:
        """The weight `name` in this format, with shapes in place of its arrays."""
        axis = -1 if name.endswith("/embedding") else -2
        count, length = self.blocks(shape[axis])

        def array(length: int, dtype: str) -> jax.ShapeDtypeStruct:
            own = list(shape)
            own[axis] = length
            return jax.ShapeDtypeStruct(tuple(own), dtype)

        data = array(count * length, self.elements)
        if self.is_packed:
            data = array(count * length // 2, "uint8")
        scale: Any = array(count, self.scale)
        if self.has_global_scale:
            scale = Quantized(scale, array(1, "float32"), self.scale)
        return policies.FrozenArray(
            data, scale, self.elements, axis, shape[axis], self.is_packed, PUBLISHED
        )


def in_layer(entries: tuple[str, ...], layer: int) -> dict[str, Format]:
    """The formats in one layer, and those outside the blocks, by uncut path."""
    found = {path: pattern[layer % len(pattern)] for path, pattern in parse(entries).items()}
    return {path: format for path, format in found.items() if format}


def of_weight(entries: tuple[str, ...], name: str) -> Format | None:
    """The format of the weight `name`. The layers of a stack all have the same."""
    return in_layer(entries, depths.layers_in(name, 1).start).get(depths.uncut(name))


def listed(found: Mapping[str, Sequence[Format | None]]) -> tuple[str, ...]:
    """The entries for weights by uncut path, with a format for each layer."""

    def pattern(formats: Sequence[Format | None]) -> str:
        period = next(n for n in range(1, len(formats) + 1) if formats[n:] == formats[:-n])
        return "|".join(str(format or _NONE) for format in formats[:period])

    return tuple(f"{path}={pattern(its)}" for path, its in sorted(found.items()) if any(its))


@functools.cache
def parse(entries: tuple[str, ...]) -> dict[str, list[Format | None]]:
    """Each path's pattern. Raises a `ValueError` for an entry that has none."""
    return {
        path: [None if text == _NONE else Format.parse(text) for text in pattern.split("|")]
        for path, _, pattern in (entry.partition("=") for entry in entries)
    }
