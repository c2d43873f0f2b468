"""Cuts each group's rows into tiles, so that one tile is multiplied by one kernel.

A tile starts where its group does. So only a group's last tile is partly filled, and an empty group
has none.
"""

from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import lax


class Tiles(struct.PyTreeNode):
    """Where the rows lie among the tiles. There is room for the most tiles that any sizes need.

    Attributes:
      groups: the group of each tile.
      rows: the index of each row of each tile. An unfilled place has one past the last row's.
      places: the index of each row among all the tiles' places. A row that is in no group has one
        past the last place's.
      bounds: the first tile of each group, and then the number of tiles in use.
    """

    groups: jax.Array
    rows: jax.Array
    places: jax.Array
    bounds: jax.Array

    @classmethod
    def cut(cls, sizes: jax.Array, rows: int, height: int, multiple: int = 1) -> Self:
        """Tiles of `height` rows. Their number is rounded up to a `multiple`."""
        room = (most_tiles(rows, len(sizes), height) + multiple - 1) // multiple * multiple
        counts = lax.div(sizes + (height - 1), np.int32(height))
        ends, bounds = totals_before(sizes)[1:], totals_before(counts)
        # A row moves by the padding of all the groups before its own.
        padding = counts * height - sizes
        tile, row = lax.iota("int32", room), lax.iota("int32", rows)
        firsts = tile * height - _sum_reached(tile, bounds[1:], padding)
        indices = firsts[:, None] + lax.iota("int32", height)
        is_filled = indices < _sum_reached(tile, bounds[:-1], sizes)[:, None]
        places = row + _sum_reached(row, ends, padding)
        return cls(
            _sum_reached(tile, bounds[1:-1], 1),
            jnp.where(is_filled, indices, rows),
            jnp.where(row < ends[-1], places, room * height),
            bounds,
        )

    @property
    def used(self) -> jax.Array:
        return self.bounds[-1]

    def untiled(self, tiled: jax.Array) -> jax.Array:
        """The rows of `tiled` in their first order. It reads no unfilled place."""
        return take(tiled.reshape(-1, tiled.shape[-1]), self.places)


def most_tiles(rows: int, groups: int, height: int) -> int:
    if jax.export.is_symbolic_dim(rows):
        return rows // height + groups
    return (rows + min(groups, rows) * (height - 1)) // height


def owners(sizes: jax.Array, count: int) -> jax.Array:
    """The group of each of `count` rows; `len(sizes)` for a row that is in none."""
    return _sum_reached(lax.iota("int32", count), totals_before(sizes)[1:], 1)


def totals_before(counts: jax.Array) -> jax.Array:
    """The sum of the counts before each one, and then the sum of all."""
    marks = lax.iota("int32", len(counts)) + 1
    return _sum_reached(lax.iota("int32", len(counts) + 1), marks, counts)


def take(array: jax.Array, indices: jax.Array) -> jax.Array:
    """`array[indices]`, with zeros for an index past the end."""
    return array.at[indices].get(mode="fill", fill_value=0, wrap_negative_indices=False)


def only_grouped(rows: jax.Array, sizes: jax.Array) -> jax.Array:
    """`rows`, with zeros in those that are in no group."""
    is_grouped = jnp.arange(rows.shape[0])[:, None] < sizes.sum()
    return jnp.where(is_grouped, rows, jnp.zeros((), rows.dtype))


def _sum_reached(points: jax.Array, marks: jax.Array, values: jax.Array | int) -> jax.Array:
    """For each point, the sum of the values whose marks it has reached.

    It is one fusion, which compiles in less time than a cumulative sum, a search and a lookup.
    """
    return jnp.where(points[:, None] >= marks, values, 0).sum(1, dtype="int32")
