"""Generating text, with a key-value cache."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from zoo.errors import UserError
from zoo.models.decoder import Cache, Decoder


def generate(
    model: Decoder,
    prompt: Sequence[int],
    count: int,
    seed: int,
    temperature: float = 0.8,
    *,
    top_k: int = 0,
    stop: int | None = None,
) -> list[int]:
    """`count` tokens that follow `prompt`, or those before the first `stop`.

    A temperature of 0 takes the likeliest token. When the text outgrows the model's
    `max_length`, the cache starts again from the last half of it.
    """
    capacity = min(model.config.max_length, len(prompt) + count)
    graphdef, state = nnx.split(model)

    @functools.partial(jax.jit, donate_argnums=1)
    def advance(state: Any, cache: Cache, tokens: Any, real: Any, index: Any) -> Any:
        """Reads the first `real` of `tokens`, and draws the next."""
        logits, new = nnx.merge(graphdef, state)(tokens[None], cache=cache)
        last = logits[0, real - 1].astype(jnp.float32)
        key = jax.random.fold_in(jax.random.key(seed), index)
        held = jax.tree.map(lambda a, b: a.astype(b.dtype), new.layers, cache.layers)
        token = _draw(last, key, temperature, top_k)
        return token, jnp.isnan(last).any(), Cache(held, cache.length + real)

    text, unread, cached = list(prompt), list(prompt[-capacity:]), 0
    cache = Cache.empty(model.config, 1, capacity)
    for index in range(count):
        if cached == capacity:
            unread, cached = text[-max(capacity // 2, 1) :], 0
            cache = cache._replace(length=jnp.int32(0))
        # Two shapes only, so two compilations: one token, or a whole window.
        tokens = np.zeros(1 if len(unread) == 1 else capacity, np.int32)
        tokens[: len(unread)] = unread
        token, broken, cache = advance(state, cache, tokens, len(unread), index)
        if broken:
            raise UserError("the model's logits are NaN; use a policy with more range")
        if int(token) == stop:
            break
        cached, unread = cached + len(unread), [int(token)]
        text += unread
    return text[len(prompt) :]


def _draw(logits: jax.Array, key: jax.Array, temperature: float, top_k: int) -> jax.Array:
    if not temperature:
        return jnp.argmax(logits)
    if 0 < top_k < len(logits):
        logits = jnp.where(logits >= jax.lax.top_k(logits, top_k)[0][-1], logits, -jnp.inf)
    return jax.random.categorical(key, logits / temperature)
