"""Gradient accumulation: one batch in parts, with the whole batch's loss and gradient."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from policies import paths
from policies.errors import PolicyError
from policies.paths import PyTree


def accumulate(
    part_fn: Callable[[PyTree, list[Any]], tuple[jax.Array, PyTree, PyTree, PyTree]],
    weigh: Callable[[list[Any]], Any],
    params: PyTree,
    state: PyTree,
    batch: list[Any],
    count: int,
) -> tuple[jax.Array, PyTree, PyTree, PyTree]:
    """The weighted mean of `part_fn(state, part) -> (loss, aux, grads, state)` over `count` parts.

    The sum is float32: in bfloat16 it is off by a third after 1,024 parts.
    """
    sizes = sorted({len(leaf) for leaf in batch if _is_cut(leaf)})
    if len(sizes) != 1:
        raise PolicyError(
            f"microbatches need arrays with one leading length, and the batch has {sizes}; "
            "pass a PRNG key as jax.random.key, and other arrays that aren't batched by keyword"
        )
    if sizes[0] % count:
        raise PolicyError(f"microbatches={count} doesn't divide the batch of {sizes[0]}")

    def cut(leaf: Any) -> Any:
        if _is_cut(leaf):
            return leaf.reshape(count, -1, *leaf.shape[1:])
        return jax.random.split(leaf, count) if _is_key(leaf) else None

    def fill(part: list[Any]) -> list[Any]:
        return [whole if piece is None else piece for whole, piece in zip(batch, part, strict=True)]

    parts = [cut(leaf) for leaf in batch]
    weights = lax.map(lambda part: jnp.asarray(weigh(fill(part)), jnp.float32), parts)
    shares = weights / jnp.where(weights.sum() == 0, 1, weights.sum())

    def step(carry: Any, inputs: Any) -> Any:
        totals, state = carry
        share, part = inputs
        loss, aux, grads, state = part_fn(state, fill(part))

        def add(total: jax.Array, value: jax.Array) -> jax.Array:
            # A part that counts for nothing may have a mean of 0/0.
            return total + jnp.where(share == 0, 0, share * value.astype(total.dtype))

        return (jax.tree.map(add, totals, grads), state), (add(jnp.float32(0), loss), aux)

    def zeros(leaf: jax.Array) -> jax.Array:
        return jnp.zeros_like(leaf, jnp.complex64 if jnp.iscomplexobj(leaf) else jnp.float32)

    start = jax.tree.map(zeros, params)
    (grads, state), (losses, aux) = lax.scan(step, (start, state), (shares, parts))
    return losses.sum(), aux, grads, state


def _is_cut(leaf: Any) -> bool:
    return paths.is_array(leaf) and leaf.ndim > 0


def _is_key(leaf: Any) -> bool:
    return leaf is not None and jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key)
