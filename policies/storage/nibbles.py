"""Adam's two moments in four bits each: see `policies.optimizers.layouts.shared_byte`.

Neither code needs a root, a logarithm or a search. The first is linear. The second is a fourth root
taken on a float's bits, which a shift undoes exactly.
"""

import dataclasses

import jax
import jax.numpy as jnp
from jax import lax

from policies.numerics.noise import uniform
from policies.storage.base import Words
from policies.storage.block import TOO_LARGE, Block, from_bits, spread_scale
from policies.storage.two_pass import INFINITY, magnitude

_ULPS = 16  # by how much a value may change on its way through the layout, and count as unchanged


class Ratio4(Block):
    """Adam's first moment over the root of its second, in a byte's first four bits.

    The ratio spans little range, so its scale spends the byte on three bits of mantissa. The
    block's largest element then gets one of the two highest codes.
    """

    roles = ("first_moment",)
    partner = ("second_moment", "uint4_block")
    top = 7
    _SHIFT = 20
    _LOWEST = (127 - 10) << 23  # the bits of what a scale of 0 would mean

    def decode(self, words: Words) -> jax.Array:
        code = self._code(words.word)
        return code.astype(jnp.float32) * (1 / self.top) * self._peak(words.scale, code)

    def scale_for(self, old: jax.Array | None, peak: jax.Array) -> jax.Array:
        """The first scale at or above `peak`; or `old`, if that gives it the code 6 or more."""
        scale = jnp.clip(((peak - (self._LOWEST + _ULPS)) >> self._SHIFT) + 1, 1, TOO_LARGE - 1)
        if old is not None:
            most = magnitude(from_bits(peak) * (self.top / (self.top - 1))) - (self._LOWEST - _ULPS)
            scale = jnp.where(old <= most >> self._SHIFT, jnp.maximum(scale, old), scale)
        return jnp.where(peak < INFINITY, scale, TOO_LARGE)

    def encode_at(self, scale: jax.Array, value: jax.Array, noise: jax.Array | None) -> Words:
        chance = 0.5 if noise is None else uniform(noise)
        # Lifted above zero, where a cast rounds down.
        lifted = value * self.top / self._peak(scale, value) + (chance + self.top)
        code = jnp.clip(lifted.astype(jnp.int32), 0, 2 * self.top) - self.top
        return Words(self._word(code), scale=scale)

    def _peak(self, scale: jax.Array, like: jax.Array) -> jax.Array:
        return from_bits((spread_scale(scale, like) << self._SHIFT) + self._LOWEST)

    def _code(self, word: jax.Array) -> jax.Array:
        return word.astype(jnp.int32) >> 4

    def _word(self, code: jax.Array) -> jax.Array:
        return code << 4


@dataclasses.dataclass(frozen=True)
class Unsigned4(Block):
    """Adam's second moment, in the last four bits of the first moment's byte.

    Attributes:
      shape: the tensor's, which it has no word to show. `moments.slots` fills it in.
    """

    shape: tuple[int, ...] = dataclasses.field(default=(), compare=False, repr=False)
    roles = ("second_moment",)
    partner = ("first_moment", "int4_ratio_block")
    top = 15
    _TOP = 0x41700000  # the bits of 15.0
    _STEP = 1 << 22  # between the highest codes: half a binade
    _OFFSET = _STEP // 2

    def shape_of(self, words: Words) -> tuple[int, ...]:
        return self.shape if words.word is None else super().shape_of(words)

    def decode(self, words: Words) -> jax.Array:
        code = self._code(words.word)
        below = (lax.bitcast_convert_type(code.astype(jnp.float32), jnp.int32) - self._TOP) << 2
        bits = self._peak(words.scale, code) + below
        return from_bits(jnp.where(code == 0, 0, jnp.maximum(bits, 0)))

    def scale_for(self, old: jax.Array | None, peak: jax.Array) -> jax.Array:
        peak = jnp.minimum(peak, TOO_LARGE << 23) + self._OFFSET
        least = jnp.clip((peak + 0x7FFFFF) >> 23, 1, TOO_LARGE)
        if old is None:
            return least
        return jnp.maximum(least, jnp.minimum(old, (peak + 3 * self._STEP) >> 23))

    def encode_at(self, scale: jax.Array, value: jax.Array, noise: jax.Array | None) -> Words:
        chance = 0.5 if noise is None else uniform(noise)
        root = from_bits(((magnitude(value) - self._peak(scale, value)) >> 2) + self._TOP)
        code = jnp.clip((root + chance).astype(jnp.int32), 1, self.top)
        return Words(jnp.where(value > 0, code, 0), scale=scale)

    def _peak(self, scale: jax.Array, like: jax.Array) -> jax.Array:
        return (spread_scale(scale, like) << 23) - self._OFFSET

    def _code(self, word: jax.Array) -> jax.Array:
        return word.astype(jnp.int32) & 15


FORMATS = [
    Ratio4("int4_ratio_block", Words("int8", scale="uint8")),
    Unsigned4("uint4_block", Words("int8", scale="uint8")),
]
