"""A run's weights as bfloat16, rounded so that a small fine-tune survives."""

import functools

import jax
import jax.numpy as jnp
import numpy as np

from policies.numerics.noise import drop_bits, random_bits
from zoo.models.weights import Weights
from zoo.pretrained import origins


def bfloat16_weights(name: str) -> Weights:
    """The weights of a checkpoint, or of a workdir's newest. The same one gives the same bits."""
    spec, state = origins.load(name)
    run = spec.run
    weights: Weights = spec.weights(state)
    for key, weight in weights.items():
        high = state.get(f"model/{key}")
        if run.init_from and not (run.dithers(key) and _is_spread(weight)):
            # These may still be near the centres of their cells, and nearest would put them back.
            narrow = _at_random(weight, np.uint32(run.seed), key)
        elif high is not None and high.dtype == jnp.bfloat16:
            narrow = high  # with its low word it may be a tie, which a cast could break otherwise
        else:
            narrow = weight.astype(jnp.bfloat16)
        weights[key] = np.asarray(narrow)
    return weights


@jax.jit
def _is_spread(weight: jax.Array) -> jax.Array:
    """Whether a tensor fills its cells evenly. Dither passes over one that wasn't all bfloat16."""
    offsets = jax.lax.bitcast_convert_type(weight, jnp.int32) << 16 >> 16
    # Even offsets have a mean size of half the largest, to within 0.29 / √n.
    return jnp.abs(offsets / 2**15).mean() > 0.48 - 1.2 / max(weight.size, 1) ** 0.5


@functools.partial(jax.jit, static_argnames="name")
def _at_random(weight: jax.Array, seed: jax.Array, name: str) -> jax.Array:
    # A name of its own, so that the thresholds are none that training used.
    noise = random_bits(seed, jnp.uint32(0), f"export/{name}", weight.shape)
    return drop_bits(weight, 16, noise).astype(jnp.bfloat16)
