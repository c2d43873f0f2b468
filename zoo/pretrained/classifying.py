"""A classifier's probabilities for a stream of records."""

import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import numpy as np
from flax import nnx

from zoo.data import Batch
from zoo.data.readers.records import Record
from zoo.errors import UserError
from zoo.models import decoding, placement, sharding
from zoo.runtime import compiler
from zoo.tasks.base import masks
from zoo.tasks.labels import Layout

_SHORTEST = 64  # tokens in a batch's rows. Longer ones double it, so few lengths are compiled.


class Prediction(NamedTuple):
    scores: list[float]  # each class's probability
    is_cut: bool  # whether the model saw only the start of the text


def classify(
    model: nnx.Module, layout: Layout, records: Iterator[Record], batch_size: int
) -> Iterator[Prediction]:
    """A prediction for each record, in order. It holds one batch at a time."""
    graphdef, state = nnx.split(model)

    def probabilities(state: Any, batch: Batch) -> jax.Array:
        classifier: Any = nnx.merge(graphdef, state)
        return jax.nn.softmax(classifier(batch["inputs"], **masks(batch)).astype(np.float32))

    # On a mesh, attention takes as little memory as in training.
    mesh = sharding.one_device()
    placed = placement.on_mesh(probabilities, mesh)
    compiled = jax.jit(placed, compiler_options=compiler.for_inference(mesh))
    while group := list(itertools.islice(records, batch_size)):
        rows = layout.encode(group)
        longest = max(_SHORTEST, *(len(row.ids) for row in rows))
        length = min(decoding.power_of_two(longest), layout.length)
        batch = layout.batch(rows + rows[:1] * (batch_size - len(rows)), length)
        found = np.asarray(compiled(state, batch))
        for record, row, scores in zip(group, rows, found, strict=False):
            if not np.isfinite(scores).all():
                raise UserError(
                    f"{record.place}: the model's scores aren't finite; "
                    "try --policy=fp32, or an earlier checkpoint"
                )
            yield Prediction(scores.tolist(), row.is_cut)
