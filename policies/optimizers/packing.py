"""Adam in four bytes: a weight's 3-bit low word shares a byte with its 5-bit first moment.

Five bits are enough only for the moment's ratio to the root of the second moment. A parameter
that lacks either moment has a byte to spare, and takes the 8-bit formats instead.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from policies import paths
from policies.paths import PyTree
from policies.storage import Stored, is_stored

WEIGHTS, FIRST_MOMENT = "bfloat16_low3", "int5_ratio_block"
ALONE = {WEIGHTS: "bfloat16_low8", FIRST_MOMENT: "int8_block"}
_ONE = 0x3F800000  # the bits of 1.0


def hosts(inner: PyTree) -> dict[str, Stored]:
    """The first moments that hold a low word, by their parameter's path."""
    found: dict[str, Stored] = {}
    _map_hosts(lambda name, first, _: found.setdefault(name, first), inner, inner)
    return found


def unpack(weights: PyTree, inner: PyTree) -> PyTree:
    """`weights` with the low words that `inner` holds."""
    words = {name: first.word.astype(jnp.int32) for name, first in hosts(inner).items()}
    return _map_guests(lambda name, weight: weight.replace(low=words[name] << 29 >> 29), weights)


def pack(weights: PyTree, inner: PyTree) -> tuple[PyTree, PyTree]:
    """Moves low words into the spare bits of `inner`, which must be zero."""
    lows: dict[str, jax.Array] = {}

    def take(name: str, weight: Stored) -> Stored:
        lows[name] = weight.low.astype(jnp.int32) & 7
        return weight.replace(low=None)

    weights = _map_guests(take, weights)
    return weights, _map_hosts(
        lambda n, first, _: first.replace(word=(first.word | lows.get(n, 0)).astype(jnp.int8)),
        inner,
        inner,
    )


def as_moments(ratios: PyTree, inner: PyTree) -> PyTree:
    """The Optax state, from the values that `inner` decodes to."""
    return _map_hosts(lambda _, ratio, second: ratio * _root(second), inner, ratios)


def as_ratios(new: PyTree, inner: PyTree) -> PyTree:
    """The values to store for the Optax state `new`, in place of `inner`."""

    def ratio(_: str, first: jax.Array, second: jax.Array, *stored: Stored) -> jax.Array:
        old_ratio, old_second = (moment.read() for moment in stored)
        # Dividing again could miss the last place, and a moment at rest must keep its bits.
        return jnp.where(first == old_ratio * _root(old_second), old_ratio, first / _root(second))

    return _map_hosts(ratio, inner, new, inner)


def _root(value: jax.Array) -> jax.Array:
    """A square root within 7%, by halving the bits: cheap, never zero, and alike on every chip."""
    bits = lax.bitcast_convert_type(jnp.abs(value), jnp.int32)
    return lax.bitcast_convert_type((bits >> 1) + _ONE // 2, jnp.float32)


def _map_guests(fn: Callable[[str, Stored], Stored], weights: PyTree) -> PyTree:
    def visit(path: Any, node: Any) -> Any:
        is_guest = is_stored(node) and node.format.name == WEIGHTS
        return fn(paths.name_of(path), node) if is_guest else node

    return jax.tree.map_with_path(visit, weights, is_leaf=is_stored)


def _map_hosts(fn: Callable[..., Any], inner: PyTree, *states: PyTree) -> PyTree:
    """The first of `states`, with `fn(name, mu, nu, mu, nu, ...)` where `inner` has a host."""

    def visit_leaf(path: Any, stored: Any, *moments: Any) -> Any:
        return fn(paths.name_of(path), *moments) if _is_host(stored) else moments[0]

    def visit(node: Any, *nodes: Any) -> Any:
        if not _has_hosts(node):
            return nodes[0]
        trees = [tree for other in nodes for tree in (other.mu, other.nu)]
        return nodes[0]._replace(
            mu=jax.tree.map_with_path(visit_leaf, node.mu, *trees, is_leaf=is_stored)
        )

    return jax.tree.map(
        visit, inner, *states, is_leaf=lambda node: _has_hosts(node) or is_stored(node)
    )


def _has_hosts(node: Any) -> bool:
    is_adam = {"mu", "nu"} <= set(getattr(node, "_fields", ()))
    return is_adam and any(map(_is_host, jax.tree.leaves(node.mu, is_leaf=is_stored)))


def _is_host(node: Any) -> bool:
    return is_stored(node) and node.format.name == FIRST_MOMENT
