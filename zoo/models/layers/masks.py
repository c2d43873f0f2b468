"""Which keys each query sees, as data that every form of attention reads."""

from __future__ import annotations

import dataclasses
import functools
import operator
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp

if TYPE_CHECKING:
    from jaxtyping import Array, Bool, Int


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, kw_only=True)
class Mask:
    causal: bool = dataclasses.field(default=False, metadata={"static": True})
    # A sliding window: how far from its query a key may lie.
    reach: int | None = dataclasses.field(default=None, metadata={"static": True})
    # Whether this layer has the window, in a stack where only some do.
    sliding: Bool[Array, ""] | None = None
    # False at padding, which no query sees.
    kept: Bool[Array, "batch keys"] | None = None
    # A query sees only keys with its own number. So it always sees itself, even at padding.
    segments: Int[Array, "batch keys"] | None = None

    def replace(self, **changes: Any) -> Mask:
        return dataclasses.replace(self, **changes)

    def within(self, window: int, sliding: jax.Array | bool, key_count: int) -> Mask:
        """This mask with `model.window`, if the layer is `sliding` and that hides any key."""
        reach = window - 1 if self.causal else window // 2
        if sliding is False or reach >= key_count - 1:
            return self
        return self.replace(reach=reach, sliding=None if sliding is True else sliding)

    def dense(self, queries: jax.Array, key_count: int) -> jax.Array | None:
        """Booleans that broadcast to [batch, heads, queries, keys]; None if all are true.

        `queries` has each query's index among the keys.
        """
        at, keys, conditions = queries[:, None], jnp.arange(key_count), []
        if self.causal:
            conditions.append(at >= keys)
        if self.reach is not None:
            near = abs(at - keys) <= self.reach
            conditions.append(near if self.sliding is None else near | ~self.sliding)
        if self.kept is not None:
            conditions.append(self.kept[:, None, None])
        if self.segments is not None:
            own = self.segments[:, queries]
            conditions.append(own[:, None, :, None] == self.segments[:, None, None])
        return functools.reduce(operator.and_, conditions) if conditions else None


def positions_in(segments: Int[Array, "batch length"]) -> Int[Array, "batch length"]:
    """Each token's position, counted from the start of its segment."""
    index = jnp.arange(segments.shape[1])
    starts = jnp.where(segments != jnp.roll(segments, 1, axis=1), index, 0)
    return index - jax.lax.cummax(starts, axis=1)
