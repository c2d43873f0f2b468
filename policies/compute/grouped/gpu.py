"""The three products on a Hopper or a Blackwell GPU, through Mosaic GPU.

XLA first gathers the rows into tiles that are padded with zeros, so the kernels need no masks.

JAX's own `ragged_dot_mgpu` cuts its tiles at multiples of their height, and always runs the most
that any sizes could need. With 128 rows a group, it does 1.5 times the arithmetic where these do
1.25, and it spends as much on rows that are in no group as on the others.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from policies.compute.grouped.forms import Form
from policies.compute.grouped.tiles import Tiles, take

_DEPTH = 64  # how many terms of a sum one step adds
_STAGES = 4  # With more steps in flight, two blocks of 64 rows wouldn't share a processor.


class _Factor(NamedTuple):
    """One side of a block's sum.

    Attributes:
      matrix: a reference to it in global memory.
      axis: the axis that is summed over.
      block: which block of the other axis to take.
    """

    matrix: Any
    axis: int
    block: jax.Array

    def spec(self, length: int, first: Any) -> Any:
        """Its pieces for the steps from `first` on, each `length` long on the other axis."""

        def ordered(summed: Any, other: Any) -> tuple[Any, Any]:
            return (other, summed) if self.axis else (summed, other)

        # A matmul may still read its operands as the next step starts, so they are released later.
        return plgpu.BlockSpec(
            ordered(_DEPTH, length), lambda step: ordered(first + step, self.block), delay_release=1
        )


def multiply(
    form: Form,
    left: jax.Array,
    right: jax.Array,
    sizes: jax.Array,
    *,
    dtype: Any,
    height: int,
    is_blackwell: bool,
    interpret: Any = None,
) -> jax.Array:
    """`height` and the kernels' two lengths must be multiples of 64."""
    tiles, shape = Tiles.cut(sizes, len(left), height), form.shape(left, right, sizes)

    def tiled(rows: jax.Array) -> jax.Array:
        return take(rows, tiles.rows.ravel())

    def run(kernel: Callable[..., None], result: Any, block: Any, *operands: jax.Array) -> Any:
        counts = (result[0], result[1] // block[0], result[2] // block[1])
        scratch: list[Any] = [plgpu.SMEM(block, dtype)]
        if is_blackwell:
            done = plgpu.Barrier(num_barriers=_STAGES, orders_tensor_core=True)
            scratch += [plgpu.TMEM(block, jnp.float32), done]
        return plgpu.kernel(
            lambda *refs: kernel(_position(counts), *refs),
            out_type=jax.ShapeDtypeStruct(result, dtype),
            scratch_types=scratch,
            grid=(math.prod(counts),),
            grid_names=("block",),
            interpret=interpret,
            compiler_params=plgpu.CompilerParams(
                lowering_semantics=plgpu.LoweringSemantics.Warpgroup
            ),
        )(*operands)

    if form is Form.KERNELS:
        block = _block_length(shape[1]), _block_length(shape[2])
        steps = tiles.bounds * (height // _DEPTH)
        return run(_sum_over_tiles, shape, block, steps, tiled(left), tiled(right))
    kernel = functools.partial(_tile_by_kernel, form.contracted[1])
    result, block = (*tiles.rows.shape, shape[1]), (height, _block_length(shape[1]))
    return tiles.untiled(run(kernel, result, block, tiles.bounds, tiles.groups, tiled(left), right))


def _tile_by_kernel(axis: int, position: Sequence[jax.Array], *refs: Any) -> None:
    """One block of one tile's result. A tile that isn't in use is neither computed nor written."""
    (tile, _, column), (bounds, groups, rows, kernels, results, *scratch) = position, refs

    @pl.when(tile < bounds[kernels.shape[0]])
    def compute() -> None:
        factors = _Factor(rows, 1, tile), _Factor(kernels.at[groups[tile]], axis, column)
        total = _sum(*factors, 0, rows.shape[1] // _DEPTH, scratch)
        _store(total, scratch[0], results, position)


def _sum_over_tiles(position: Sequence[jax.Array], *refs: Any) -> None:
    """One block of one kernel's gradient."""
    (group, row, column), (steps, rows, gradients, results, *scratch) = position, refs
    first, end = steps[group], steps[group + 1]

    @pl.when(end > first)
    def compute() -> None:
        factors = _Factor(rows, 0, row), _Factor(gradients, 0, column)
        _store(_sum(*factors, first, end - first, scratch), scratch[0], results, position)

    @pl.when(end == first)
    def clear() -> None:
        _store(jnp.zeros(scratch[0].shape, jnp.float32), scratch[0], results, position)


def _sum(left: _Factor, right: _Factor, first: Any, steps: Any, scratch: Sequence[Any]) -> Any:
    """A block of the product in float32, over `steps` pieces of the summed axis from `first`."""
    staged, *on_blackwell = scratch

    def each_step(add: Callable[[jax.Array, Any, Any], None]) -> None:
        def step(index: Sequence[jax.Array], a: Any, b: Any) -> None:
            a = a if left.axis else a.transpose((1, 0))
            add(index[0], a, b.transpose((1, 0)) if right.axis else b)

        specs = [left.spec(staged.shape[0], first), right.spec(staged.shape[1], first)]
        loop = plgpu.emit_pipeline(
            step, grid=(steps,), in_specs=specs, max_concurrent_steps=_STAGES
        )
        loop(left.matrix, right.matrix)

    def in_registers(total: Any) -> Any:
        def add(_: jax.Array, a: Any, b: Any) -> None:
            plgpu.wgmma(total, a, b)
            plgpu.wgmma_wait(1)

        each_step(add)
        return total[...]

    def in_tensor_memory(total: Any, done: Any) -> Any:
        def add(step: jax.Array, a: Any, b: Any) -> None:
            # One warp starts the matmuls, and a warp that missed two arrivals at one barrier would
            # wait for ever. So each stage has its own: all warps meet before a stage is refilled.
            own = done.at[lax.rem(step, _STAGES)]
            plgpu.tcgen05_mma(total, a, b, own, accumulate=step > 0)
            plgpu.barrier_wait(own)

        each_step(add)
        loaded = plgpu.async_load_tmem(total)
        plgpu.wait_load_tmem()
        return loaded

    if on_blackwell:
        return in_tensor_memory(*on_blackwell)
    return pl.run_scoped(in_registers, plgpu.ACC(staged.shape))


def _store(total: jax.Array, staged: Any, results: Any, position: Sequence[jax.Array]) -> None:
    """Writes a block of the results, by way of shared memory."""
    (outer, row, column), (height, width) = position, staged.shape
    staged[...] = total.astype(staged.dtype)
    plgpu.commit_smem()
    place = results.at[outer, pl.ds(row * height, height), pl.ds(column * width, width)]
    plgpu.copy_smem_to_gmem(staged, place)
    plgpu.wait_smem_to_gmem(0)


def _position(counts: tuple[int, int, int]) -> tuple[jax.Array, jax.Array, jax.Array]:
    """This block's three indices. Neighbours share the first, so their operands stay in cache."""
    index = lax.axis_index("block")
    rest, column = lax.div(index, counts[2]), lax.rem(index, counts[2])
    return lax.div(rest, counts[1]), lax.rem(rest, counts[1]), column


def _block_length(length: int) -> int:
    return 64 if length % 128 else 128
