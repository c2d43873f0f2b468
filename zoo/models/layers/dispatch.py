"""Sorts tokens by expert, and sums the experts' results for each token.

Each of the two is the other's transpose, and both are gathers. JAX's own gradient of a gather is a
scatter-add, which on a GPU is slow, and adds in another order on each run.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import jax.numpy as jnp

from policies.extend import needs_more_than_a_gradient
from zoo.models.layers import routing

if TYPE_CHECKING:
    from jaxtyping import Array, Float, Int


class Dispatch(NamedTuple):
    """An order of rows, one for each choice of each token, in which each expert's lie together."""

    choices: Int[Array, " rows"]  # each row's choice, as an index into the flattened `places`
    places: Int[Array, "tokens active"]  # each choice's row
    sizes: Int[Array, " experts"]  # how many rows each expert has

    def rows_of(self, x: Float[Array, "tokens embed"]) -> Float[Array, "rows embed"]:
        """A copy of each token for each of its experts."""
        return _gathered_sums(x, self._tokens, self.places)

    def sorted(self, by_choice: Float[Array, "tokens active"]) -> Float[Array, "rows 1"]:
        """Each row's own value."""
        column, places = by_choice.reshape(-1, 1), self.places.reshape(-1, 1)
        return _gathered_sums(column, self.choices[:, None], places)

    def summed(self, rows: Float[Array, "rows embed"]) -> Float[Array, "tokens embed"]:
        """The sum of each token's rows."""
        return _gathered_sums(rows, self.places, self._tokens)

    @property
    def _tokens(self) -> Int[Array, "rows 1"]:
        return self.choices[:, None] // self.places.shape[1]


def by_expert(chosen: Int[Array, "tokens active"], experts: int) -> Dispatch:
    """Sorts the choices. Any that isn't one of the `experts` comes last, and is in no group."""
    chosen = jnp.where(chosen < 0, experts, chosen)
    choices = jnp.argsort(chosen.ravel())
    places = jnp.argsort(choices).reshape(chosen.shape)
    return Dispatch(choices, places, routing.counts(chosen, experts))


def _gathered_sums(x: jax.Array, sources: jax.Array, readers: jax.Array) -> jax.Array:
    """Row `i` is the sum of `x[sources[i]]`. `readers[j]` must list the rows that read `x[j]`."""
    if needs_more_than_a_gradient():
        return _sums(x, sources)
    return _sums_with_gradient(x, sources, readers)


def _sums(x: jax.Array, sources: jax.Array) -> jax.Array:
    if sources.shape[1] == 1:  # A policy would widen even a sum of one term to float32.
        return x.at[sources[:, 0]].get(mode="promise_in_bounds")
    return x.at[sources].get(mode="promise_in_bounds").sum(1)


@jax.custom_vjp
def _sums_with_gradient(x: jax.Array, sources: jax.Array, readers: jax.Array) -> jax.Array:
    return _sums(x, sources)


def _forward(x: jax.Array, sources: jax.Array, readers: jax.Array) -> tuple[jax.Array, jax.Array]:
    return _sums(x, sources), readers


def _backward(readers: jax.Array, gradient: jax.Array) -> tuple[Any, ...]:
    return _sums(gradient, readers), None, None


_sums_with_gradient.defvjp(_forward, _backward)
