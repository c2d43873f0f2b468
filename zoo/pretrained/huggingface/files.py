"""The dtypes of safetensors files, and where each tensor lies in one."""

import json
import math
import pathlib
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np
import safetensors
from numpy.typing import NDArray

from zoo.errors import UserError

BFLOAT16 = np.dtype(ml_dtypes.bfloat16)
_FLOATS = {"F32": np.dtype("float32"), "BF16": BFLOAT16, "F16": np.dtype("float16")}
# The codes, scales and shapes of quantized weights may also have these.
_OTHERS = {
    "F8_E4M3": np.dtype(ml_dtypes.float8_e4m3fn),
    "F8_E8M0": np.dtype(ml_dtypes.float8_e8m0fnu),
    "U8": np.dtype("uint8"),
    **{f"I{bits}": np.dtype(f"int{bits}") for bits in (8, 32, 64)},
}
NAMES = {dtype: name for name, dtype in (_FLOATS | _OTHERS).items()}  # as a file's header has them


class Place(NamedTuple):
    """Where a tensor lies."""

    path: pathlib.Path
    key: str
    stored_as: str  # the file's name for its dtype
    shape: tuple[int, ...]
    offset: int

    @property
    def dtype(self) -> np.dtype[Any]:
        if self.stored_as in _OTHERS:
            return _OTHERS[self.stored_as]
        self.check_dtype()
        return _FLOATS[self.stored_as]

    def check_dtype(self) -> None:
        """Refuses a tensor that can't be a whole weight."""
        if self.stored_as not in _FLOATS:
            raise UserError(
                f"{self.path}: {self.key} is {self.stored_as}; use weights in {', '.join(_FLOATS)}"
            )

    def load(self) -> NDArray[Any]:
        size = math.prod(self.shape) * self.dtype.itemsize
        content = np.fromfile(self.path, np.uint8, size, offset=self.offset)
        if content.size < size:
            raise UserError(f"{self.path} was cut short while it was being read; fetch it again")
        return content.view(self.dtype).reshape(self.shape)

    def mapped(self) -> NDArray[Any]:
        """As `load`, but nothing is read until it is used."""
        return np.memmap(self.path, self.dtype, "r", self.offset, self.shape)


def places_in(path: pathlib.Path) -> list[Place]:
    """A file's tensors.

    The library only checks the file. To read with it, we would either parse the header again for
    each tensor, or keep the file mapped, and with it every page that has been read.
    """
    try:
        with safetensors.safe_open(path, framework="numpy") as checked:
            keys = checked.keys()
    except safetensors.SafetensorError as error:
        raise UserError(f"{path} is no whole safetensors file ({error}); fetch it again") from None
    with path.open("rb") as file:
        length = int.from_bytes(file.read(8), "little")
        header = json.loads(file.read(length))

    def place(key: str) -> Place:
        entry = header[key]
        offset = 8 + length + entry["data_offsets"][0]
        return Place(path, key, entry["dtype"], tuple(entry["shape"]), offset)

    return [place(key) for key in keys]
