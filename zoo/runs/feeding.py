"""Batches for a mesh. A host reads only the rows that its devices hold."""

import dataclasses
from collections.abc import Iterator

import jax
import numpy as np
from jax.sharding import Mesh

from zoo.config import Run
from zoo.data import Batch, Data
from zoo.data.batches import Numbers
from zoo.runtime import meshes


def train_batches(dataset: Data, run: Run, mesh: Mesh, start: int) -> Iterator[Batch]:
    # A run without labels comes before one with them, which should meet the rows in another order.
    size, seed = run.batch_size, run.seed if run.label_weight else run.seed ^ 1
    return _global(dataset.train_batches(size, seed, start, _rows(mesh, size)), mesh, size)


def eval_batches(dataset: Data, run: Run, mesh: Mesh | None = None) -> Iterator[Batch]:
    """Without a mesh, every host reads all of each batch."""
    size, most = run.batch_size // run.microbatches, run.eval_batches * run.microbatches
    if mesh is None:
        return dataset.eval_batches(size, most)
    return _global(dataset.eval_batches(size, most, _rows(mesh, size)), mesh, size)


def probe_batches(dataset: Data, run: Run, mesh: Mesh | None = None) -> Iterator[Batch]:
    """One batch of training examples to evaluate on, which is always the same."""
    on_train = dataclasses.replace(dataset, held_out=dataset.train)
    return eval_batches(on_train, dataclasses.replace(run, eval_batches=1), mesh)


def batch_shapes(dataset: Data, run: Run) -> Batch:
    """A training batch's shapes and dtypes, from one example."""
    first = np.zeros(1, np.int64)
    return {
        name: jax.ShapeDtypeStruct(
            (run.batch_size, *array.shape[1:]), jax.dtypes.canonicalize_dtype(array.dtype)
        )
        for name, array in dataset.train.batch(first, first, run.seed).items()
    }


def _rows(mesh: Mesh, size: int) -> Numbers:
    """The rows of a batch that this host's devices hold."""
    parts = meshes.batch_sharding(mesh).addressable_devices_indices_map((size,))
    return np.unique([np.arange(size)[index] for index in parts.values()])


def _global(shares: Iterator[Batch], mesh: Mesh, size: int) -> Iterator[Batch]:
    """Makes global arrays from each host's share of the batches."""
    if not mesh.is_multi_process:
        return shares
    placement = meshes.batch_sharding(mesh)

    def join(share: Numbers) -> jax.Array:
        return jax.make_array_from_process_local_data(placement, share, (size, *share.shape[1:]))

    return (jax.tree.map(join, share) for share in shares)
