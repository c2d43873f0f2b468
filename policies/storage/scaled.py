"""float16 data with one power-of-two scale for the tensor, as Scalify keeps its state."""

import dataclasses
from typing import ClassVar

import jax
import jax.numpy as jnp

from policies import exponents
from policies.storage import pair, word
from policies.storage.base import Format, Words


@dataclasses.dataclass(frozen=True)
class Scaled(Format):
    """Another format, on data whose mean square is about 1."""

    inner: Format
    roles: ClassVar[tuple[str, ...]] = ("weights", "first_moment")
    is_random: ClassVar[bool] = False

    def encode(self, value: jax.Array, noise: jax.Array | None) -> Words:
        return self._encode_at(self._exponent(value), value, noise)

    def decode(self, words: Words) -> jax.Array:
        return self.inner.decode(words) * words.scale

    def rewrite(self, old: Words, value: jax.Array, noise: jax.Array, skip: jax.Array) -> Words:
        before = self.decode(old)
        at_rest = skip | jnp.all(value == before)
        exponent = jnp.where(at_rest, exponents.exponent_of(old.scale), self._exponent(value))
        return self._encode_at(exponent, jnp.where(skip, before, value), noise)

    def _exponent(self, value: jax.Array) -> jax.Array:
        return exponents.measure(value, "l2")

    def _encode_at(self, exponent: jax.Array, value: jax.Array, noise: jax.Array | None) -> Words:
        words = self.inner.encode(value * exponents.power_of_two(-exponent), noise)
        return words._replace(scale=exponents.power_of_two(exponent))


class PeakScaled(Scaled):
    """For squares, which span twice the range: the largest lies at the top of float16's."""

    roles = ("second_moment",)

    def _exponent(self, value: jax.Array) -> jax.Array:
        return exponents.bounded(exponents.measure(value, "max") - 14)

    def _encode_at(self, exponent: jax.Array, value: jax.Array, noise: jax.Array | None) -> Words:
        words = super()._encode_at(exponent, value, noise)
        # The update divides by this moment, so one that isn't zero must not become zero.
        smallest = float(jnp.finfo(jnp.float16).smallest_subnormal)
        return words._replace(word=jnp.where(value > 0, jnp.maximum(words.word, smallest), 0))


_WORD = word.Word("float16", Words("float16"))
_PAIR = pair.Pair("float16_pair", Words("float16", "float16"))

FORMATS = [
    Scaled("float16_scaled", Words("float16", scale="float32"), _WORD),
    Scaled("float16_pair_scaled", Words("float16", "float16", "float32"), _PAIR),
    PeakScaled("float16_peak_scaled", Words("float16", scale="float32"), _WORD),
]
