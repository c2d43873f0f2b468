"""Collage's pair: a high word rounded to nearest, and a low word for its rounding error."""

import jax
import jax.numpy as jnp
from jax import lax

from policies.numerics import round_to, widen
from policies.numerics.pairs import own_low
from policies.storage.base import Words
from policies.storage.word import Word


class Pair(Word):
    def encode(self, value: jax.Array, noise: jax.Array | None) -> Words:
        dtype = self.dtypes.word
        high = round_to(value, dtype)
        low = self._round_low(value - high, noise)
        # A low word of exactly half an ulp is a tie, which could round to another high word later.
        if noise is None:
            info = jnp.finfo(dtype)
            step = jnp.maximum(jnp.abs(low) * float(info.epsneg), float(info.smallest_subnormal))
            tie = round_to(high + low, dtype) != high
            return Words(value, high + jnp.where(tie, low - jnp.sign(low) * step, low) - high)
        value = high + low
        # The high word is cast from `value` itself: casting the rounded value costs a
        # float32 temporary on some TPUs.
        low = value - round_to(value, dtype)
        if jnp.dtype(dtype) == jnp.float16:
            # Infinity gets no low word. Testing the cast's bits is the only form that a TPU fuses.
            bits = lax.bitcast_convert_type(value.astype(dtype), jnp.uint16)
            low = jnp.where(bits & 0x7FFF == 0x7C00, 0, low)
        return Words(value, low)

    def _round_low(self, low: jax.Array, noise: jax.Array | None) -> jax.Array:
        return round_to(low, self.dtypes.low)

    def decode(self, words: Words) -> jax.Array:
        return widen(words.word) + own_low(words.word, words.low)


FORMATS = [Pair(f"{dtype}_pair", Words(dtype, dtype)) for dtype in ("bfloat16", "float16")]
