"""The formats that a model is served in, and the quantizer of both the forward pass and exports."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from policies.errors import PolicyError
from policies.numerics import block_scales, exponents
from policies.numerics.quantized import Quantized
from policies.numerics.rounding import round_to, widen
from policies.registry import Registry


@dataclasses.dataclass(frozen=True, kw_only=True)
class ServedFormat:
    """A format for a matrix's weights: narrow codes, and a scale for each block of its inputs.

    Attributes:
      name: its value of `Policy.serving`.
      codes: the codes' dtype.
      scales: the scales' dtype.
      blocks: the lengths that a block may have. A matrix takes the first that divides its inputs.
        With none, each row is one block.
      choose: gives a float32 scale for each block, as the functions in `block_scales` do. The codes
        are the nearest for this scale, and the file holds it rounded to `scales`.
      has_tensor_scale: whether the scales are multiplied by one more, for the whole matrix. That
        one is a power of two, so a file may hold its reciprocal instead.
      embedding: the format that goes with this one for a table that is only looked up, or None.
      head: likewise for the output layer, and for a table that is tied to it.
      wider: the format that `calibrate` tries between this one and no rounding, if any.
    """

    name: str
    codes: str
    scales: str
    blocks: tuple[int, ...]
    choose: Callable[[jax.Array, int, str, str], jax.Array]
    has_tensor_scale: bool = False
    embedding: str | None = None
    head: str | None = None
    wider: str | None = None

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


FORMATS = Registry[ServedFormat]("served format", PolicyError)
for _format in (
    # llama.cpp keeps the head in Q6_K. `gguf` can't write that, so Q8_0 stands in for it.
    ServedFormat(
        name="q4_0",
        codes="int4",
        scales="float16",
        blocks=(32,),
        choose=functools.partial(block_scales.fitted, is_signed=True),
        embedding="q4_0",
        head="q8_0",
        wider="q8_0",
    ),
    ServedFormat(
        name="q8_0",
        codes="int8",
        scales="float16",
        blocks=(32,),
        choose=block_scales.by_peak,
        embedding="q8_0",
        head="q8_0",
    ),
    # vLLM and `transformers` cast the scales of int4 and fp8 to the model's dtype as they load.
    ServedFormat(
        name="int4",
        codes="int4",
        scales="bfloat16",
        blocks=(128, 64, 32),
        choose=block_scales.fitted,
        wider="fp8",
    ),
    ServedFormat(
        name="nvfp4",
        codes="float4_e2m1fn",
        scales="float8_e4m3fn",
        blocks=(16,),
        choose=block_scales.among_neighbours,
        has_tensor_scale=True,
        wider="fp8",
    ),
    ServedFormat(
        name="fp8",
        codes="float8_e4m3fn",
        scales="bfloat16",
        blocks=(),
        choose=block_scales.by_range,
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
    """The exponent of a tensor's scale, under which its blocks' scales fit their dtype.

    A tensor lies along `axes`, which are kept. Tensors that share a scale take the largest.
    """
    peak = block_scales.peak(jnp.where(jnp.isfinite(x), widen(x), 0), axes)
    largest = block_scales.limits(format.codes)[1] * block_scales.limits(format.scales)[1]
    # The second binade is for a search, which may choose a larger scale than the plain one.
    return exponents.exponent_of(block_scales.at_least(peak * (1 / largest))) + 2


def as_float32(weight: Any) -> jax.Array:
    """The value of an array, or of a weight that is held in a frozen or a scaled format."""
    return widen(jnp.asarray(weight[...]))


def _codes_and_scales(
    x: jax.Array, format: ServedFormat, axis: int, exponent: Any
) -> tuple[jax.Array, jax.Array]:
    """Both as float32, with `axis` split into two: the blocks, and the elements of each."""
    block = format.block_for(x.shape[axis])
    blocks = x.reshape(*x.shape[:axis], x.shape[axis] // block, block, *x.shape[axis + 1 :])
    scales = format.choose(blocks, axis + 1, format.codes, format.scales)
    if format.has_tensor_scale:
        # The scales stay normal numbers, since vLLM's Marlin kernel reads the others as zero.
        tensor = jnp.expand_dims(exponents.power_of_two(exponent), axis + 1)
        info = jnp.finfo(format.scales)
        scales = jnp.maximum(scales, tensor * float(info.smallest_normal))
        stored = jnp.where(scales <= tensor * float(info.max), scales, jnp.nan)
    else:
        scales = block_scales.at_least(scales)
        stored = round_to(scales, format.scales)
    scales, stored = block_scales.once((scales, jnp.where(jnp.isfinite(stored), stored, jnp.nan)))
    return block_scales.nearest(blocks, scales, format.codes), stored
