"""A run's weights as bfloat16, rounded so that a small fine-tune survives."""

import functools

import jax
import jax.numpy as jnp
import numpy as np

from policies.numerics.noise import drop_bits, random_bits
from zoo.models import lora
from zoo.models.weights import Weights
from zoo.pretrained import origins


def bfloat16_weights(name: str) -> Weights:
    """The weights of a checkpoint, or of a workdir's newest, in bfloat16. It is deterministic."""
    spec, state = origins.load(name, weights_only=True)
    run = spec.run
    weights: Weights = {}
    held = spec.held_weights(state)
    for key, weight in lora.merged(held, run.lora):
        high = state.get(f"model/{key}")
        # The run has computed with such a weight's nearest bfloat16 throughout.
        is_fixed = key in spec.frozen and run.policy.at(key).compute_dtype == "bfloat16"
        is_tuned = lora.factors(held, key) or (run.init_from and not is_fixed)
        if is_tuned and not (run.dithers(key) and _looks_dithered(weight)):
            # These may have barely moved from their bfloat16 start, so rounding to nearest would
            # undo the fine-tune.
            narrow = _round_stochastically(weight, np.uint32(run.seed), key)
        elif high is not None and high.dtype == jnp.bfloat16:
            narrow = high  # high + low may be a tie, which a cast could round the other way
        else:
            narrow = weight.astype(jnp.bfloat16)
        weights[key] = np.asarray(narrow)
    return weights


@jax.jit
def _looks_dithered(weight: jax.Array) -> jax.Array:
    """Whether the bits below bfloat16 look uniform. Dither skips a tensor not all in bfloat16."""
    offsets = jax.lax.bitcast_convert_type(weight, jnp.int32) << 16 >> 16
    # Uniform offsets have a mean magnitude of half the largest, to within 0.29 / √n.
    return jnp.abs(offsets / 2**15).mean() > 0.48 - 1.2 / max(weight.size, 1) ** 0.5


@functools.partial(jax.jit, static_argnames="name")
def _round_stochastically(weight: jax.Array, seed: jax.Array, name: str) -> jax.Array:
    # The prefix gives this noise its own stream, apart from any that training used.
    noise = random_bits(seed, jnp.uint32(0), f"export/{name}", weight.shape)
    return drop_bits(weight, 16, noise).astype(jnp.bfloat16)
