"""Attention in memory linear in length, in ordinary operations that any policy can rewrite.

It follows FlashAttention-2 (Dao, arXiv 2307.08691). Each block of queries visits the blocks of keys
that it may see, and keeps a running softmax. The backward pass computes each tile of scores again,
and normalizes it by the log-sum-exp that the forward pass kept.

All loops are `while` loops, so JAX can't stack anything over their steps. Under a scan, it would
hoist the tiles' masks out of the loop over layers, and together they are length x length.
"""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from policies import scaling
from policies.extend import forward_only, reverse_only
from zoo.models.layers.masks import Mask

BLOCK = 512  # the most queries, and the most keys, in a tile of scores
# A running maximum starts here. From minus infinity, a tile with no visible key would give NaN.
_LOWEST = -1e30
_GRADIENT_ONLY = (
    "blockwise attention has only a gradient, and was traced before this derivative was asked for, "
    "as it is in a jitted function that has run; set model.attention=plain, or call jax.jit "
    "around the derivative and not inside it"
)


class Inputs(NamedTuple):
    """Attention's arguments. All arrays but `mask.sliding` start with the batch."""

    query: jax.Array  # [batch, queries, heads, head width], scaled
    key: jax.Array  # [batch, keys, key heads, head width]
    value: jax.Array
    sinks: jax.Array | None  # [batch, heads]
    mask: Mask
    indices: jax.Array  # [batch, queries]: where each query lies among the keys
    dropout_keys: jax.Array | None  # [batch, heads], so that the noise is the same on any mesh


def attend(inputs: Inputs, dropout: float) -> jax.Array:
    """The result has the shape of the queries. A query that sees no key gets zeros."""
    query, key, value, sinks = jax.tree.map(lambda x: reverse_only(x, _GRADIENT_ONLY), inputs[:4])
    return _attend(inputs._replace(query=query, key=key, value=value, sinks=sinks), dropout)


@functools.partial(jax.custom_vjp, nondiff_argnums=(1,))
def _attend(inputs: Inputs, dropout: float) -> jax.Array:
    return _forward(inputs, dropout)[0]


def _forward(inputs: Inputs, dropout: float) -> tuple[jax.Array, Any]:
    def for_queries(queries: _Block, results: tuple[jax.Array, jax.Array]) -> Any:
        tiles = _Tiles(inputs, dropout, queries)

        def for_keys(keys: _Block, running: Any) -> Any:
            old_peak, total, weighted = running
            scores = tiles.scores(keys)
            peak = jnp.maximum(old_peak, scores.max(-1, keepdims=True))
            weights, decay = jnp.exp(scores - peak), jnp.exp(old_peak - peak)
            total = decay * total + weights.sum(-1, keepdims=True)
            new = _dot("bhqk,bkhd->bhqd", tiles.dropped(weights, keys), keys.read(inputs.value))
            return peak, total, decay * weighted + new

        weighted = jnp.zeros_like(tiles.query, jnp.float32)
        total = jnp.zeros_like(weighted[..., :1])
        # A sink counts as the first key that was visited. It sets the peak, and has a weight of 1.
        start = (total + _LOWEST, total) if inputs.sinks is None else (tiles.sinks(), total + 1)
        peak, total, weighted = tiles.loop(for_keys, (*start, weighted))
        total = jnp.where(total == 0, 1, total)
        output, normaliser = weighted / total, peak + jnp.log(total)
        return tiles.write(results[0], output), tiles.write(results[1], normaliser)

    empty = jnp.zeros_like(inputs.query), jnp.zeros_like(inputs.query[..., :1], jnp.float32)
    output, normaliser = _over_queries(inputs, for_queries, empty)
    return output, (inputs, output, normaliser)


