"""Moments as small codes, in blocks of 32 that share a power-of-two scale.

A code `c` means `sign(c) * (|c| / top) ** power * 2 ** (scale - 127)`. The power spends codes on
small values, so a seldom-used row keeps its size beside a busy one. Codes are rounded
stochastically, with odds that leave the moment itself unbiased. A power-of-two scale seldom moves,
so a code is seldom rounded again for its neighbours' sake.
"""

import dataclasses
from typing import ClassVar

import jax
import jax.numpy as jnp
from jax import lax

from policies.storage import blocks
from policies.storage.base import Format, Stored, Words
from policies.storage.noise import uniform


@dataclasses.dataclass(frozen=True)
class Block(Format):
    """Writing takes two passes: `demands`, whose maximum is a block's scale, and `rewrite_at`."""

    squarings: ClassVar[int]  # the power is 2 ** squarings
    top: ClassVar[int]
    spare_bits: ClassVar[int] = 0  # at the end of each word

    def encode(self, value: jax.Array, noise: jax.Array | None) -> Words:
        (scale,) = blocks.maxima([_exponent_above(value)])
        return Words(self._codes(value, scale, noise), scale=scale)

    def decode(self, words: Words) -> jax.Array:
        code = (words.word.astype(jnp.int32) >> self.spare_bits).astype(jnp.float32)
        level = self._level(code) * _power_of_two(_spread(words.scale, code != 0))
        return jnp.where(code < 0, -level, level)

    def rewrite(self, old: Words, value: jax.Array, noise: jax.Array, skip: jax.Array) -> Words:
        (scale,) = blocks.maxima([self.demands(old, value)])
        return self.rewrite_at(scale, old, value, noise, skip)

    def demands(self, old: Words, value: jax.Array) -> jax.Array:
        """The scale that each element needs. One at rest keeps its own, and so its bits."""
        at_rest = (value == self.decode(old)) & (value != 0)
        return jnp.where(at_rest, blocks.spread(old.scale, value.shape), _exponent_above(value))

    def rewrite_at(
        self, scale: jax.Array, old: Words, value: jax.Array, noise: jax.Array, skip: jax.Array
    ) -> Words:
        # Rounding in `_codes` must not move an element at rest.
        same_scale = _spread(scale, value != 0) == _spread(old.scale, value != 0)
        stays = skip | (same_scale & (value == self.decode(old)))
        kept = old.word.astype(jnp.int32) >> self.spare_bits << self.spare_bits
        codes = jnp.where(stays, kept, self._codes(value, scale, noise))
        return Words(codes, scale=jnp.where(skip, old.scale, scale))

    def _codes(self, value: jax.Array, scale: jax.Array, noise: jax.Array | None) -> jax.Array:
        fraction = jnp.abs(value) * _power_of_two(254 - _spread(scale, value != 0))
        root = fraction
        for _ in range(self.squarings):
            root = jnp.sqrt(root)
        below = jnp.minimum(jnp.floor(root * self.top), self.top - 1)
        floor, ceiling = self._level(below), self._level(below + 1)
        threshold = 0.5 if noise is None else uniform(noise)
        code = below + (fraction - floor > threshold * (ceiling - floor))
        return self._finish(code, value).astype(jnp.int32) << self.spare_bits

    def _level(self, code: jax.Array) -> jax.Array:
        return (code * (1 / self.top)) ** (2**self.squarings)

    def _finish(self, code: jax.Array, value: jax.Array) -> jax.Array:
        return jnp.where(value < 0, -code, code)


class Signed8(Block):
    roles = ("first_moment",)
    squarings, top = 2, 127


class Unsigned8(Block):
    roles = ("second_moment",)
    squarings, top = 3, 255

    def _finish(self, code: jax.Array, value: jax.Array) -> jax.Array:
        # The update divides by this moment, so one that isn't zero must not become zero.
        return jnp.where(value > 0, jnp.maximum(code, 1), 0)


class Ratio5(Block):
    """Adam's first moment over the root of its second, which spans little range.

    The three spare bits are the weight's low word: see `policies.optimizers.packing`.
    """

    roles = ("first_moment",)
    squarings, top, spare_bits = 1, 15, 3


def is_block(node: object) -> bool:
    return isinstance(node, Stored) and isinstance(node.format, Block)


def _exponent_above(value: jax.Array) -> jax.Array:
    """The biased exponent of the first power of two at or above `abs(value)`."""
    bits = lax.bitcast_convert_type(jnp.abs(value), jnp.uint32)
    return jnp.clip((bits + 0x7FFFFF) >> 23, 1, 253).astype(jnp.uint8)


def _spread(scale: jax.Array, needed: jax.Array) -> jax.Array:
    """A scale for each element. Without the select, XLA would store all scales again as float32."""
    return jnp.where(needed, blocks.spread(scale, needed.shape), 1).astype(jnp.int32)


def _power_of_two(exponent: jax.Array) -> jax.Array:
    return lax.bitcast_convert_type(exponent << 23, jnp.float32)


FORMATS = [
    Signed8("int8_block", Words("int8", scale="uint8")),
    Unsigned8("uint8_block", Words("uint8", scale="uint8")),
    Ratio5("int5_ratio_block", Words("int8", scale="uint8")),
]
