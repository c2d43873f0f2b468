"""Delayed scaling: each tensor is scaled by its maximum in recent steps."""

import jax
import jax.numpy as jnp

from policies.compute.recipes.base import Recipe
from policies.tracing import manual


class Delayed(Recipe):
    name, keeps_history, wider = "delayed", True, "int8_rotated"

    def peak(self, x: jax.Array, past: jax.Array) -> jax.Array:
        # This is a branch, so that only a tensor without a history waits for its own maximum.
        past = manual.varying_like(jnp.float32(past), x)
        return jax.lax.cond(past > 0, lambda: past, lambda: jnp.abs(x.astype("f")).max(initial=0))


RECIPES = [Delayed]
