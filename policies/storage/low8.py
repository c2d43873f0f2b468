"""bfloat16 with an 8-bit low word: the top 24 bits of a float32, rounded stochastically.

The value's magnitude has the bit pattern `(high << 16) + (low << 8)`. The low word is signed, so
the high word, which the model computes with, is the nearest bfloat16.
"""

import jax
import jax.numpy as jnp
from jax import lax

from policies.rounding import round_to, widen
from policies.storage.base import Format, Words
from policies.storage.noise import drop_bits


class Low8(Format):
    def encode(self, value: jax.Array, noise: jax.Array | None) -> Words:
        if noise is None:
            high = round_to(value, jnp.bfloat16)
            return Words(high, jnp.minimum((_magnitude(value) - _magnitude(high) + 128) >> 8, 127))
        # Rounding comes first and ties go up, so the low word never needs clipping. A clipped
        # low word would be a wall that small updates can't cross.
        bits = _magnitude(drop_bits(value, 8, noise))
        high_bits = (bits + 0x8000) >> 16 << 16
        high = jnp.where(jnp.isnan(value), value, _with_sign(high_bits, value))
        return Words(high, (bits - high_bits) >> 8)

    def decode(self, words: Words) -> jax.Array:
        high = widen(words.word)
        # The maximum is for a high word that a user has set to zero.
        bits = jnp.maximum(_magnitude(high) + (words.low.astype(jnp.int32) << 8), 0)
        return jnp.where(jnp.isfinite(high), _with_sign(bits, high), high)


def _magnitude(value: jax.Array) -> jax.Array:
    return lax.bitcast_convert_type(value, jnp.int32) & 0x7FFFFFFF


def _with_sign(magnitude: jax.Array, like: jax.Array) -> jax.Array:
    sign = lax.bitcast_convert_type(like, jnp.int32) & -(2**31)
    return lax.bitcast_convert_type(magnitude | sign, jnp.float32)


FORMATS = [Low8("bfloat16_low8", Words("bfloat16", "int8"))]
