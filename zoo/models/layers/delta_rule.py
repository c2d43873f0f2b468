"""The gated delta rule (Yang et al., arXiv 2412.06464), for one token and in chunks.

Each head has a state, a matrix that maps keys to values. For each token:

    state *= exp(log_decay)
    state += outer(key, strength * (value - key @ state))
    result = query @ state

A key head may serve several value heads, which follow one another. Keys must be at most 1 long.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from policies.extend import over_tiles

if TYPE_CHECKING:
    from jaxtyping import Array, Float

CHUNK = 64
# The exponential of this is exactly 0 in float32, so a token with this log decay clears the state.
RESET = -200.0


class Tokens(NamedTuple):
    """The rule's inputs. A token whose strength and log decay are 0 leaves the state as it is."""

    query: Float[Array, "batch key_heads length key_width"]
    key: Float[Array, "batch key_heads length key_width"]
    value: Float[Array, "batch heads length value_width"]
    strength: Float[Array, "batch heads length"]  # from 0 to 1
    log_decay: Float[Array, "batch heads length"]  # finite, and at most 0


def run(
    state: Float[Array, "batch heads key_width value_width"], tokens: Tokens
) -> tuple[jax.Array, Float[Array, "batch heads length value_width"]]:
    """The new state, and each token's result. More than `CHUNK` tokens must fill whole chunks."""
    with jax.default_matmul_precision("highest"):
        return _step(state, tokens) if tokens.key.shape[2] == 1 else _in_chunks(state, tokens)


def _step(state: jax.Array, tokens: Tokens) -> tuple[jax.Array, jax.Array]:
    """The rule as it is written. Its products are sums, which fuse with the state's update."""
    query, key = (_for_each_head(x, state.shape[1], axis=1).mT for x in tokens[:2])
    state *= jnp.exp(tokens.log_decay)[..., None]
    error = tokens.value - (key * state).sum(-2, keepdims=True)
    state += key * (tokens.strength[..., None] * error)
    return state, (query * state).sum(-2, keepdims=True)


def _in_chunks(state: jax.Array, tokens: Tokens) -> tuple[jax.Array, jax.Array]:
    """All chunks are worked on at once, except for two matmuls that pass the state along."""
    heads, size = state.shape[1], min(CHUNK, tokens.key.shape[2])

    def cut(x: jax.Array) -> jax.Array:
        return jnp.moveaxis(x.reshape(*x.shape[:2], -1, size, *x.shape[3:]), 2, 0)

    query, key, value, strength, log_decay = map(cut, tokens)
    query, key, scores, overlaps = (
        _for_each_head(x, heads, axis=2) for x in (query, key, query @ key.mT, key @ key.mT)
    )
    between = _decays_between(log_decay)
    since_start = jnp.exp(log_decay[..., :1, None]) * between[..., :1]
    until_end = between[..., -1:, :].mT

    # What a token writes depends on what the chunk's earlier tokens wrote, and on the state that
    # the chunk starts with. Solving for the first leaves `written = from_values - reads @ state`.
    coupling = strength[..., None] * overlaps * between * np.tri(size, k=-1, dtype=np.float32)
    solution = _inverse(coupling) * strength[..., None, :]
    from_values, reads = solution @ value, solution @ (since_start * key)

    def next_chunk(state: jax.Array, chunk: Any) -> tuple[jax.Array, Any]:
        from_values, reads, keys_at_end, kept = chunk
        written = from_values - reads @ state
        return kept * state + keys_at_end.mT @ written, (state, written)

    chunks = from_values, reads, until_end * key, since_start[..., -1:, :]
    with over_tiles():  # Otherwise delayed scaling would keep room for each chunk's matmuls.
        state, (starts, written) = jax.lax.scan(next_chunk, state, chunks)
    results = since_start * (query @ starts) + (scores * between) @ written
    return state, jnp.moveaxis(results, 0, 2).reshape(tokens.value.shape)


def _for_each_head(x: jax.Array, heads: int, axis: int) -> jax.Array:
    return x if x.shape[axis] == heads else jnp.repeat(x, heads // x.shape[axis], axis)


def _decays_between(log_decay: Float[Array, "*at size"]) -> Float[Array, "*at size size"]:
    """At `[i, j]`, the share of what token j wrote that is left at token i; 0 if j comes later.

    Each exponent is a sum of its own, of terms that are at most 0. As a difference of two running
    sums, it would lose the weak decays that follow a strong one or a reset.
    """
    size = log_decay.shape[-1]
    up_to, after = (np.tri(size, k=k, dtype=np.float32) for k in (0, -1))
    terms = log_decay[..., None] * after
    # Without batch axes, `remat=matmuls` would take this product for a dense layer, and save it.
    return jnp.exp(jnp.broadcast_to(up_to, terms.shape) @ terms) * up_to


@jax.custom_jvp
def _inverse(lower: Float[Array, "*at size size"]) -> Float[Array, "*at size size"]:
    """The inverse of `identity + lower`, for a strictly lower triangular matrix.

    It doubles the inverted blocks on the diagonal until one is left. Every step holds only parts of
    the result, which are at most 1. The powers in a Neumann series reach 1e17 if keys repeat.
    """
    size = lower.shape[-1]
    index = np.arange(size)

    def joining(block: int) -> jax.Array:
        """The part of `lower` that joins each pair of blocks of this size."""
        return lower * np.float32((index[:, None] ^ index) // block == 1)

    inverse, block = -joining(1) + np.eye(size, dtype=np.float32), 2
    while block < size:
        inverse -= _both_sides(inverse, joining(block))
        block *= 2
    return inverse


@_inverse.defjvp
def _inverse_jvp(primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
    inverse = _inverse(*primals)
    return inverse, -_both_sides(inverse, *tangents)


def _both_sides(outer: jax.Array, inner: jax.Array) -> jax.Array:
    # A derivative's rule is traced later than `run`, so it has to ask for the precision again.
    with jax.default_matmul_precision("highest"):
        return outer @ inner @ outer
