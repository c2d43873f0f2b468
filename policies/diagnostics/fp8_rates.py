"""How much of each fp8 tensor underflows or saturates."""

import collections

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct

from policies.compute.stats import FIGURES, TENSORS, StatsTable
from policies.errors import PolicyError
from policies.optimizers.state import OptimizerOrState, state_of
from policies.tracing import Function, ModelOrParams, PyTree
from policies.training.gradients import Differentiation

_CAPACITY = 2**14


class Fp8Rates(struct.PyTreeNode):
    """Return it from `jit`, then read it on the host."""

    figures: jax.Array
    tensors: tuple[str, ...] = struct.field(pytree_node=False)

    def by_tensor(self) -> dict[str, dict[str, float]]:
        """`maximum`, and `underflow` and `saturation` as shares of the non-zero elements.

        Keys are like `blocks/mlp/up/kernel/3/input`: the matmul, its layer in a scan, the tensor.
        """
        rows = np.asarray(self.figures).tolist()
        return {
            n: dict(zip(FIGURES, row, strict=True))
            for n, row in zip(self.tensors, rows, strict=True)
        }


def fp8_rates(
    loss_fn: Function,
    model: ModelOrParams,
    optimizer: OptimizerOrState,
    *batch: PyTree,
    has_aux: bool = False,
    **kwargs: object,
) -> Fp8Rates:
    """Runs both passes on `batch` and measures each fp8 tensor. It changes nothing."""
    state = state_of(optimizer)
    if not state.policy.recipes:
        raise PolicyError(f"{state.policy.name} has no fp8 matmuls to measure")
    if state.history is None:
        stats = StatsTable(jnp.zeros((_CAPACITY, len(TENSORS), len(FIGURES))), rates=True)
    else:
        stats = StatsTable(state.history.table(), rates=True, made_for=state.history.matmuls)
    (table,) = (
        Differentiation(loss_fn, has_aux, model, optimizer, batch, kwargs, stats).run().figures
    )

    rows, names = sorted(stats.labels), []
    uses: collections.Counter[str] = collections.Counter()
    for label, tensors in (stats.labels[row] for row in rows):
        uses[label] += 1
        matmul = (label or "matmul") + (f"#{uses[label]}" if uses[label] > 1 else "")
        names += [f"{matmul}/{tensor}" for tensor in tensors]
    return Fp8Rates(table[np.array(rows, int)].reshape(-1, len(FIGURES)), tuple(names))
