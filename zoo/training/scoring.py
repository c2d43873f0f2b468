"""The log-probabilities that a model gives the answers in pairs, for use as DPO's reference."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh
from numpy.typing import NDArray

import policies
from zoo.data import Batch
from zoo.models import placement
from zoo.runtime import compiler, meshes
from zoo.tasks.preference import log_probabilities


class Scorer:
    """Runs the model that `build(arrays)` makes, as an `Evaluator` does."""

    def __init__(self, build: Callable[[Any], Any], policy: policies.Policy, mesh: Mesh) -> None:
        def score(arrays: Any, batch: Batch) -> Any:
            model = build(arrays)
            model.eval()
            return policy.transform(log_probabilities)(model, batch)[0]

        self._mesh = mesh
        self._score = jax.jit(
            placement.on_mesh(score, mesh),
            out_shardings=meshes.replicated(mesh),
            compiler_options=compiler.for_inference(mesh),
        )

    def __call__(self, arrays: Any, batch: Batch) -> NDArray[np.float32]:
        """The batch's `reference`. Every host gets all of it."""
        return np.asarray(self._score(arrays, meshes.placed_batch(self._mesh, batch)))

    def attached(self, arrays: Any, batch: Batch, microbatches: int = 1) -> Batch:
        """`batch` with its `reference`, which is scored in the parts that a step takes."""
        whole = {name: np.asarray(array) for name, array in batch.items()}
        parts = np.array_split(np.arange(len(whole["inputs"])), microbatches)
        sums = [self(arrays, {name: x[rows] for name, x in whole.items()}) for rows in parts]
        return whole | {"reference": np.concatenate(sums)}
