"""bfloat16 rounded up or down at random, so that small changes survive on average."""

import jax

from policies.storage.base import Words
from policies.storage.noise import drop_bits
from policies.storage.pair import Pair
from policies.storage.word import Word


class StochasticWord(Word):
    is_random = True

    def encode(self, value: jax.Array, noise: jax.Array | None) -> Words:
        return Words(value if noise is None else drop_bits(value, 16, noise))


class StochasticPair(Pair):
    """The high word is the nearest; only the low word is rounded at random."""

    is_random = True

    def _round_low(self, low: jax.Array, noise: jax.Array | None) -> jax.Array:
        return super()._round_low(low, None) if noise is None else drop_bits(low, 16, noise)


FORMATS = [
    StochasticWord("bfloat16_stochastic", Words("bfloat16")),
    StochasticPair("bfloat16_pair_stochastic", Words("bfloat16", "bfloat16")),
]