def _backward(dropout: float, residuals: Any, gradient: jax.Array) -> tuple[Inputs]:
    inputs, output, normaliser = residuals

    def for_queries(queries: _Block, grads: Any) -> Any:
        tiles = _Tiles(inputs, dropout, queries)
        own_gradient, own_normaliser = tiles.read(gradient), tiles.read(normaliser)
        # A softmax subtracts the weighted mean of its weights' gradients, which comes to this.
        mean = (tiles.read(output).astype(jnp.float32) * own_gradient).sum(-1, keepdims=True)

        def for_keys(keys: _Block, grads: Any) -> Any:
            d_query, d_key, d_value = grads
            weights = jnp.exp(tiles.scores(keys) - own_normaliser)
            d_weights = _dot("bhqd,bkhd->bhqk", own_gradient, keys.read(inputs.value))
            d_scores = weights * (tiles.dropped(d_weights, keys) - mean)
            # Scalify can't predict these two scales, which depend on how sharp the softmax is.
            weights, d_scores = (
                scaling.rescale(x, "max") for x in (tiles.dropped(weights, keys), d_scores)
            )
            return (
                d_query + _dot("bhqk,bkhd->bhqd", d_scores, keys.read(inputs.key)),
                keys.add(d_key, _over_rows(d_scores, tiles.query)),
                keys.add(d_value, _over_rows(weights, own_gradient)),
            )

        own, *others = tiles.loop(for_keys, (jnp.zeros_like(tiles.query, jnp.float32), *grads[1:]))
        return tiles.write(grads[0], own), *others

    sums = (jnp.zeros_like(x, jnp.float32) for x in (inputs.key, inputs.value))
    grads = _over_queries(inputs, for_queries, (jnp.zeros_like(inputs.query), *sums))
    d_sinks = None
    if inputs.sinks is not None:
        # A sink has no value, so all that is left of its score's gradient is the subtracted mean.
        shares = jnp.exp(inputs.sinks[:, None, :, None].astype(jnp.float32) - normaliser)
        d_sinks = -(shares * output * gradient).sum((1, 3))

    def finished(grad: jax.Array, x: jax.Array) -> Any:
        return forward_only(grad.astype(x.dtype), _GRADIENT_ONLY)

    of_all: list[Any] = [*jax.tree.map(finished, (*grads, d_sinks), inputs[:4])]
    of_all += [None] * 3  # The mask, the indices and the dropout's keys have no gradient.
    return (Inputs(*of_all),)


_attend.defvjp(_forward, _backward)


def _dot(subscripts: str, left: jax.Array, right: jax.Array) -> jax.Array:
    """A matmul in the dtype of `right`, with a float32 result."""
    # By default, accelerators round float32 operands to bfloat16 or TF32.
    precision = lax.Precision.HIGHEST if right.dtype == jnp.float32 else None
    operands = left.astype(right.dtype), right
    return jnp.einsum(subscripts, *operands, precision=precision, preferred_element_type="float32")


def _over_rows(tile: jax.Array, by_query: jax.Array) -> jax.Array:
    """For each key, the sum of `by_query` weighted by its column of `tile`, in the keys' shape."""
    # Asked for that order at once, `einsum` would leave the keys' axis innermost in memory.
    return _dot("bhqk,bhqd->bhkd", tile, by_query).swapaxes(1, 2)


@dataclasses.dataclass(frozen=True)
class _Block:
    """Block number `index` along the second axis of arrays that are `length` long.

    All blocks have one size, and nothing is padded. So the last may overlap the one before it.
    """

    length: int
    index: Any

    @property
    def count(self) -> int:
        return math.ceil(self.length / BLOCK)

    @property
    def size(self) -> int:
        """The length shared evenly, and rounded up to suit a matmul's own tiles."""
        return min(128 * math.ceil(self.length / self.count / 128), BLOCK, self.length)

    @property
    def start(self) -> jax.Array:
        return jnp.minimum(self.index * self.size, self.length - self.size)

    @property
    def is_new(self) -> jax.Array:
        """For each of its places, whether the block before doesn't hold that one too."""
        return self.start + jnp.arange(self.size) >= self.index * self.size

    def read(self, x: jax.Array) -> jax.Array:
        return lax.dynamic_slice_in_dim(x, self.start, self.size, 1, allow_negative_indices=False)

    def write(self, x: jax.Array, part: jax.Array) -> jax.Array:
        part = part.astype(x.dtype)
        return lax.dynamic_update_slice_in_dim(x, part, self.start, 1, allow_negative_indices=False)

    def add(self, x: jax.Array, part: jax.Array) -> jax.Array:
        return self.write(x, self.read(x) + part)


