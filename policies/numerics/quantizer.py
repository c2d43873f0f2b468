"""`Quantizer`: turns a tensor into narrow elements and their scales."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from policies.errors import PolicyError, check_choice
from policies.numerics import exponents, nf4, noise
from policies.numerics.quantized import Quantized
from policies.numerics.rounding import has_nan, round_to, saturate

Axes = Sequence[int]
# Each type of scale, with the dtype that holds it.
_SCALES = {
    "power_of_two": "float32",
    "e8m0": "float8_e8m0fnu",
    "float32": "float32",
    "bfloat16": "bfloat16",
    "e4m3": "float8_e4m3fn",
}
_FP4, _E4M3 = "float4_e2m1fn", jnp.finfo(jnp.float8_e4m3fn)
_CHOICES = {"scale": _SCALES, "rounding": ("nearest", "stochastic")}


@dataclasses.dataclass(frozen=True)
class Quantizer:
    """Describes how to store a tensor as `data * scale`.

    Each scale is just large enough that the elements which share it don't saturate. A `Recipe`
    gives a quantizer for each tensor of a matmul.

    Attributes:
      dtype: the elements' dtype: a narrow float such as "float8_e4m3fn", "int8" or "int4". Or
        "nf4", whose elements are uint8 indices of its 16 levels.
      block: which elements share a scale: the whole "tensor", a "row" along the axes given to
        `quantize`, or this many consecutive elements of a row.
      scale: the scales' type: a "power_of_two" in float32, a power of two in one "e8m0" byte, or
        any "float32" or "bfloat16". An "e4m3" is multiplied by a float32 for the whole tensor, as
        in NVFP4.
      rounding: "nearest", or for integers and fp4 "stochastic".

    Examples:
      >>> import jax.numpy as jnp, policies
      >>> quantizer = policies.Quantizer("int8", block="row", scale="float32")
      >>> quantizer.quantize(jnp.array([[1.0, -4.0], [0.1, 0.3]]), axes=[1]).data.tolist()
      [[32, -127], [42, 127]]
    """

    dtype: str
    block: str | int = "tensor"
    scale: str = "power_of_two"
    rounding: str = "nearest"

    def __post_init__(self) -> None:
        for field, choices in _CHOICES.items():
            check_choice(field, getattr(self, field), choices)
        if self.block not in ("tensor", "row") and not (type(self.block) is int and self.block > 0):
            raise PolicyError(f"block={self.block!r} must be 'tensor', 'row' or a length")
        if self.rounding == "stochastic" and not (self.is_integer or self.dtype == _FP4):
            raise PolicyError(
                f"rounding='stochastic' needs an integer dtype or fp4, not {self.dtype}"
            )
        if self.scale == "e4m3" and not isinstance(self.block, int):
            raise PolicyError(f"scale='e4m3' needs a length of block, not {self.block!r}")

    @property
    def is_integer(self) -> bool:
        """Whether the elements are integers."""
        return self.dtype != nf4.NAME and bool(jnp.issubdtype(self.dtype, jnp.signedinteger))

    @property
    def largest(self) -> float:
        """The largest finite value of `dtype`."""
        if self.dtype == nf4.NAME:
            return nf4.LEVELS[-1]
        return float(jnp.iinfo(self.dtype).max if self.is_integer else jnp.finfo(self.dtype).max)

    def quantize(
        self,
        x: jax.Array,
        axes: Axes,
        peak: jax.Array | None = None,
        bits: jax.Array | None = None,
        largest: float | None = None,
    ) -> Quantized:
        """Quantizes `x`. A non-finite element gives NaN when it is dequantized.

        Args:
          x: any floating-point array.
          axes: the axes that a row runs along; for a matmul, the contracted ones.
          peak: the magnitude to scale for, in place of the measured one. Larger values saturate.
          bits: for stochastic rounding, a random uint32 for each element.
          largest: for integers, the largest code to use; by default, the dtype's.

        Returns:
          The elements as `data`, and their scales as `scale`. With blocks, `axes` are merged into
            one last axis, which is padded to whole blocks.
        """
        largest, x32 = largest or self.largest, self._in_blocks(x.astype(jnp.float32), axes)
        measured = self._peak(x32, axes) if peak is None or not self._holds_nan else peak
        scale, of_tensor = self._scales(measured if peak is None else peak, largest)
        units = x32 * (1 / (scale if of_tensor is None else scale * of_tensor))
        if not self._holds_nan:  # The elements can't be NaN, so their scale must show one.
            scale = jnp.where(jnp.isfinite(measured), scale, jnp.nan)
        if self.rounding == "stochastic":
            if bits is None:
                raise PolicyError("rounding='stochastic' needs random bits; pass bits=")
            step = 1 if self.is_integer else _fp4_step(units)
            units = jnp.floor(units / step + self._in_blocks(noise.uniform(bits), axes)) * step
        elif self.dtype == _FP4:  # Where fp4 is emulated, XLA may drop the cast to it and back.
            units = jnp.round(units / _fp4_step(units)) * _fp4_step(units)
        if self.is_integer:
            data = jnp.clip(jnp.round(units), -largest, largest).astype(self.dtype)
        else:
            data = nf4.encode(units) if self.dtype == nf4.NAME else saturate(units, self.dtype)
        if not isinstance(self.block, int):
            return Quantized(data, scale.astype(_SCALES[self.scale]), self.dtype)
        data, scale = data.reshape(*data.shape[:-2], -1), scale[..., 0].astype(_SCALES[self.scale])
        if of_tensor is not None:
            scale = Quantized(scale, of_tensor, _SCALES[self.scale])
        return Quantized(data, scale, self.dtype, -1, math.prod(x.shape[axis] for axis in axes))

    def in_squares(self, x: jax.Array, axes: Axes, across: Axes) -> Quantized:
        """As `quantize`, but as many rows as a block is long share their scales.

        Args:
          x: any floating-point array.
          axes: the axes that a row runs along.
          across: the axes that number the rows. Swapping these with `axes` gives the same values.

        Returns:
          As for `quantize`. Each row has its own copy of the scales.
        """
        peaks = self._peak(self._in_blocks(x.astype(jnp.float32), axes), axes)
        rows = [axis - sum(other < axis for other in axes) for axis in across]
        squares = self._in_blocks(peaks, rows)
        shared = jnp.broadcast_to(self._peak(squares, rows), squares.shape)
        length = math.prod(x.shape[axis] for axis in across)
        shared = shared.reshape(*shared.shape[:-2], -1)[..., :length]
        return self.quantize(x, axes, _restored(shared, rows, peaks.shape))

    def dequantize(self, quantized: Quantized, axes: Axes, shape: tuple[int, ...]) -> jax.Array:
        """The inverse of `quantize`.

        Args:
          quantized: the result of `quantize`.
          axes: the axes that were passed to `quantize`.
          shape: the shape of the original tensor.

        Returns:
          A float32 tensor of `shape`.
        """
        rows = quantized.dequantize()
        return rows if quantized.axis is None else _restored(rows, axes, shape)

    def normalize(
        self, x: jax.Array, axes: Axes, peak: jax.Array | None = None, largest: float | None = None
    ) -> Quantized:
        """`x` divided by its scales, unrounded. With blocks, the data is [..., blocks, block]."""
        x, largest = self._in_blocks(x.astype(jnp.float32), axes), largest or self.largest
        scale, of_tensor = self._scales(self._peak(x, axes) if peak is None else peak, largest)
        scale = scale if of_tensor is None else scale * of_tensor
        return Quantized(x * (1 / scale), scale, "float32")

    def _scales(self, peak: jax.Array, largest: float) -> tuple[Any, jax.Array | None]:
        """The scale for each of `peak`, and the one for the whole tensor if there is one."""
        lowest = 2.0**exponents.LOWEST
        if self.scale in ("float32", "bfloat16"):
            return round_to(jnp.maximum(peak / largest, lowest), self.scale), None
        if self.scale != "e4m3":
            # This is the smallest power of two under which the peak doesn't saturate.
            below = peak * ((1 - 2.0**-23) / largest)
            return exponents.power_of_two(exponents.exponent_of(below) + 1), None
        least, most = float(_E4M3.smallest_subnormal), float(_E4M3.max)
        of_tensor = jnp.maximum(jnp.max(peak, initial=0) / (largest * most), lowest / least)
        wanted = jnp.clip(peak / (largest * of_tensor), least, most)
        if self.rounding == "nearest":
            return round_to(wanted, _E4M3.dtype), of_tensor
        # Under a scale that was rounded down, the peak would saturate, and that would be a bias.
        step = exponents.power_of_two(
            jnp.maximum(exponents.exponent_of(wanted), _E4M3.minexp) - _E4M3.nmant
        )
        return jnp.ceil(wanted / step) * step, of_tensor

    @property
    def _holds_nan(self) -> bool:
        return not self.is_integer and self.dtype != nf4.NAME and has_nan(self.dtype)

    def _peak(self, x: jax.Array, axes: Axes) -> jax.Array:
        over = {"tensor": None, "row": tuple(axes)}.get(str(self.block), -1)
        maximum = functools.partial(jnp.max, axis=over, keepdims=over is not None, initial=0)
        if self._holds_nan:
            return maximum(jnp.abs(x))
        # We take the maximum of the bits, since a maximum of floats across devices may drop a NaN.
        return maximum(jnp.abs(x).view(jnp.int32)).view(jnp.float32)

    def _in_blocks(self, x: jax.Array, axes: Axes) -> jax.Array:
        """With blocks, moves `axes` last and reshapes to [..., blocks, block], zero-padded."""
        if not isinstance(self.block, int):
            return x
        kept = [axis for axis in range(x.ndim) if axis not in axes]
        length = math.prod(x.shape[axis] for axis in axes)
        rows = jnp.transpose(x, [*kept, *axes]).reshape(*(x.shape[a] for a in kept), length)
        rows = jnp.pad(rows, [(0, 0)] * len(kept) + [(0, -length % self.block)])
        return rows.reshape(*rows.shape[:-1], -1, self.block)


def _fp4_step(units: jax.Array) -> jax.Array:
    """The distance between the two values of e2m1 that lie around each of `units`."""
    size = jnp.abs(units)
    return jnp.where(size < 2, 0.5, jnp.where(size < 4, 1.0, 2.0))


def _restored(rows: jax.Array, axes: Axes, shape: Sequence[int]) -> jax.Array:
    """An array of `shape`, from one in which `axes` were merged into the last axis."""
    order = [axis for axis in range(len(shape)) if axis not in axes] + list(axes)
    return rows.reshape([shape[axis] for axis in order]).transpose(np.argsort(order))
