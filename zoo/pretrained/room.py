"""Whether a trained model's weights leave a device the room to run it."""

from collections.abc import Mapping
from typing import Any

import jax

from policies.extend import is_published
from zoo.config.run import Run
from zoo.models import weights
from zoo.models.lazy import Lazy
from zoo.runtime import memory, terminal

# Running a model takes this share of a device, or for long rows this many bytes for each token and
# unit of width. Llama 3 8B, compiled in float32 for 65,536 tokens, takes 17.
_LEAST_ROOM, _ACTIVATION_BYTES = 0.2, 20


def size_at(run: Run, itemsize: int) -> int:
    """The bytes of a run's model without adapters, if what wasn't published quantized is wide."""
    held = weights.published_shapes(run.model)
    return sum(_bytes(x) if is_published(x) else x.size * itemsize for x in held.values())


def size_of(found: Mapping[str, Lazy]) -> int:
    return _bytes([weight.like for weight in found.values()])


def _bytes(tree: Any) -> int:
    return sum(array.size * array.dtype.itemsize for array in jax.tree.leaves(tree))


def must_stay_quantized(name: str, run: Run, need: int, tokens: int = 0) -> bool:
    """Whether unquantized weights of `need` bytes are too large for the device. If so, it warns."""
    if fits(need, run, tokens):
        return False
    terminal.warn(
        f"{name} needs {terminal.size(need)} unquantized, which is too much for the device, so it "
        "stays quantized; its export is a better model"
    )
    return True


def fits(size: int, run: Run, tokens: int) -> bool:
    """Whether weights of `size` bytes leave the device room to run the model on `tokens`."""
    if (limit := memory.bytes_per_device(jax.local_devices()[:1])) is None:
        return True
    return size + max(_LEAST_ROOM * limit, _ACTIVATION_BYTES * run.model.width * tokens) <= limit
