"""Orbax's settings for how much of a state the host holds while it saves or restores.

A save goes on in the background, from a copy in the host's memory. A state that is too large for
that is written a few arrays at a time, and the run waits for it.
"""

import math
from collections.abc import Mapping
from typing import Any

import jax
import orbax.checkpoint as ocp

from zoo.models import lazy
from zoo.runtime import memory

# A save in the background holds a copy of the state, and may hold a compressed one too. It is
# allowed for a state of up to this share of the host's memory.
_COPIED_SHARE = 1 / 8
_BATCH_GB = 1  # Any other save takes this much at a time, or one array if that is larger.


def can_copy(shapes: Mapping[str, Any]) -> bool:
    """Whether the host has room to spare for its share of a state."""
    share = sum(map(_size, shapes.values())) / jax.process_count()
    return share <= _COPIED_SHARE * memory.host_bytes()


def checkpointer(copies: bool) -> ocp.AsyncCheckpointer:
    """Unless it `copies`, it takes the arrays in turn, so they must last until it has finished."""
    state = ocp.PyTreeCheckpointHandler()
    if not copies:
        in_turn = ocp.type_handlers.ArrayHandler(callback=_InTurn())
        state = ocp.PyTreeCheckpointHandler(
            save_device_host_concurrent_gb=_BATCH_GB,
            type_handler_registry=ocp.type_handlers.create_type_handler_registry(
                (jax.Array, in_turn)
            ),
        )
    handlers = ocp.handlers.create_default_handler_registry(
        state=state, manifest=ocp.JsonCheckpointHandler()
    )
    return ocp.AsyncCheckpointer(ocp.CompositeCheckpointHandler(handler_registry=handlers))


def by_layer(arrays: dict[str, jax.Array]) -> ocp.args.PyTreeSave:
    """Saves each layer of a stack as a chunk of its own, so that it can be read alone."""
    axes = {key: (0,) if lazy.is_stack(array) else () for key, array in arrays.items()}
    return ocp.args.PyTreeSave(arrays, {key: ocp.SaveArgs(shard_axes=axes[key]) for key in arrays})


def reader(shapes: Mapping[str, Any]) -> ocp.PyTreeCheckpointHandler:
    """It holds about one array on the host at a time. Orbax refuses a limit below any array."""
    largest = max(map(_size, shapes.values()), default=0)
    return ocp.PyTreeCheckpointHandler(restore_concurrent_gb=largest // 10**9 + 1)


class _InTurn(ocp.v1.options.SerializationStatusCallback):
    """Has Orbax leave each array where it is, until those before it have been written."""

    def key_priority(self, _: Any) -> Any:
        return ocp.v1.options.TransferPriority.ASYNCHRONOUS_DEPRIORITIZED


def _size(array: Any) -> int:
    return int(math.prod(array.shape) * array.dtype.itemsize)
