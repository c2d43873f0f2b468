"""float16 data with one power-of-two scale for the tensor, as Scalify keeps its state."""

import dataclasses
from typing import ClassVar

import jax
import jax.numpy as jnp
import numpy as np

from policies.numerics import exponents, from_bits
from policies.storage import pair, stochastic, word
from policies.storage.base import Format, Words
from policies.storage.two_pass import INFINITY, Reduction, ScaledFormat, magnitude

_HEADROOM = 2.0**14  # the largest that the data may be, within a factor of 2


@dataclasses.dataclass(frozen=True)
class Scaled(ScaledFormat):
    """Divides a tensor by a scale that brings its mean square near 1, and stores it in `inner`."""

    inner: Format
    roles: ClassVar[tuple[str, ...]] = ("weights", "first_moment")

    @property
    def is_random(self) -> bool:  # type: ignore[override]
        return self.inner.is_random

    def decode(self, words: Words) -> jax.Array:
        return self.inner.decode(words) * words.scale

    def reductions(self, old: jax.Array | None, value: jax.Array) -> list[Reduction]:
        axes = tuple(range(value.ndim))
        return [
            Reduction(magnitude(value), np.int32(0), jnp.maximum, axes),
            Reduction(value * value / float(value.size or 1), np.float32(0), jnp.add, axes),
        ]

    def scale_from(self, old: jax.Array | None, *reduced: jax.Array) -> tuple[jax.Array, jax.Array]:
        peak, mean_square = reduced
        size = self._size(from_bits(peak), mean_square)
        scale = exponents.power_of_two(exponents.exponent_of(size))
        if old is not None:
            # Keep the old scale if it nearly fits: rounding alone may cross a power of two.
            suits = (size == 0) | ((size >= 0.98 * old) & (size <= 2.04 * old))
            scale = jnp.where(suits, old, scale)
        return scale, peak < INFINITY

    def encode_at(self, scale: jax.Array, value: jax.Array, noise: jax.Array | None) -> Words:
        inverse = exponents.power_of_two(-exponents.exponent_of(scale))
        return self.inner.encode(value * inverse, noise)._replace(scale=scale)

    def _size(self, peak: jax.Array, mean_square: jax.Array) -> jax.Array:
        """What the scale should be, before it is rounded down to a power of two."""
        squares_fit = (peak > 2.0**-40) & (peak < 2.0**45)
        return jnp.where(squares_fit, jnp.maximum(jnp.sqrt(mean_square), peak / _HEADROOM), peak)


class PeakScaled(Scaled):
    """For second moments, which span twice the range: the peak is put near float16's maximum."""

    roles = ("second_moment",)

    def _size(self, peak: jax.Array, mean_square: jax.Array) -> jax.Array:
        return peak / _HEADROOM

    def encode_at(self, scale: jax.Array, value: jax.Array, noise: jax.Array | None) -> Words:
        words = super().encode_at(scale, value, noise)
        # The update divides by this moment, so one that isn't zero must not become zero.
        smallest = float(jnp.finfo(jnp.float16).smallest_subnormal)
        return words._replace(word=jnp.where(value > 0, jnp.maximum(words.word, smallest), 0))


class _Decaying(word.Word):
    """float16 whose subnormals are rounded toward zero when they are rewritten.

    Rounded to nearest, nine tenths of a small subnormal is that subnormal again. The momentum of an
    idle expert would then never reach zero, and would push its weights for ever.
    """

    def encode(self, value: jax.Array, noise: jax.Array | None) -> Words:
        if noise is None:
            return Words(value)
        info = jnp.finfo(jnp.float16)
        spacing, normal = float(info.smallest_subnormal), float(info.smallest_normal)
        truncated = (value * (1 / spacing)).astype(jnp.int32) * spacing
        return Words(jnp.where(jnp.abs(value) < normal, jnp.copysign(truncated, value), value))


_SINGLE, _DOUBLE = Words("float16", scale="float32"), Words("float16", "float16", "float32")

FORMATS = [
    Scaled("float16_scaled", _SINGLE, _Decaying("", _SINGLE)),
    Scaled("float16_pair_scaled", _DOUBLE, pair.Pair("", _DOUBLE)),
    Scaled("float16_pair_scaled_stochastic", _DOUBLE, stochastic.StochasticPair("", _DOUBLE)),
    PeakScaled("float16_peak_scaled", _SINGLE, word.Word("", _SINGLE)),
    PeakScaled("float16_peak_scaled_stochastic", _SINGLE, stochastic.StochasticWord("", _SINGLE)),
]
