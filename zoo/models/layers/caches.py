"""Attention's cache, and how a layer gets at its own part of a stack's cache."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp


class KeyValues(NamedTuple):
    """Attention's cache.

    Attributes:
      keys: `[batch, key heads, capacity, head width]`. In this order, a matmul reads a head's keys
        without a transposed copy. They have the compute dtype, or are its bits; see `as_bits`.
      values: of the same shape.
      layer: if given, the arrays are those of a whole stack, and this indexes their first axis.
    """

    keys: jax.Array
    values: jax.Array
    layer: jax.Array | None = None

    def written(
        self, keys: jax.Array, values: jax.Array, indices: jax.Array, is_token: jax.Array
    ) -> "KeyValues":
        """With new `[batch, length, key heads, head width]` at `indices`, but for the padding."""
        batch, heads, capacity, _ = self.keys.shape[-4:]
        places = jnp.where(is_token, indices, capacity)  # What is sent past the end is dropped.
        # Every axis but the last gets an index, or XLA would transpose the cache for the scatter.
        at = (*self._own, jnp.arange(batch)[:, None, None], jnp.arange(heads), places[..., None])

        def write(held: jax.Array, new: jax.Array) -> jax.Array:
            return held.at[at].set(new.view(held.dtype), mode="drop")

        return self._replace(keys=write(self.keys, keys), values=write(self.values, values))

    def read(self, queries: int) -> tuple[jax.Array, jax.Array]:
        """The layer's keys and values, each as `[batch, capacity, key heads, head width]`."""

        def own(held: jax.Array) -> jax.Array:
            part = held[self._own].view(jnp.bfloat16 if held.dtype == jnp.uint16 else held.dtype)
            if queries > 1:
                # XLA would give the whole cache the layout that suits a chunk's attention, and copy
                # it in and out. Passing through a flat array pins the layout.
                part = jax.lax.optimization_barrier(part.reshape(len(part), -1)).reshape(part.shape)
            return part.swapaxes(1, 2)

        return own(self.keys), own(self.values)

    @property
    def _own(self) -> tuple[jax.Array, ...]:
        return () if self.layer is None else (self.layer,)


def is_key_values(node: object) -> bool:
    return isinstance(node, KeyValues)


def as_bits(cache: Any) -> Any:
    """`cache`, with bfloat16 keys and values held as integers of the same bits.

    A CPU has no scatter for bfloat16, so XLA would widen a whole stack to write one token into it.
    """

    def bits(part: Any) -> Any:
        if is_key_values(part) and part.keys.dtype == jnp.bfloat16:
            return jax.tree.map(lambda array: array.view(jnp.uint16), part)
        return part

    return jax.tree.map(bits, cache, is_leaf=is_key_values)


def layer_of(stacked: Any, layer: jax.Array) -> Any:
    """One layer's cache, for its mixer.

    A token changes a tiny part of attention's cache, so attention writes straight into the stack.
    Any other mixer gets a slice, which `with_layer` puts back.
    """

    def own(part: Any) -> Any:
        return part._replace(layer=layer) if is_key_values(part) else part[layer]

    return jax.tree.map(own, stacked, is_leaf=is_key_values)


def with_layer(stacked: Any, layer: jax.Array, cache: Any) -> Any:
    """The stack's cache, once a mixer has returned `cache` for what `layer_of` gave it."""

    def whole(part: Any, new: Any) -> Any:
        if is_key_values(part):
            return new._replace(layer=None)
        return jax.lax.dynamic_update_index_in_dim(part, new.astype(part.dtype), layer, 0)

    return jax.tree.map(whole, stacked, cache, is_leaf=is_key_values)
