"""A stack of experts may have more elements than 32 bits can count."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import policies
from policies import scaling
from policies.numerics.noise import Noise
from policies.optimizers.gradients import Gradients

SHAPE = (48, 128, 2048, 768)


@pytest.mark.parametrize("name", ["collage_6byte", "collage_5byte", "collage_scalify"])
def test_dither_and_a_measured_step_can_be_lowered(name):
    policy = policies.get(name)
    tx = policy.wrap(optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(1e-3)))

    def step(weights):
        weights = policies.dither(weights)
        params, state = policy.cast(weights), tx.init(weights)
        grads = Gradients(scaling.as_scaled(weights)) if policy.propagates else params
        descent = policies.descent(params, state, grads, tx=tx, stacked="w")
        return policy.update(tx, grads, state, params)[0], descent

    lowered = jax.jit(step).lower({"w": jax.ShapeDtypeStruct(SHAPE, "float32")})
    assert lowered.out_info[0]["w"].shape == SHAPE


def test_every_expert_of_every_layer_has_noise_of_its_own():
    noise = Noise.for_tensor(jnp.uint32(0), jnp.uint32(0), "w", SHAPE)
    first, second = noise.over((*SHAPE[:2], 1, 2)).bits().reshape(-1, 2).T
    assert len(np.unique(np.uint64(first) << np.uint64(32) | np.uint64(second))) == 48 * 128
