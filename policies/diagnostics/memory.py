"""Counts the bytes per parameter that training holds, by role."""

import collections
import dataclasses
import math
from typing import Any

import jax
from flax import nnx

from policies.numerics import is_frozen
from policies.optimizers import moments
from policies.optimizers.state import OptimizerOrState, params_of, state_of
from policies.tracing import ModelOrParams, PyTree, paths, stacks
from policies.training.microbatches import sums_by_layer


@dataclasses.dataclass(frozen=True)
class Memory:
    """What training holds, activations aside.

    Attributes:
      parameters: how many there are, trained or frozen.
      bytes: by role: frozen, weights, low_words, gradients, accumulator, first_moment,
        second_moment and other_state. A role that holds nothing is left out.
      dtypes: the dtypes in each role.
      unrecognised: paths of the optimizer's tensors that aren't known moments, and stay float32.
      frozen: how many of the parameters lie outside an NNX optimizer's `wrt`.
    """

    parameters: int
    bytes: dict[str, int]
    dtypes: dict[str, tuple[str, ...]]
    unrecognised: tuple[str, ...]
    frozen: int = 0

    @property
    def by_role(self) -> dict[str, float]:
        """Bytes per parameter, for each role."""
        return {role: size / self.parameters for role, size in self.bytes.items()}

    @property
    def bytes_per_parameter(self) -> float:
        """Bytes per parameter, over all roles."""
        return sum(self.bytes.values()) / self.parameters


def memory(
    model: ModelOrParams,
    optimizer: OptimizerOrState,
    *,
    microbatches: int = 1,
    gradient_release: bool = False,
) -> Memory:
    """Counts the bytes that training holds, activations aside. The arrays may be abstract.

    With gradient release or a bfloat16 accumulator, only one layer's gradient is counted for each
    stacked parameter: an NNX parameter whose first axis is named `layers`.

    Args:
      model: an NNX model, or a pytree of parameters.
      optimizer: its `Optimizer`, or for a pytree its `PolicyState`.
      microbatches: the step's number of microbatches. More than one adds an accumulator.
      gradient_release: whether the step is made by `policy.release`.

    Returns:
      The `Memory`.

    Examples:
      >>> import jax.numpy as jnp, optax, policies
      >>> params = {"w": jnp.ones(4)}
      >>> state = policies.get("fp32").wrap(optax.adam(1e-3)).init(params)
      >>> policies.memory(params, state).by_role
      {'weights': 4.0, 'gradients': 4.0, 'first_moment': 4.0, 'second_moment': 4.0}
    """
    params, state = params_of(model, optimizer), state_of(optimizer)
    trained, frozen = paths.weights(params), {}
    if isinstance(model, nnx.Module) and isinstance(optimizer, nnx.Optimizer):
        frozen = paths.weights(nnx.state(model, nnx.All(nnx.Param, nnx.Not(optimizer.wrt))))
    roles: dict[str, list[Any]] = collections.defaultdict(list)

    def take(role: str, tree: PyTree) -> None:
        roles[role] += jax.tree.leaves(tree)

    take("frozen", frozen)
    take("weights", trained)
    take("low_words", state.weights)
    by_layer = gradient_release or (microbatches > 1 and sums_by_layer(state.policy))
    stacked = stacks.find(model, list(trained)) if by_layer else {}
    for name, weight in trained.items():
        dtype = state.policy.at(name).gradient_dtype or weight.dtype
        shape = weight.shape[1:] if name in stacked else weight.shape
        take("gradients", jax.ShapeDtypeStruct(shape, dtype))
    if microbatches > 1:
        dtype = state.policy.accumulation_dtype
        take("accumulator", jax.ShapeDtypeStruct((_count(trained),), dtype))
    tensors = {}
    for slot in moments.slots(state.inner):
        if slot.role:
            take(slot.role, slot.leaf)
        elif paths.is_float(slot.leaf) and slot.leaf.shape:
            tensors[paths.name_of(slot.path)] = slot.leaf
    take("other_state", (tensors, state.history))

    held = {role: leaves for role, leaves in roles.items() if leaves}
    dtypes = {role: {x.dtype.name for x in leaves} for role, leaves in held.items()}
    if frozen:
        dtypes["frozen"] = {w.held_as if is_frozen(w) else w.dtype.name for w in frozen.values()}
    return Memory(
        parameters=_count(trained) + _count(frozen),
        bytes={role: sum(map(_bytes, leaves)) for role, leaves in held.items()},
        dtypes={role: tuple(sorted(names)) for role, names in dtypes.items()},
        unrecognised=tuple(tensors),
        frozen=_count(frozen),
    )


def _count(weights: dict[str, Any]) -> int:
    return sum(math.prod(weight.shape) for weight in weights.values())


def _bytes(array: jax.Array) -> int:
    """An array's size in bytes. `nbytes` would count a whole byte for each 4-bit word."""
    return math.ceil(math.prod(array.shape) * jax.dtypes.itemsize_bits(array.dtype) / 8)
