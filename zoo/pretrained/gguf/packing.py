"""A quantized matrix's codes and scales, as the bytes of GGUF's blocks. Nothing is rounded here."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from gguf import GGMLQuantizationType, LlamaFileType
from numpy.typing import NDArray

Bytes = NDArray[np.uint8]


class Type(NamedTuple):
    """One of GGUF's types of tensor.

    Attributes:
      tensor: its number in a tensor's header.
      file: its number for a file that is mostly of this type.
      pack: takes a value `[..., out, in]`, and gives an array `[..., out, its row's blocks]`.
    """

    tensor: GGMLQuantizationType
    file: LlamaFileType
    pack: Callable[[Any], NDArray[Any]]


def _q8_0(matrix: Any) -> Bytes:
    return _blocks(_as(matrix.scale, "float16"), _as(matrix.data, "int8"), 32)


def _q4_0(matrix: Any) -> Bytes:
    codes = _as(np.asarray(matrix.data).astype(np.int8) + 8, "int8")
    return _blocks(_as(matrix.scale, "float16"), _nibbles(codes, 32), 16)


def _nvfp4(matrix: Any) -> Bytes:
    """GGUF puts four of its blocks together, after their four scales."""
    codes = _nibbles(_as(matrix.data, "float4_e2m1fn"), 16)
    return _blocks(_as(matrix.scale.data, "float8_e4m3fn"), codes, 32)


def _as(array: Any, dtype: str) -> Bytes:
    """The bytes of an array that must have this dtype already, since a cast would round."""
    if array.dtype != dtype:
        raise TypeError(f"a block needs {dtype}, and not {array.dtype}")
    return np.ascontiguousarray(array).view(np.uint8)


def _nibbles(codes: Bytes, block: int) -> Bytes:
    """Each byte gets a code from a block's first half, and above it one from the second half."""
    halves = codes.reshape(*codes.shape[:-1], -1, 2, block // 2)
    low, high = halves[..., 0, :], halves[..., 1, :]
    return np.asarray(low & 15 | high << 4, np.uint8).reshape(*codes.shape[:-1], -1)


def _blocks(scales: Bytes, codes: Bytes, length: int) -> Bytes:
    """Rows in which each `length` bytes of codes follow their share of the scales."""
    rows, count = codes.shape[:-1], codes.shape[-1] // length
    parts = [part.reshape(*rows, count, -1) for part in (scales, codes)]
    return np.concatenate(parts, axis=-1).reshape(*rows, -1)


FORMATS = ("q4_0", "q8_0", "nvfp4")
# Sixteen bits are bfloat16. Most models are published in it, and float16 lacks its range.
TYPES = {
    "q4_0": Type(GGMLQuantizationType.Q4_0, LlamaFileType.MOSTLY_Q4_0, _q4_0),
    "q8_0": Type(GGMLQuantizationType.Q8_0, LlamaFileType.MOSTLY_Q8_0, _q8_0),
    "nvfp4": Type(GGMLQuantizationType.NVFP4, LlamaFileType.MOSTLY_NVFP4, _nvfp4),
    "bfloat16": Type(
        GGMLQuantizationType.BF16, LlamaFileType.MOSTLY_BF16, lambda x: np.asarray(x, "bfloat16")
    ),
    "float32": Type(
        GGMLQuantizationType.F32, LlamaFileType.ALL_F32, lambda x: np.asarray(x, "float32")
    ),
}
