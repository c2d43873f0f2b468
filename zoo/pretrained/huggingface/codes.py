"""The tensors that hold one quantized weight in a file, and how they become our arrays.

No code or scale changes its value here. Only the order of the codes within a block's bytes does.
"""

import dataclasses
import math
import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from zoo.errors import UserError
from zoo.models.formats import E8M0, FP4, FP8, SCALES, Format
from zoo.pretrained.huggingface.files import Place
from zoo.pretrained.huggingface.schemes import Scheme

# What follows a weight's name in the names of its tensors, with the role of each.
_ROLES = {
    **dict.fromkeys(["", "_packed", "_blocks"], "codes"),
    **dict.fromkeys(["_scale", "_scale_inv", "_scales"], "scale"),
    **{f"_{role}": role for role in ("global_scale", "zero_point", "shape", "g_idx")},
}
# A server quantizes its activations and its cache with these.
OF_ACTIVATIONS = re.compile(
    r"(\.(input|output|[qkv]|kv)_(scale|global_scale|zero_point)|[._]activation_scale)$"
)


@dataclasses.dataclass(frozen=True)
class Coded:
    """A quantized matrix, or one for each expert. Making it checks it against its scheme.

    Attributes:
      places: its tensors by role.
      shape: that of its value, [..., out, in].
      is_transposed: whether codes that aren't packed lie as [..., in, out], as GPT-2's do.
    """

    places: Mapping[str, Place]
    shape: tuple[int, ...]
    scheme: Scheme
    is_transposed: bool

    def __post_init__(self) -> None:
        scheme, codes, leading = self.scheme, self.places["codes"], self.shape[:-2]
        if order := self.places.get("g_idx"):
            raise UserError(
                f"{order.path}: {order.key} reorders a weight's groups, which isn't supported; "
                "use a model without g_idx, such as one with actorder='weight'"
            )
        self._require("codes", *self._codes_in_file())
        needed = {"scale": True, "global_scale": scheme.has_global_scale}
        for role, is_needed in {**needed, "zero_point": scheme.has_zero_point}.items():
            if is_needed and role not in self.places:
                raise _inconsistent(codes, f"has no {role.replace('_', ' ')}")
        self._require("scale", (*SCALES, "uint8"), self._grid)
        if scheme.has_global_scale:
            self._require("global_scale", ["float32"], (*leading, 1, 1))
        elif extra := self.places.get("global_scale"):
            raise _inconsistent(extra, "has no place in its scheme")
        if scheme.has_zero_point and self.places["zero_point"].dtype == np.int32:
            words = self._words(self._grid[-2])
            self._require("zero_point", ["int32"], (*leading, words, self._grid[-1]))
        elif scheme.has_zero_point:
            self._require("zero_point", ["int8"], self._grid)

    @property
    def format(self) -> Format:
        dtype = self.places["scale"].dtype.name
        return self.scheme._replace(scale=E8M0 if dtype == "uint8" else dtype).format

    def load(self) -> list[NDArray[Any]]:
        """The arrays of `format`, in the order of a `FrozenArray`'s. Each is [..., out, n]."""
        format, inputs, codes = self.format, self.shape[-1], self._codes()
        if (stated := self.places.get("shape")) and tuple(stated.load().flat) != self.shape:
            raise _inconsistent(stated, f"holds {stated.load().tolist()}, and not {self.shape}")
        count, length = format.blocks(inputs)
        if self.scheme.has_zero_point:
            zeros = self._for_each_output(self._zero_points()).repeat(length, -1)[..., :inputs]
            codes = np.subtract(codes, zeros, dtype=format.elements)
        elif (unused := self.places.get("zero_point")) and unused.load().astype("float32").any():
            raise _inconsistent(unused, "isn't zero, though the weight is symmetric")
        if padding := count * length - inputs:
            codes = np.pad(codes, [(0, 0)] * (codes.ndim - 1) + [(0, padding)])
        if format.is_packed:
            halves = codes.view(np.uint8).reshape(*self.shape[:-1], count, 2, -1)
            codes = (halves[..., 0, :] & 15 | halves[..., 1, :] << 4).reshape(*self.shape[:-1], -1)
        scale = self.places["scale"].load().view(format.scale).reshape(self._grid)
        arrays = [codes, self._for_each_output(self._finite("scale", scale))]
        if format.has_global_scale:
            # The file holds a divisor. We multiply by its reciprocal, as vLLM does.
            divisor = self._finite("global_scale", self.places["global_scale"].load())
            with np.errstate(divide="ignore", over="ignore"):
                factor = self._finite("global_scale", 1 / divisor.reshape(*self.shape[:-2], 1, 1))
            arrays.append(factor.repeat(self.shape[-2], -2))
        return arrays

    @property
    def _grid(self) -> tuple[int, ...]:
        """The shape of the scales in the file."""
        sizes = zip(self.shape[-2:], self.scheme.block, strict=True)
        return (*self.shape[:-2], *(math.ceil(size / (block or size)) for size, block in sizes))

    @property
    def _bits(self) -> int:
        return 4 if self.scheme.elements in ("int4", FP4) else 8

    def _words(self, count: int) -> int:
        """How many words of 32 bits hold `count` codes."""
        return math.ceil(count * self._bits / 32)

    def _codes_in_file(self) -> tuple[list[str], tuple[int, ...]]:
        """The dtype and the shape that the scheme gives the codes."""
        (*rows, inputs), key = self.shape, self.places["codes"].key
        if self.scheme.elements == FP4:
            in_blocks = (self._grid[-1], self.scheme.block[1] // 2)
            return ["uint8"], (*rows, *(in_blocks if key.endswith("_blocks") else [inputs // 2]))
        if self.scheme.elements != FP8 and key.endswith("_packed"):
            return ["int32"], (*rows, self._words(inputs))
        shape = (*rows[:-1], inputs, rows[-1]) if self.is_transposed else self.shape
        return [FP8 if self.scheme.elements == FP8 else "int8"], shape

    def _require(self, role: str, dtypes: Sequence[str], shape: tuple[int, ...]) -> None:
        place = self.places[role]
        if place.dtype.name not in dtypes:
            raise _inconsistent(place, f"is {place.dtype.name}, and not {' or '.join(dtypes)}")
        # Writers differ in whether scales keep their last axes of size 1.
        rank = len(place.shape)
        if place.shape != shape[:rank] or math.prod(shape[rank:]) != 1:
            raise _inconsistent(place, f"has shape {place.shape}, and config.json makes it {shape}")

    def _codes(self) -> NDArray[Any]:
        """A byte for each element: an int8, an fp8, or the bits of an fp4."""
        codes = (place := self.places["codes"]).load()
        if codes.dtype == np.int32:
            return self._integers(codes)[..., : self.shape[-1]]
        if self.scheme.elements == FP4:
            return _nibbles(codes).reshape(self.shape)
        if self.scheme.elements == "int4" and not -8 <= codes.min() <= codes.max() < 8:
            raise _inconsistent(place, "has values that need more than 4 bits")
        return codes.swapaxes(-1, -2) if self.is_transposed else codes

    def _integers(self, words: NDArray[Any]) -> NDArray[np.int8]:
        """Unpacks words along the last axis. Their codes are offset to make them unsigned."""
        codes = np.ascontiguousarray(words).view(np.uint8)
        codes = _nibbles(codes) if self._bits == 4 else codes
        return (codes - np.uint8(2 ** (self._bits - 1))).view(np.int8)

    def _zero_points(self) -> NDArray[Any]:
        zeros = self.places["zero_point"].load()
        if zeros.dtype != np.int32:
            return zeros.reshape(self._grid)
        by_block = zeros.reshape(*self.shape[:-2], -1, self._grid[-1]).swapaxes(-1, -2)
        return self._integers(by_block).swapaxes(-1, -2)[..., : self._grid[-2], :]

    def _for_each_output(self, by_block: NDArray[Any]) -> NDArray[Any]:
        outputs = self.shape[-2]
        return by_block.take(np.arange(outputs) // (self.scheme.block[0] or outputs), axis=-2)

    def _finite(self, role: str, scales: NDArray[Any]) -> NDArray[Any]:
        if not np.isfinite(scales).all():
            place = self.places[role]
            raise UserError(
                f"{place.path}: {place.key} gives weights that aren't finite; fetch the file "
                "again, or quantize the model anew"
            )
        return scales


def tensors_of(name: str, places: Mapping[str, Place]) -> dict[str, str]:
    """The names of those of `places` that hold the weight `name`, by role."""
    return {role: name + suffix for suffix, role in _ROLES.items() if name + suffix in places}


def is_quantized(name: str, places: Mapping[str, Place]) -> bool:
    found = tensors_of(name, places)
    if "codes" not in found:
        return False
    return found != {"codes": name} or places[name].dtype.itemsize == 1


def under(schemes: Sequence[Scheme], name: str, places: Mapping[str, Place], **form: Any) -> Coded:
    """The weight `name` under the first of `schemes` that it fits. Errors are the first's.

    `form` has the other fields of `Coded`.
    """
    own, errors = {role: places[key] for role, key in tensors_of(name, places).items()}, []
    for scheme in schemes:
        try:
            return Coded(places=own, scheme=scheme, **form)
        except UserError as error:
            errors.append(error)
    raise errors[0] if errors else _inconsistent(own["codes"], "has no scheme")


def _nibbles(packed: NDArray[Any]) -> NDArray[Any]:
    """Two bytes for each, with its low half first."""
    return np.stack([packed & 15, packed >> 4], axis=-1).reshape(*packed.shape[:-1], -1)


def _inconsistent(place: Place, problem: str) -> UserError:
    return UserError(
        f"{place.path}: {place.key} {problem}; use the quantization_config that belongs to these "
        "weights, or fetch the model again"
    )