def _over_queries(inputs: Inputs, step: Callable[[_Block, Any], Any], carry: Any) -> Any:
    """Runs `carry = step(block, carry)` for each block of queries.

    It starts with the last, so that the block before overwrites the places that they share.
    """
    block = functools.partial(_Block, inputs.query.shape[1])

    def body(state: Any) -> Any:
        index, carry = state
        return index - 1, step(block(index), carry)

    return lax.while_loop(lambda state: state[0] >= 0, body, (block(0).count - 1, carry))[1]


class _Tiles:
    """The tiles of scores that belong to one block of queries.

    The heads that share a key head are stacked as further queries, so no key is repeated. A tile is
    [batch, key heads, group x queries, keys].
    """

    def __init__(self, inputs: Inputs, dropout: float, queries: _Block) -> None:
        self._inputs, self._dropout, self._queries = inputs, dropout, queries
        self._indices = queries.read(inputs.indices)
        self._by_head = (inputs.query.shape[0], inputs.query.shape[2], queries.size)
        self.query = self.read(inputs.query)

    def read(self, x: jax.Array) -> jax.Array:
        """These queries' part of an array that is [batch, queries, heads, width]."""
        part = self._queries.read(x).swapaxes(1, 2)
        return part.reshape(x.shape[0], self._inputs.key.shape[2], -1, x.shape[-1])

    def write(self, x: jax.Array, part: jax.Array) -> jax.Array:
        """The inverse of `read`."""
        return self._queries.write(x, part.reshape(*self._by_head, -1).swapaxes(1, 2))

    def sinks(self) -> jax.Array:
        """Each query's sink, as a tile of one key."""
        sinks = jnp.asarray(self._inputs.sinks, jnp.float32)[..., None]
        return jnp.broadcast_to(sinks, self._by_head).reshape(*self.query.shape[:-1], 1)

    def loop(self, step: Callable[[_Block, Any], Any], carry: Any) -> Any:
        """Runs `carry = step(block, carry)` for each block of keys that these queries may see."""
        length = self._inputs.key.shape[1]
        is_needed = self._inputs.mask.may_see(self._indices, length)
        block = functools.partial(_Block, length)
        count, size = block(0).count, block(0).size
        is_needed = jnp.pad(is_needed, (0, count * size - length)).reshape(count, size).any(1)

        def next_after(index: Any) -> jax.Array:
            numbers = jnp.arange(count)
            return jnp.where(is_needed & (numbers > index), numbers, count).min()

        def body(state: Any) -> Any:
            index, carry = state
            return next_after(index), step(block(index), carry)

        return lax.while_loop(lambda state: state[0] < count, body, (next_after(-1), carry))[1]

    def scores(self, keys: _Block) -> jax.Array:
        """The scores, which are minus infinity at hidden keys, and where blocks overlap."""
        scores = _dot("bhqd,bkhd->bhqk", self.query, keys.read(self._inputs.key))
        visible = self._queries.is_new[:, None] & keys.is_new
        if (unmasked := self._inputs.mask.dense(self._indices, keys.size, keys.start)) is not None:
            visible &= unmasked
        by_head = jnp.where(visible, scores.reshape(*self._by_head, -1), -jnp.inf)
        return by_head.reshape(scores.shape)

    def dropped(self, tile: jax.Array, keys: _Block) -> jax.Array:
        """`tile` after dropout, whose noise is the same in both passes."""
        if self._inputs.dropout_keys is None:
            return tile
        number, share = self._queries.index * keys.count + keys.index, 1 - self._dropout

        def draw(key: jax.Array) -> jax.Array:
            shape = (self._queries.size, keys.size)
            return jax.random.bernoulli(jax.random.fold_in(key, number), share, shape)

        is_kept = jax.vmap(jax.vmap(draw))(self._inputs.dropout_keys)
        return jnp.where(is_kept.reshape(tile.shape), tile / share, 0)
