"""Rounding weights to bfloat16 so that a small fine-tune survives.

A weight that was published in bfloat16 lies on that format's grid. After a short fine-tune it is
still near its grid point, so rounding to nearest would put it back there.

How a weight is rounded depends on all of its layers, so one that isn't in bfloat16 is read twice.
"""

import functools
import math
import zlib
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from policies.extend import dither_part, drop_bits, random_bits
from zoo.models import lora
from zoo.models.lazy import Lazy
from zoo.pretrained.origins import Held


class _Spread(NamedTuple):
    """Where a weight's values lie in their rounding cells."""

    is_on_grid: bool
    looks_dithered: bool  # The bits below bfloat16 look uniform.


def in_bfloat16(held: Held, name: str, weight: Lazy) -> Lazy:
    """A weight of `held`, merged or not, as a bfloat16 export has it. It is always the same."""
    run, high, weight = held.run, held.high_words.get(name), weight.decoded()
    if weight.dtype == jnp.bfloat16:
        return weight
    if held.is_published:
        return on_the_grid(weight, 0, name).astype(jnp.bfloat16)
    # The run has computed with such a weight's nearest bfloat16 throughout.
    is_own = high is not None and not run.trained.includes(name)
    is_fixed = is_own and run.policy.at(name).compute_dtype == "bfloat16"
    is_tuned = lora.is_adapted(name, held.weights) or (run.init_from and not is_fixed)
    if is_tuned and not (run.dithers(name) and _spread_of(weight).looks_dithered):
        return _rounded(weight, run.seed, name)
    if high is not None and high.dtype == jnp.bfloat16:
        return high  # high + low may be a tie, which a cast could round the other way
    return weight.astype(jnp.bfloat16)


def on_the_grid(weight: Lazy, seed: int, name: str) -> Lazy:
    """A weight whose nearest bfloat16 is unbiased.

    One that lies near the grid is rounded stochastically. Any other is left as it is.
    """
    weight = weight.decoded()
    if any(_spread_of(weight)):
        return weight
    return _rounded(weight, seed ^ zlib.crc32(name.encode()), "")


def dithered(weight: Lazy, seed: int, name: str) -> Lazy:
    """As `policies.dither`, but also for a weight that a fine-tune has moved just off the grid.

    That includes one widened from int4, whose values gather on the grid and on its ties. A weight
    whose scales have spread its values over their cells stays exact.
    """
    weight = weight.decoded()
    if (spread := _spread_of(weight)).looks_dithered and not spread.is_on_grid:
        return weight
    return weight.map(lambda part, layer: dither_part(name, part, seed, layer or 0))


def _spread_of(weight: Lazy) -> _Spread:
    if weight.dtype == jnp.bfloat16:
        return _Spread(is_on_grid=True, looks_dithered=False)
    means = [float(mean_offset(weight.read(layer))) for layer in weight.layers]
    # Uniform offsets have a mean magnitude of half the largest, to within 0.29 / √n.
    least = 0.48 - 1.2 / max(math.prod(weight.shape), 1) ** 0.5
    return _Spread(not any(means), sum(means) / len(means) > least)


@jax.jit
def mean_offset(part: jax.Array) -> jax.Array:
    """The mean distance from the grid, as a share of the largest."""
    offsets = jax.lax.bitcast_convert_type(part.astype(jnp.float32), jnp.int32) << 16 >> 16
    return jnp.abs(offsets / 2**15).mean()


def _rounded(weight: Lazy, seed: int, name: str) -> Lazy:
    def rounded(part: jax.Array, layer: int | None) -> jax.Array:
        return round_stochastically(part, np.uint32(seed), layer or 0, name)

    return weight.map(rounded, jnp.bfloat16)


@functools.partial(jax.jit, static_argnames="name")
def round_stochastically(part: jax.Array, seed: jax.Array, layer: int, name: str) -> jax.Array:
    # The prefix gives this noise its own stream, apart from any that training used.
    noise = random_bits(seed, jnp.uint32(0), f"export/{name}", part.shape, part=layer)
    return drop_bits(part.astype(jnp.float32), 16, noise).astype(jnp.bfloat16)
