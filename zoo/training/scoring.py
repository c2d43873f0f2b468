"""The log-probabilities that a model gives the answers in pairs, for use as DPO's reference."""

import functools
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
from zoo.training.step import arranged


class Scorer:
    """Runs the model that `build(arrays)` makes, rounding as a step or an evaluation would."""

    def __init__(self, build: Callable[[Any], Any], policy: policies.Policy, mesh: Mesh) -> None:
        self._build, self._policy, self._mesh = build, policy, mesh
        self._program = functools.cache(self._jitted)

    def __call__(self, arrays: Any, batch: Batch, *, for_step: bool = False) -> NDArray[np.float32]:
        """The batch's `reference`. Every host gets all of it."""
        placed = meshes.placed_batch(self._mesh, batch)
        return np.asarray(self._program(for_step)(arrays, placed))

    def attached(self, arrays: Any, batch: Batch, microbatches: int) -> Batch:
        """`batch` with its `reference`, which is scored in the parts that a step takes."""
        whole = {name: np.asarray(array) for name, array in batch.items()}
        parts = np.array_split(np.arange(len(whole["inputs"])), microbatches)
        sums = [
            self(arrays, {k: x[rows] for k, x in whole.items()}, for_step=True) for rows in parts
        ]
        return whole | {"reference": np.concatenate(sums)}

    def _jitted(self, for_step: bool) -> Any:
        def score(arrays: Any, batch: Batch) -> jax.Array:
            model = self._build(arrays)
            model.eval()
            sums: jax.Array = self._policy.transform(log_probabilities)(model, batch)[0]
            return sums

        program = arranged(score, self._policy, self._mesh) if for_step else score
        return jax.jit(
            placement.on_mesh(program, self._mesh),
            out_shardings=meshes.replicated(self._mesh),
            compiler_options=compiler.for_inference(self._mesh),
        )
