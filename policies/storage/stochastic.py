"""Formats with stochastic rounding, under which small changes survive on average."""

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from policies.numerics.noise import drop_bits
from policies.storage.base import Words
from policies.storage.pair import Pair
from policies.storage.word import Word


class StochasticWord(Word):
    is_random = True

    def encode(self, value: jax.Array, noise: jax.Array | None) -> Words:
        return Words(value if noise is None else round_at_random(value, self.dtypes.word, noise))


class StochasticPair(Pair):
    """The high word is the nearest; only the low word is rounded at random."""

    is_random = True

    def _round_low(self, low: jax.Array, noise: jax.Array | None) -> jax.Array:
        if noise is None:
            return super()._round_low(low, None)
        return round_at_random(low, self.dtypes.low, noise)


def round_at_random(value: jax.Array, dtype: DTypeLike, noise: jax.Array) -> jax.Array:
    """Rounds `value` stochastically to a 16-bit `dtype`, without bias. The result is float32."""
    info, wide = jnp.finfo(dtype), jnp.finfo(jnp.float32)
    if info.nexp == wide.nexp:
        return drop_bits(value, wide.nmant - info.nmant, noise)
    # Subnormals are spaced as the smallest normal numbers are, so they are rounded among those.
    normal = float(info.smallest_normal)
    lift = jnp.where(jnp.abs(value) < normal, jnp.copysign(normal, value), 0)
    return jnp.copysign(drop_bits(value + lift, wide.nmant - info.nmant, noise) - lift, value)


FORMATS = [
    StochasticWord("bfloat16_stochastic", Words("bfloat16")),
    StochasticPair("bfloat16_pair_stochastic", Words("bfloat16", "bfloat16")),
    StochasticPair("float16_pair_stochastic", Words("float16", "float16")),
]
