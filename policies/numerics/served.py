"""The formats that a model is served in, and the one quantizer of the forward pass and the export.

Every program on every chip must give the same codes. A chip's division is approximate, and a
compiler may fuse a product into a sum. So here a quotient only says which two codes lie around an
element, and a comparison with the midpoint between them decides.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from policies.errors import PolicyError
from policies.numerics import exponents
from policies.numerics.quantized import Quantized
from policies.numerics.rounding import from_bits, round_to, to_bits, widen
from policies.registry import Registry

# No scale is smaller, so that nothing here is subnormal in float32. Chips differ on those numbers.
_LEAST_SCALE = 2.0**-100


@dataclasses.dataclass(frozen=True, kw_only=True)
class ServedFormat:
    """A format for a matrix's weights: narrow codes, and a scale for each block of its inputs.

    Attributes:
      name: its value of `Policy.serving`.
      codes: the codes' dtype.
      scales: the scales' dtype.
      blocks: the lengths that a block may have. A matrix takes the first that divides its inputs.
        With none, each row is one block.
      choose: `choose(format, blocks, axis)` gives a float32 scale for each block along `axis`, and
        keeps that axis. The codes are the nearest for this scale, and the file holds it rounded
        to `scales`. It must give the same bits however it is compiled.
      has_tensor_scale: whether the scales are multiplied by one more, for the whole matrix. That
        one is a power of two, so a file may hold its reciprocal instead.
      ties_up: whether a tie takes the higher code, and not the one that is further from zero.
      embedding: the format that goes with this one for a table that is only looked up, or None.
      head: likewise for the output layer, and for a table that is tied to it.
    """

    name: str
    codes: str
    scales: str
    blocks: tuple[int, ...]
    choose: Callable[["ServedFormat", jax.Array, int], jax.Array]
    has_tensor_scale: bool = False
    ties_up: bool = False
    embedding: str | None = None
    head: str | None = None

    @property
    def limits(self) -> tuple[float, float]:
        """The lowest and the highest code."""
        info: Any = (jnp.iinfo if _is_integer(self.codes) else jnp.finfo)(self.codes)
        return float(info.min), float(info.max)

    def block_for(self, inputs: int, name: str = "this matrix") -> int:
        """The length of a block in a matrix with that many inputs."""
        for block in self.blocks or (inputs,):
            if inputs and inputs % block == 0:
                return block
        raise PolicyError(
            f"{self.name} can't hold {name}: it has {inputs} inputs, which aren't whole blocks of "
            f"{min(self.blocks, default=1)}; give it an override with serving=None, or choose "
            "another format"
        )


def _peak(x: jax.Array, axis: Any) -> jax.Array:
    # We take the maximum of the bits, since a maximum of floats across devices may drop a NaN.
    return from_bits(to_bits(jnp.abs(x)).max(axis, keepdims=True))


def _signed_peak(format: ServedFormat, blocks: jax.Array, axis: int) -> jax.Array:
    """Gives the lowest code to the first element of the largest magnitude, whatever its sign."""
    peak = _peak(blocks, axis)
    # The lowest bit of an element's mark is its sign, and the others are its place.
    marks = 2 * lax.broadcasted_iota(jnp.int32, blocks.shape, axis) + (blocks < 0)
    first = jnp.where(jnp.abs(blocks) == peak, marks, 2 * blocks.shape[axis])
    is_negative = first.min(axis, keepdims=True) & 1
    return jnp.where(is_negative, -peak, peak) * (1 / format.limits[0])


def _unrounded_peak(format: ServedFormat, blocks: jax.Array, axis: int) -> jax.Array:
    """Gives the highest code to the largest magnitude."""
    return _peak(blocks, axis) * (1 / format.limits[1])


def _rounded_peak(format: ServedFormat, blocks: jax.Array, axis: int) -> jax.Array:
    """The least positive scale under which no element saturates, with a stored scale's digits."""
    lowest, highest = format.limits
    if lowest == -highest:
        return _with_digits(_unrounded_peak(format, blocks, axis), format.scales)
    shares = jnp.where(blocks < 0, np.float32(1 / lowest), np.float32(1 / highest))
    return _with_digits(_peak(blocks * shares, axis), format.scales)


def _with_digits(x: jax.Array, dtype: str) -> jax.Array:
    """`x` with the mantissa of `dtype`, and with float32's range."""
    return lax.reduce_precision(x, 8, jnp.finfo(dtype).nmant)


FORMATS = Registry[ServedFormat]("served format", PolicyError)
for _format in (
    # llama.cpp keeps the head in Q6_K. `gguf` can't write that, so Q8_0 stands in for it.
    ServedFormat(
        name="q4_0",
        codes="int4",
        scales="float16",
        blocks=(32,),
        choose=_signed_peak,
        ties_up=True,
        embedding="q4_0",
        head="q8_0",
    ),
    ServedFormat(
        name="q8_0",
        codes="int8",
        scales="float16",
        blocks=(32,),
        choose=_unrounded_peak,
        embedding="q8_0",
        head="q8_0",
    ),
    # vLLM and `transformers` cast the scales of int4 and fp8 to the model's dtype as they load.
    ServedFormat(
        name="int4", codes="int4", scales="bfloat16", blocks=(128, 64, 32), choose=_rounded_peak
    ),
    ServedFormat(
        name="nvfp4",
        codes="float4_e2m1fn",
        scales="float8_e4m3fn",
        blocks=(16,),
        choose=_rounded_peak,
        has_tensor_scale=True,
    ),
    ServedFormat(
        name="fp8", codes="float8_e4m3fn", scales="bfloat16", blocks=(), choose=_rounded_peak
    ),
):
    FORMATS.register(_format)


