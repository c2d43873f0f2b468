"""An activation in scaled fp8, between the forward and the backward pass."""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from policies.errors import PolicyError
from policies.numerics import Quantized, Quantizer
from policies.tracing import Aval, paths

DTYPE = "float8_e4m3fn"
SCOPE = "saved_in_fp8"
_SHORTEST_ROW = 16  # shorter rows share one scale, which would otherwise be much of their size


def can_pack(aval: Aval) -> bool:
    return paths.is_float(aval) and aval.dtype.itemsize > 1 and size(aval) < unpacked_size(aval)


def unpacked_size(aval: Any) -> int:
    return math.prod(aval.shape) * aval.dtype.itemsize if hasattr(aval, "dtype") else 0


def size(aval: Aval) -> int:
    """The bytes of the elements, and of one scale. Counting all would favour long rows."""
    return math.prod(aval.shape) + 4


@jax.custom_jvp
def pack(x: jax.Array) -> Quantized:
    """The elements are held as bytes, which no compiler widens."""
    with jax.named_scope(SCOPE):
        data, scale = _quantizer(x.shape).quantize(x, [x.ndim - 1])
        return Quantized(lax.bitcast_convert_type(data, jnp.uint8), scale)


@pack.defjvp
def _refuse(*_: object) -> Any:
    raise PolicyError(
        "saved_activations='float8' rounds what the backward pass reads, so a gradient can't be "
        "differentiated again; take the inner gradient inside the loss, or use None"
    )


def unpack(packed: Quantized, aval: Aval) -> jax.Array:
    elements = packed._replace(data=lax.bitcast_convert_type(packed.data, DTYPE))
    return _quantizer(aval.shape).dequantize(elements, [aval.ndim - 1], aval.shape).astype(aval.dtype)


def _quantizer(shape: tuple[int, ...]) -> Quantizer:
    return Quantizer(DTYPE, "row" if shape[-1] >= _SHORTEST_ROW else "tensor")
