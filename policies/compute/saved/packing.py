"""An activation between the forward and the backward pass: rounded, or in scaled fp8."""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from policies.compute import scopes
from policies.errors import PolicyError
from policies.numerics import Quantized, Quantizer
from policies.tracing import Aval, paths

DTYPE = "float8_e4m3fn"
_SHORTEST_ROW = 16  # shorter rows share one scale, which would otherwise be much of their size


def _nominal(length: Any) -> int:
    """`length`, or a likely one in place of a symbol of `jax.export`."""
    return 128 if jax.export.is_symbolic_dim(length) else int(length)


def size(aval: Any, *, is_packed: bool) -> int:
    """The bytes to keep. Only one scale counts, since counting all would favour long rows."""
    if not hasattr(aval, "dtype"):
        return 0
    count = math.prod(map(_nominal, aval.shape))
    return int(count + 4 if is_packed else count * aval.dtype.itemsize)


def can_pack(aval: Aval) -> bool:
    if not paths.is_float(aval) or aval.memory_space != jax.memory.Space.Device:
        return False
    return size(aval, is_packed=True) < size(aval, is_packed=False)


def is_narrow(aval: Aval) -> bool:
    return paths.is_float(aval) and aval.dtype.itemsize == 2


def rounded(x: jax.Array) -> jax.Array:
    """`x`, even where a compiler has held it in float32. Float16 keeps its subnormals."""
    with jax.named_scope(scopes.SAVED):
        return lax.reduce_precision(x, jnp.finfo("float32").nexp, jnp.finfo(x.dtype).nmant)


def pack(x: jax.Array) -> Quantized:
    with jax.named_scope(scopes.SAVED):
        return _pack(x)


@jax.custom_jvp
def _pack(x: jax.Array) -> Quantized:
    """The elements are held as bytes, which no compiler widens."""
    data, scale = _quantizer(x.shape).quantize(x, [x.ndim - 1])
    return Quantized(lax.bitcast_convert_type(data, jnp.uint8), scale)


@_pack.defjvp
def _refuse(*_: object) -> Any:
    raise PolicyError(
        "saved_activations='float8' rounds what the backward pass reads, so a gradient can't be "
        "differentiated again; take the inner gradient inside the loss, or use None"
    )


def unpack(packed: Quantized, aval: Aval) -> jax.Array:
    elements = packed._replace(data=lax.bitcast_convert_type(packed.data, DTYPE))
    return (
        _quantizer(aval.shape).dequantize(elements, [aval.ndim - 1], aval.shape).astype(aval.dtype)
    )


def _quantizer(shape: tuple[int, ...]) -> Quantizer:
    return Quantizer(DTYPE, "row" if _nominal(shape[-1]) >= _SHORTEST_ROW else "tensor")
