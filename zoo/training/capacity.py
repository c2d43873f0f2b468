"""The memory that a run needs on each device, against what there is."""

import contextlib
import math
import pathlib
import warnings
from collections.abc import Iterator

import jax
import psutil
from jax.sharding import Mesh

from zoo.errors import UserError
from zoo.runtime import hosts, meshes, terminal
from zoo.training.step import Trainer

# A container's limit, under cgroup v2 and v1.
_CGROUP_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")
_SMALLER_STATE = "choose a smaller model or a narrower policy, or shard it with mesh.fsdp"
_SMALLER_STEP = "raise microbatches, set model.remat=full, or lower batch_size or seq_len"


def per_device(mesh: Mesh) -> int | None:
    """The bytes that each of this host's devices can hold; None if that isn't known."""
    devices = mesh.local_devices
    if devices[0].platform == "cpu":
        return _host_bytes() // len(devices)
    return (devices[0].memory_stats() or {}).get("bytes_limit")


def state_bytes(trainer: Trainer) -> int:
    """Each device's part of the weights and the optimizer's state, which any step must hold."""
    return sum(
        math.prod(x.sharding.shard_shape(x.shape)) * jax.dtypes.itemsize_bits(x.dtype) // 8
        for x in trainer.shapes.values()
    )


def step_bytes(step: jax.stages.Compiled, mesh: Mesh) -> int | None:
    """The compiler's figure for each device, with gradients and activations, if it gives one."""
    if (memory := step.memory_analysis()) is None:
        return None
    if mesh.local_devices[0].platform == "cpu":  # its peak leaves the temporaries out
        return int(memory.argument_size_in_bytes + memory.temp_size_in_bytes)
    return int(memory.peak_memory_in_bytes) or None


def check_inputs(trainer: Trainer) -> None:
    """Refuses a state or a batch that can't fit, without compiling. All hosts call it."""
    run, mesh = trainer.run, trainer.mesh
    what = f"the state of {trainer.memory.parameters:,} parameters"
    _require(what, state_bytes(trainer), mesh, _SMALLER_STATE)
    ids = math.prod(meshes.batch_sharding(mesh).shard_shape((run.batch_size, run.seq_len)))
    _require("a batch of token ids", 4 * ids, mesh, "lower batch_size or seq_len")


def check_step(step: jax.stages.Compiled, mesh: Mesh) -> None:
    """Refuses a compiled step that can't fit. All hosts call it."""
    _require("a step", step_bytes(step, mesh) or 0, mesh, f"{_SMALLER_STEP}; or {_SMALLER_STATE}")


@contextlib.contextmanager
def as_user_error() -> Iterator[None]:
    """Gives one line for a shortage that the checks couldn't foresee."""
    try:
        yield
    except (jax.errors.JaxRuntimeError, MemoryError, ValueError) as error:
        text = str(error).strip()
        is_shortage = "RESOURCE_EXHAUSTED" in text or "Out of memory" in text
        if isinstance(error, UserError) or not (is_shortage or isinstance(error, MemoryError)):
            raise
        reason = text.partition("\n")[0][:300] or type(error).__name__
        raise UserError(
            f"the run is out of memory ({reason}); {_SMALLER_STEP}; or {_SMALLER_STATE}"
        ) from error


def _require(what: str, need: int, mesh: Mesh, remedy: str) -> None:
    with hosts.together():
        if (limit := per_device(mesh)) and need > limit:
            raise UserError(
                f"{what} needs {terminal.size(need)} on each device, which has "
                f"{terminal.size(limit)}; {remedy}"
            )


def _host_bytes() -> int:
    """All memory and swap, and not just what is free now: a run that could fit isn't refused."""
    limits = [psutil.virtual_memory().total]
    for path in _CGROUP_LIMITS:
        with contextlib.suppress(OSError, ValueError):  # no such file, or "max"
            limits.append(int(pathlib.Path(path).read_text()))
    with warnings.catch_warnings(action="ignore"):  # about paging counters, which we don't use
        return int(min(limits) + psutil.swap_memory().total)
