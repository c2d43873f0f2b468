"""8-bit moments, in blocks of 32 that share a power-of-two scale.

A code `c` means `sign(c) * (|c| / top) ** power * 2 ** (scale - 127)`. The power spends codes on
small values, so a seldom-used row keeps its size beside a busy one. Codes are rounded
stochastically, with odds that leave the moment itself unbiased. A power-of-two scale seldom moves,
so a code is seldom rounded again for its neighbours' sake.

The blocks depend on the tensor's shape alone, never on the mesh.
"""

import dataclasses
from collections.abc import Callable
from typing import ClassVar

import jax
import jax.numpy as jnp
from jax import lax

from policies.storage.base import Format, Words
from policies.storage.noise import uniform

BLOCK = 32
_MOST_LAYERS = 255


def block_axis(shape: tuple[int, ...]) -> int:
    """The axis that blocks run along.

    A TPU reduces over any axis but the last without moving data, so the latest such axis that
    fills a block comes first. A short leading axis may be a stack of layers, and isn't used.
    """
    for axis in reversed(range(len(shape) - 1)):
        if shape[axis] >= (BLOCK if axis else _MOST_LAYERS + 1):
            return axis
    first = 1 if len(shape) > 1 and shape[-1] >= BLOCK else 0
    return max(range(first, len(shape)), key=shape.__getitem__)


@dataclasses.dataclass(frozen=True)
class Block8(Format):
    squarings: ClassVar[int]  # the power is 2 ** squarings

    def encode(self, value: jax.Array, noise: jax.Array | None) -> Words:
        magnitude = jnp.abs(value)
        exponent = _exponent_above(_over_blocks(jnp.max, magnitude, 0))
        fraction = magnitude * _spread(_power_of_two(254 - exponent), value.shape)
        root = fraction
        for _ in range(self.squarings):
            root = jnp.sqrt(root)
        below = jnp.minimum(jnp.floor(root * self._top), self._top - 1)
        floor, ceiling = self._level(below), self._level(below + 1)
        threshold = 0.5 if noise is None else uniform(noise)
        code = below + (fraction - floor > threshold * (ceiling - floor))
        return Words(self._finish(code, value), scale=exponent)

    def decode(self, words: Words) -> jax.Array:
        code = words.word.astype(jnp.float32)
        scale = _spread(_power_of_two(words.scale.astype(jnp.int32)), code.shape)
        return jnp.sign(code) * self._level(code) * scale

    def rewrite(self, old: Words, value: jax.Array, noise: jax.Array, skip: jax.Array) -> Words:
        # Encoding again could pick a smaller scale, so a block at rest keeps its words.
        at_rest = skip | _over_blocks(jnp.all, value == self.decode(old), True)
        new = self.encode(value, noise)
        codes = jnp.where(_spread(at_rest, value.shape), old.word, new.word)
        return Words(codes, scale=jnp.where(at_rest, old.scale, new.scale))

    @property
    def _top(self) -> int:
        return int(jnp.iinfo(self.dtypes.word).max)

    def _level(self, code: jax.Array) -> jax.Array:
        return (code * (1 / self._top)) ** (2**self.squarings)

    def _finish(self, code: jax.Array, value: jax.Array) -> jax.Array:
        raise NotImplementedError


class SignedBlock8(Block8):
    roles = ("first_moment",)
    squarings = 2

    def _finish(self, code: jax.Array, value: jax.Array) -> jax.Array:
        return jnp.sign(value) * code


class UnsignedBlock8(Block8):
    roles = ("second_moment",)
    squarings = 3

    def _finish(self, code: jax.Array, value: jax.Array) -> jax.Array:
        # The update divides by this moment, so one that isn't zero must not become zero.
        return jnp.where(value > 0, jnp.maximum(code, 1), 0)


def _exponent_above(value: jax.Array) -> jax.Array:
    """The biased exponent of the first power of two at or above `value`."""
    bits = lax.bitcast_convert_type(value, jnp.int32)
    return jnp.clip((bits + 0x7FFFFF) >> 23, 1, 253)


def _power_of_two(exponent: jax.Array) -> jax.Array:
    return lax.bitcast_convert_type(exponent << 23, jnp.float32)


def _over_blocks(reduce: Callable[..., jax.Array], array: jax.Array, fill: float) -> jax.Array:
    if array.ndim == 0 or array.size == 0:
        return array
    axis = block_axis(array.shape)
    count = -(-array.shape[axis] // BLOCK)
    padding = [(0, 0)] * array.ndim
    padding[axis] = (0, count * BLOCK - array.shape[axis])
    padded = jnp.pad(array, padding, constant_values=fill) if padding[axis][1] else array
    blocks = padded.reshape(*array.shape[:axis], count, BLOCK, *array.shape[axis + 1 :])
    return reduce(blocks, axis=axis + 1)


def _spread(by_block: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    if by_block.shape == shape:
        return by_block
    axis = block_axis(shape)
    blocks = (*by_block.shape[: axis + 1], BLOCK, *shape[axis + 1 :])
    repeated = jnp.broadcast_to(jnp.expand_dims(by_block, axis + 1), blocks)
    padded = repeated.reshape(*shape[:axis], -1, *shape[axis + 1 :])
    return lax.slice_in_dim(padded, 0, shape[axis], axis=axis)


FORMATS = [
    SignedBlock8("int8_block", Words("int8", scale="uint8")),
    UnsignedBlock8("uint8_block", Words("uint8", scale="uint8")),
]
