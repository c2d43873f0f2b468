"""A grouped matmul in XLA's own operations: a loop over the tiles that are in use.

It runs on any chip, in any dtype. It reads only the kernels of groups that have rows, and decodes
quantized kernels a few at a time.
"""

import dataclasses
import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from policies.compute.grouped.forms import Form, Operand
from policies.compute.grouped.tiles import Tiles, most_tiles, take
from policies.numerics import Quantized, round_to

# Fetching a kernel for a tile takes about as long as multiplying this many rows by it.
_FETCH_IN_ROWS = 16
# A GPU waits for its host after each step, so it needs many tiles in one to be busy. Their kernels
# should still fit its cache.
_ELEMENTS_A_STEP, _MOST_TILES_A_STEP = 2**24, 64
_ADDITIONS_A_STEP = 2**26  # In the kernels' gradient, each tile of a step is added to each other.
# This CPU compiler widens a whole bfloat16 stack to read one entry.
_COPIES_STACKS = jax.__version_info__ < (0, 11)


def are_few(rows: int, groups: int) -> bool:
    """Whether to gather each row's kernel with no loop, as for a token that is being generated.

    XLA can then read the kernels straight from a stack of layers. For a loop or a Pallas kernel, it
    would first copy all of the layer's.
    """
    return not jax.export.is_symbolic_dim(rows) and 2 * rows <= groups


def tile_height(rows: int, groups: int) -> int:
    """The power of two that balances the unfilled places against the fetches of kernels."""
    if are_few(rows, groups):
        return 1
    mean = _FETCH_IN_ROWS if jax.export.is_symbolic_dim(rows) else rows / groups
    return 1 << int(math.log2(min(math.sqrt(2 * _FETCH_IN_ROWS * mean), 2 * mean)))


