"""bfloat16 with a low word of a few bits: the top of a float32, rounded stochastically.

The value's magnitude has the bit pattern `(high << 16) + (low << (16 - bits))`. The low word is
signed, so the high word, which the model computes with, is the nearest bfloat16.
"""

import dataclasses
from typing import ClassVar

import jax
import jax.numpy as jnp
from jax import lax

from policies.rounding import round_to, widen
from policies.storage.base import Format, Words
from policies.storage.noise import unless_extreme


@dataclasses.dataclass(frozen=True)
class LowBits(Format):
    bits: int

    def encode(self, value: jax.Array, noise: jax.Array | None) -> Words:
        dropped = 16 - self.bits
        if noise is None:
            high = round_to(value, jnp.bfloat16)
            low = (_magnitude(value) - _magnitude(high) + 2 ** (dropped - 1)) >> dropped
            return Words(high, jnp.minimum(low, 2 ** (self.bits - 1) - 1))
        # The noise is added first, and the last bit sends ties up, so the low word is simply the
        # next bits. A clipped low word would be a wall that small updates can't cross. The high
        # word is a plain cast, since TPU compilers fuse nothing else with the low one.
        bits = lax.bitcast_convert_type(value, jnp.uint32) + (noise >> (32 - dropped))
        value = unless_extreme(value, bits | 1)
        return Words(value, lax.bitcast_convert_type(value, jnp.int32) << 16 >> (16 + dropped))

    def decode(self, words: Words) -> jax.Array:
        high = widen(words.word)
        # The maximum is for a high word that a user has set to zero.
        bits = jnp.maximum(_magnitude(high) + (words.low.astype(jnp.int32) << (16 - self.bits)), 0)
        return jnp.where(jnp.isfinite(high), _with_sign(bits, high), high)


class Low3(LowBits):
    """Its low word is kept in the first moment: see `policies.optimizers.packing`."""

    roles: ClassVar[tuple[str, ...]] = ("weights",)


def _magnitude(value: jax.Array) -> jax.Array:
    return lax.bitcast_convert_type(value, jnp.int32) & 0x7FFFFFFF


def _with_sign(magnitude: jax.Array, like: jax.Array) -> jax.Array:
    sign = lax.bitcast_convert_type(like, jnp.int32) & -(2**31)
    return lax.bitcast_convert_type(magnitude | sign, jnp.float32)


FORMATS = [
    LowBits("bfloat16_low8", Words("bfloat16", "int8"), 8),
    Low3("bfloat16_low3", Words("bfloat16", "int8"), 3),
]
