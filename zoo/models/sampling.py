"""Generating text, with a key-value cache."""

import functools
from collections.abc import Collection, Sequence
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
    stop: int | Collection[int] | None = None,
    top_p: float = 1.0,
    min_p: float = 0.0,
    repetition_penalty: float = 1.0,
) -> list[int]:
    """`count` tokens that follow `prompt`, or those before the first that is in `stop`.

    A temperature of 0 takes the likeliest token. The other settings are those of `transformers`,
    and act in its order. When the text outgrows the model's `max_length`, the cache starts again
    from the last half of it.
    """
    capacity = min(model.config.max_length, len(prompt) + count)
    graphdef, state = nnx.split(model)

    @functools.partial(jax.jit, donate_argnums=1)
    def advance(state: Any, cache: Cache, tokens: Any, real: Any, index: Any, seen: Any) -> Any:
        """Reads the first `real` of `tokens`, and draws the next."""
        logits, new = nnx.merge(graphdef, state)(tokens[None], cache=cache)
        last = logits[0, real - 1].astype(jnp.float32)
        key = jax.random.fold_in(jax.random.key(seed), index)
        held = jax.tree.map(lambda a, b: a.astype(b.dtype), new.layers, cache.layers)
        penalty = jnp.where(last < 0, repetition_penalty, 1 / repetition_penalty)
        token = draw(jnp.where(seen, last * penalty, last), key, temperature, top_k, top_p, min_p)
        return token, jnp.isnan(last).any(), Cache(held, cache.length + real)

    text, unread, cached = list(prompt), list(prompt[-capacity:]), 0
    cache = Cache.empty(model.config, 1, capacity)
    seen = np.isin(np.arange(model.config.vocabulary), prompt)
    for index in range(count):
        if cached == capacity:
            unread, cached = text[-max(capacity // 2, 1) :], 0
            cache = cache._replace(length=jnp.int32(0))
        # Two shapes only, so two compilations: one token, or a whole window.
        tokens = np.zeros(1 if len(unread) == 1 else capacity, np.int32)
        tokens[: len(unread)] = unread
        token, broken, cache = advance(state, cache, tokens, len(unread), index, seen)
        if broken:
            raise UserError("the model's logits are NaN; use a policy with more range")
        if int(token) in (stop if isinstance(stop, Collection) else [stop]):
            break
        cached, unread = cached + len(unread), [int(token)]
        text += unread
        seen[unread] = True
    return text[len(prompt) :]


def draw(
    logits: jax.Array, key: jax.Array, temperature: float, top_k: int, top_p: float, min_p: float
) -> jax.Array:
    """One token, from among the likeliest that each of `top_k`, `top_p` and `min_p` keeps."""
    if not temperature:
        return jnp.argmax(logits)

    def at_least(least: jax.Array) -> jax.Array:
        return jnp.where(logits >= least, logits, -jnp.inf)

    logits /= temperature
    if 0 < top_k < len(logits):
        logits = at_least(jax.lax.top_k(logits, int(top_k))[0][-1])
    if top_p < 1:
        ranked = jnp.sort(logits, descending=True)
        too_few = jnp.cumsum(jax.nn.softmax(ranked))[:-1] < top_p
        logits = at_least(ranked[too_few.sum()])
    if min_p:
        logits = at_least(logits.max() + np.log(min_p))
    return jax.random.categorical(key, logits)