def quantize(matrix: Any, format: str, peak: Any = None) -> Quantized:
    """The codes and scales that a file in `format` holds. `.dequantize()` is the served value.

    Args:
      matrix: `[..., outputs, inputs]`. A block that isn't finite, or is too large for the format,
        gets a scale of NaN.
      format: one of `FORMATS`.
      peak: for a format with a scale for the tensor, the largest magnitude among the matrices that
        share that scale, with the shape `[...]`. By default each matrix has its own.

    Returns:
      Unpacked codes with the shape of `matrix`, and scales `[..., outputs, blocks]`. With a scale
        for the tensor, those are a `Quantized` too, whose own scale is `[..., 1, 1]`.
    """
    if len(matrix.shape) < 2:
        raise PolicyError(f"{format} holds matrices, and not the shape {list(matrix.shape)}")
    return _quantize(matrix, FORMATS.find(format), peak)


@functools.partial(jax.jit, static_argnums=1)
def _quantize(matrix: Any, format: ServedFormat, peak: Any) -> Quantized:
    matrix, exponent = as_float32(matrix), None
    if format.has_tensor_scale:
        values = matrix if peak is None else jnp.asarray(peak)[..., None, None]
        exponent = tensor_exponent(values, format, (-2, -1))
        exponent = jnp.broadcast_to(exponent, (*matrix.shape[:-2], 1, 1))
    return encoded(matrix, format, exponent)


def encoded(matrix: jax.Array, format: ServedFormat, exponent: Any) -> Quantized:
    """As `quantize`, for float32. `exponent` is from `tensor_exponent`, or None."""
    codes, scales = _codes_and_scales(matrix, format, matrix.ndim - 1, exponent)
    stored: Any = scales[..., 0]
    if format.has_tensor_scale:
        narrow = exponents.times(stored, -exponent).astype(format.scales)
        stored = Quantized(narrow, exponents.power_of_two(exponent), format.scales)
    else:
        stored = stored.astype(format.scales)
    data = codes.reshape(matrix.shape).astype(format.codes)
    return Quantized(data, stored, format.codes, -1, matrix.shape[-1])


def rounded(x: jax.Array, format: ServedFormat, axis: int, exponent: Any) -> jax.Array:
    """The value of `encoded`, for inputs along any `axis`. It moves no data and makes no codes."""
    codes, scales = _codes_and_scales(x, format, axis % x.ndim, exponent)
    return (codes * scales).reshape(x.shape)


def tensor_exponent(x: jax.Array, format: ServedFormat, axes: tuple[int, ...]) -> jax.Array:
    """The least exponent of a tensor's scale under which its blocks' scales fit their dtype.

    A tensor lies along `axes`, which are kept. Tensors that share a scale take the largest.
    """
    peak = _peak(jnp.where(jnp.isfinite(x), widen(x), 0), axes)
    top = _with_digits(peak * (1 / format.limits[1]), format.scales)
    below = top * ((1 - 2.0**-20) / float(jnp.finfo(format.scales).max))
    return exponents.exponent_of(jnp.maximum(below, _LEAST_SCALE)) + 1


def as_float32(weight: Any) -> jax.Array:
    """The value of an array, or of a weight that is held in a frozen or a scaled format."""
    return widen(jnp.asarray(weight[...]))


def _codes_and_scales(
    x: jax.Array, format: ServedFormat, axis: int, exponent: Any
) -> tuple[jax.Array, jax.Array]:
    """Both as float32, with `axis` split into two: the blocks, and the elements of each."""
    block = format.block_for(x.shape[axis])
    blocks = x.reshape(*x.shape[:axis], x.shape[axis] // block, block, *x.shape[axis + 1 :])
    scales = format.choose(format, blocks, axis + 1)
    if format.has_tensor_scale:
        # The scales stay normal numbers, since vLLM's Marlin kernel reads the others as zero.
        tensor = jnp.expand_dims(exponents.power_of_two(exponent), axis + 1)
        info = jnp.finfo(format.scales)
        scales = jnp.maximum(scales, tensor * float(info.smallest_normal))
        stored = jnp.where(scales <= tensor * float(info.max), scales, jnp.nan)
    else:
        scales = jnp.where(jnp.abs(scales) < _LEAST_SCALE, _LEAST_SCALE, scales)
        stored = round_to(scales, format.scales)
    return _nearest(blocks, scales, format), jnp.where(jnp.isfinite(stored), stored, jnp.nan)


def _nearest(x: jax.Array, scales: jax.Array, format: ServedFormat) -> jax.Array:
    """The code that is nearest to `x / scales`, as float32."""
    magnitude, unit = jnp.abs(x), jnp.abs(scales)
    is_negative = (x < 0) != (scales < 0)
    quotient = magnitude * (1 / unit)
    if _is_integer(format.codes):
        spacing: Any = 1.0
        below = jnp.floor(quotient)
    else:
        info = jnp.finfo(format.codes)
        binade = to_bits(jnp.maximum(quotient, float(info.smallest_normal))) & (0xFF << 23)
        bits = binade - (info.nmant << 23)
        spacing, reciprocal = from_bits(bits), from_bits((254 << 23) - bits)
        below = jnp.floor(quotient * reciprocal) * spacing
    midpoint = (below + 0.5 * spacing) * unit
    is_above = magnitude >= midpoint
    if format.ties_up:
        is_above = jnp.where(is_negative, magnitude > midpoint, is_above)
    codes = jnp.where(is_above, below + spacing, below)
    return jnp.clip(jnp.where(is_negative, -codes, codes), *format.limits)


def _is_integer(dtype: str) -> bool:
    return bool(jnp.issubdtype(dtype, jnp.integer))