def tiles_a_step(form: Form, rows: int, groups: int, kernel_size: int, is_cpu: bool) -> int:
    if are_few(rows, groups) and form is not Form.KERNELS:
        return rows
    if is_cpu or jax.export.is_symbolic_dim(rows):
        return 1
    most = most_tiles(rows, groups, tile_height(rows, groups))
    if form is Form.KERNELS:
        most = min(most, math.isqrt(_ADDITIONS_A_STEP // kernel_size))
    return max(1, min(most, _MOST_TILES_A_STEP, _ELEMENTS_A_STEP // kernel_size))


@dataclasses.dataclass(frozen=True)
class Loop:
    """One product.

    Attributes:
      dtype: the result's. Sums are in 32 bits at least.
      is_cpu: whether it is for a CPU, which multiplies float32 quickest and needs no batches.
    """

    form: Form
    dtype: Any
    precision: Any
    is_cpu: bool

    def __call__(self, left: jax.Array, right: Operand, sizes: jax.Array) -> jax.Array:
        if self.form is Form.KERNELS:
            assert not isinstance(right, Quantized)
            return (self._by_group if self.is_cpu else self._across_groups)(left, right, sizes)
        return self._by_tile(left, right, sizes)

    def _by_tile(self, left: jax.Array, kernels: Operand, sizes: jax.Array) -> jax.Array:
        (rows, width), groups = self.form.shape(left, kernels, sizes), len(sizes)
        count = tiles_a_step(self.form, rows, groups, math.prod(kernels.shape[1:]), self.is_cpu)
        tiles = Tiles.cut(sizes, rows, tile_height(rows, groups), count)
        operand = self._operand(left)

        def one(group: jax.Array, indices: jax.Array) -> jax.Array:
            kernel = jax.tree.map(functools.partial(self._kernel, group), kernels)
            if isinstance(kernel, Quantized):
                kernel = decoded(kernel, left.dtype)
            total = self._dot(take(operand, indices), self._operand(kernel))
            # A CPU may widen and narrow all of a 16-bit array to write one tile of it.
            return total if self.is_cpu else total.astype(self.dtype)

        def step(index: jax.Array, results: jax.Array) -> jax.Array:
            some = (lax.dynamic_slice_in_dim(x, index * count, count) for x in tiles_and_rows)
            return lax.dynamic_update_slice_in_dim(results, jax.vmap(one)(*some), index * count, 0)

        tiles_and_rows = tiles.groups, tiles.rows
        if count == tiles.groups.shape[0]:
            results = jax.vmap(one)(*tiles_and_rows)
        else:
            dtype = self._sum_dtype(left, kernels) if self.is_cpu else self.dtype
            zeros = jnp.zeros((*tiles.rows.shape, width), dtype)
            results = lax.fori_loop(0, (tiles.used + count - 1) // count, step, zeros)
        return tiles.untiled(results).astype(self.dtype)

    def _by_group(self, left: jax.Array, right: jax.Array, sizes: jax.Array) -> jax.Array:
        """The kernels' gradient, from one tile of one group at a time."""
        tiles = Tiles.cut(sizes, left.shape[0], tile_height(left.shape[0], len(sizes)))
        zeros = jnp.zeros((left.shape[1], right.shape[1]), self._sum_dtype(left, right))
        left, right = self._operand(left), self._operand(right)

        def add(tile: jax.Array, total: jax.Array) -> jax.Array:
            indices = _entry(tiles.rows, tile)
            return total + self._dot(take(left, indices), take(right, indices))

        def one(bounds: tuple[jax.Array, jax.Array]) -> jax.Array:
            return _as_bits(lax.fori_loop(*bounds, add, zeros).astype(self.dtype))

        return lax.map(one, (tiles.bounds[:-1], tiles.bounds[1:])).view(self.dtype)

    def _across_groups(self, left: jax.Array, right: jax.Array, sizes: jax.Array) -> jax.Array:
        """The kernels' gradient, from several tiles a step, whichever groups they are in."""
        rows, (groups, k, n) = left.shape[0], self.form.shape(left, right, sizes)
        count = tiles_a_step(self.form, rows, groups, k * n, self.is_cpu)
        tiles = Tiles.cut(sizes, rows, tile_height(rows, groups), count)

        def step(index: jax.Array, carry: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, ...]:
            (results, unfinished), some = carry, index * count + lax.iota("int32", count)
            owners, indices = tiles.groups[some], tiles.rows[some]
            products = jax.vmap(self._dot)(take(left, indices), take(right, indices))
            # Each tile gets its group's sum so far. A mask, unlike a product, lets no NaN spread.
            is_same = (owners[:, None] == owners)[..., None, None]
            totals = jnp.where(is_same, products, 0).sum(1, dtype=products.dtype)
            totals += jnp.where(is_same[0], unfinished, 0)
            # Only a group's last tile is written. The others are sent past the end, and dropped.
            is_last = some + 1 == tiles.bounds[owners + 1]
            places = results.at[jnp.where(is_last, owners, groups + some)]
            results = places.set(totals.astype(self.dtype), mode="drop", unique_indices=True)
            return results, jnp.where(is_last[-1], 0, totals[-1])

        zeros = jnp.zeros((groups, k, n), self.dtype)
        start = zeros, jnp.zeros((k, n), self._sum_dtype(left, right))
        return lax.fori_loop(0, (tiles.used + count - 1) // count, step, start)[0]

    def _kernel(self, group: jax.Array, stack: jax.Array) -> jax.Array:
        if not (self.is_cpu and _COPIES_STACKS and stack.dtype == jnp.bfloat16):
            return _entry(stack, group)
        # The barrier keeps the cast in the loop. Before the loop, it would copy the whole stack.
        stack, group = lax.optimization_barrier((stack, group))
        return _entry(_as_bits(stack), group).view(stack.dtype)

    def _operand(self, x: jax.Array) -> jax.Array:
        if self.is_cpu and jnp.issubdtype(x.dtype, jnp.floating) and x.dtype.itemsize < 4:
            return round_to(x, x.dtype)
        return x

    def _sum_dtype(self, left: jax.Array, right: Operand) -> Any:
        arrays = [left, *jax.tree.leaves(right)]
        if all(jnp.issubdtype(x.dtype, jnp.integer) for x in arrays):
            return jnp.dtype("int32")
        return jnp.promote_types(self.dtype, "float32")

    def _dot(self, left: jax.Array, right: jax.Array) -> jax.Array:
        total = self._sum_dtype(left, right)
        return lax.dot_general(left, right, self.form.numbers, self.precision, total)


def decoded(operand: Quantized, dtype: Any) -> jax.Array:
    return operand.dequantize().astype(dtype)


def _entry(array: jax.Array, index: jax.Array) -> jax.Array:
    return lax.dynamic_index_in_dim(array, index, keepdims=False, allow_negative_indices=False)


def _as_bits(x: jax.Array) -> jax.Array:
    """bfloat16 as integers, which a CPU slices and stacks without converting the whole stack."""
    return x.view("uint16") if x.dtype == jnp.bfloat16 else x
