"""Formats whose scales come from the values, so that writing takes two passes over them."""

import collections
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike

from policies.storage.base import Format, Words, select

INFINITY = 0x7F800000  # as a `magnitude`


class Reduction(NamedTuple):
    """What `lax.reduce` takes."""

    terms: jax.Array
    start: Any
    combine: Callable[[jax.Array, jax.Array], jax.Array]
    axes: tuple[int, ...]


class ScaledFormat(Format):
    def reductions(self, old: jax.Array | None, value: jax.Array) -> list[Reduction]:
        """What must be known of `value` to choose its scale. `old` is the scale that it had."""
        raise NotImplementedError

    def scale_from(self, old: jax.Array | None, *reduced: jax.Array) -> tuple[jax.Array, jax.Array]:
        """The scale, and whether the values were finite.

        An `old` scale that still suits must stay, so that a tensor at rest keeps its bits.
        """
        raise NotImplementedError

    def encode_at(self, scale: jax.Array, value: jax.Array, noise: jax.Array | None) -> Words:
        raise NotImplementedError

    def rewrite_at(
        self, scale: jax.Array, old: Words, value: jax.Array, noise: jax.Array, skip: ArrayLike
    ) -> Words:
        """`rewrite`, once the scale is known."""
        value = select(skip, self.decode(old), value)
        return self.encode_at(select(skip, old.scale, scale), value, noise)

    def encode(self, value: jax.Array, noise: jax.Array | None) -> Words:
        (scale,), _ = find_scales([self], [None], [jnp.where(jnp.isfinite(value), value, 0)])
        return self.encode_at(scale, value, noise)

    def rewrite(self, old: Words, value: jax.Array, noise: jax.Array, skip: ArrayLike) -> Words:
        (scale,), _ = find_scales([self], [old.scale], [value])
        return self.rewrite_at(scale, old, value, noise, skip)


def find_scales(
    formats: Sequence[Format], old: Sequence[jax.Array | None], values: Sequence[jax.Array]
) -> tuple[list[Any], jax.Array]:
    """Each tensor's scale, or None if it has none, and whether the scaled ones are finite."""
    scaled = {i: format for i, format in enumerate(formats) if isinstance(format, ScaledFormat)}
    asked = {i: format.reductions(old[i], values[i]) for i, format in scaled.items()}
    results = iter(reduce_together([each for some in asked.values() for each in some]))
    scales: list[Any] = [None] * len(formats)
    finite = jnp.bool_(True)
    for index, format in scaled.items():
        scales[index], fits = format.scale_from(old[index], *(next(results) for _ in asked[index]))
        finite &= fits
    return scales, finite


def magnitude(value: jax.Array) -> jax.Array:
    """The bits of `abs(value)`. They sort as it does, with NaN last on every chip."""
    return lax.bitcast_convert_type(value, jnp.int32) & 0x7FFFFFFF


def reduce_together(reductions: Sequence[Reduction]) -> list[jax.Array]:
    """One `lax.reduce` for all of one shape. XLA would read their inputs again for each."""
    alike = collections.defaultdict(list)
    for index, reduction in enumerate(reductions):
        alike[reduction.terms.shape, reduction.axes].append(index)
    results: dict[int, jax.Array] = {}
    for (_, axes), indices in alike.items():
        terms, starts, combiners, _ = zip(*(reductions[i] for i in indices), strict=True)

        def combine(left: Any, right: Any, combiners: Any = combiners) -> tuple[jax.Array, ...]:
            return tuple(fn(a, b) for fn, a, b in zip(combiners, left, right, strict=True))

        results.update(zip(indices, lax.reduce(terms, starts, combine, axes), strict=True))
    return [results[index] for index in range(len(reductions))]
