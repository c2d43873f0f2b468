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
    """What `fp8_rates` measured. Return it from `jit`, then call `by_tensor` on the host.

    Attributes:
      figures: a row for each tensor, with its maximum, underflow and saturation.
      tensors: the name of each row.
    """

    figures: jax.Array
    tensors: tuple[str, ...] = struct.field(pytree_node=False)

    def by_tensor(self) -> dict[str, dict[str, float]]:
        """Each tensor's `maximum`, and the `underflow` and `saturation` of its non-zero elements.

        The last two are shares from 0 to 1. Keys are like `blocks/mlp/up/kernel/3/input`: the
        matmul, its layer in a scan, and the tensor.
        """
        rows = [dict(zip(FIGURES, row, strict=True)) for row in np.asarray(self.figures).tolist()]
        return dict(zip(self.tensors, rows, strict=True))


def fp8_rates(
    loss_fn: Function,
    model: ModelOrParams,
    optimizer: OptimizerOrState,
    *batch: PyTree,
    has_aux: bool = False,
    **kwargs: object,
) -> Fp8Rates:
    """Runs the forward and backward passes, and measures each fp8 tensor. It changes nothing.

    Args:
      loss_fn: as for `policy.value_and_grad`.
      model: an NNX model, or a pytree of parameters.
      optimizer: its `Optimizer` or `PolicyState`, from a policy with fp8 matmuls.
      *batch: the other arguments of `loss_fn`.
      has_aux: whether `loss_fn` returns `(loss, aux)`.
      **kwargs: the keyword arguments of `loss_fn`.

    Returns:
      The `Fp8Rates` of both operands and the gradient of each fp8 matmul.

    Examples:
      >>> import jax.numpy as jnp, optax, policies
      >>> params, x = {"w": jnp.ones((2, 2))}, jnp.array([[1.0, 1e-9]])
      >>> state = policies.Policy(fp8=policies.Fp8()).wrap(optax.sgd(0.1)).init(params)
      >>> rates = policies.fp8_rates(lambda p, x: jnp.sum(x @ p["w"]), params, state, x)
      >>> rates.by_tensor()["w/input"]["underflow"]
      0.5
    """
    state = state_of(optimizer)
    if not state.policy.recipes:
        raise PolicyError(f"{state.policy.name} has no fp8 matmuls to measure")
    if state.history is None:
        stats = StatsTable(jnp.zeros((_CAPACITY, len(TENSORS), len(FIGURES))), rates=True)
    else:
        stats = StatsTable(state.history.table(), rates=True, made_for=state.history.matmuls)
    passes = Differentiation(loss_fn, has_aux, model, optimizer, batch, kwargs, stats).run()
    (table,) = passes.figures

    rows, names = sorted(stats.labels), []
    uses: collections.Counter[str] = collections.Counter()
    for label, tensors in (stats.labels[row] for row in rows):
        uses[label] += 1
        matmul = (label or "matmul") + (f"#{uses[label]}" if uses[label] > 1 else "")
        names += [f"{matmul}/{tensor}" for tensor in tensors]
    return Fp8Rates(table[np.array(rows, int)].reshape(-1, len(FIGURES)), tuple(names))
