"""Generating text."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
from flax import nnx

from zoo.models.gpt import GPT


def generate(
    model: GPT, prompt: Sequence[int], count: int, seed: int, temperature: float = 0.8
) -> list[int]:
    """`count` tokens that follow `prompt`."""
    window = model.config.max_length
    graphdef, state = nnx.split(model)
    tokens = (
        jnp.zeros(max(window, len(prompt) + count), jnp.int32)
        .at[: len(prompt)]
        .set(jnp.array(prompt))
    )

    @jax.jit
    def run(state: nnx.State, tokens: jax.Array) -> jax.Array:
        def step(end: jax.Array, tokens: jax.Array) -> jax.Array:
            start = jnp.maximum(end - window, 0)
            context = jax.lax.dynamic_slice(tokens, (start,), (window,))
            logits = nnx.merge(graphdef, state)(context[None])[0, end - start - 1]
            key = jax.random.fold_in(jax.random.key(seed), end)
            return tokens.at[end].set(
                jax.random.categorical(key, logits.astype(jnp.float32) / temperature)
            )

        return jax.lax.fori_loop(len(prompt), len(prompt) + count, step, tokens)

    return run(state, tokens)[len(prompt) : len(prompt) + count].tolist()
