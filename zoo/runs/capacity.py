"""The memory that a run needs on each device, against what there is."""

import contextlib
import math
import socket
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
from jax.sharding import Mesh

from policies.extend import host
from zoo import data
from zoo.errors import UserError
from zoo.runs import feeding
from zoo.runs.trainer import RunTrainer
from zoo.runtime import gpu_memory, hosts, memory, meshes, terminal

_SMALLER_STATE = "choose a smaller model or a narrower policy, or shard it with mesh.fsdp"
_SMALLER_STEP = "raise microbatches, set model.remat=full, or lower batch_size or seq_len"
_FIT = "`python -m zoo plan --fit`, with this config and your --topology, finds settings that fit"


class Need(NamedTuple):
    """The compiler's figures for a step, in bytes for each device."""

    device: int
    host_state: int  # this and the next are in pinned host memory
    host_saved: int

    @classmethod
    def from_analysis(cls, sizes: Any) -> "Need":
        """From an accelerator's `memory_analysis()`, whose peak counts what lies on the host."""
        state, saved = sizes.host_argument_size_in_bytes, sizes.host_temp_size_in_bytes
        if not state + saved:
            return cls(sizes.peak_memory_in_bytes, 0, 0)
        # A TPU may report no temporaries, so the peak is used too.
        held = sizes.argument_size_in_bytes + sizes.temp_size_in_bytes
        held += sizes.output_size_in_bytes - sizes.alias_size_in_bytes
        return cls(max(held, sizes.peak_memory_in_bytes - state - saved), state, saved)

    def check_offloaded(self, offload: str) -> None:
        """Refuses a step whose compiler took `offload` and ignored it."""
        asked = host.Offload.named(offload)
        if (asked.optimizer and not self.host_state) or (asked.activations and not self.host_saved):
            raise UserError(
                f"offload={offload} has no effect, since this chip's compiler kept the arrays on "
                "the device, as it may with a single layer; upgrade JAX, or set offload=none"
            )


def per_device(mesh: Mesh) -> int | None:
    """The bytes that each of this host's devices can hold; None if that isn't known."""
    return memory.bytes_per_device(mesh.local_devices)


def state_bytes(trainer: RunTrainer, on_host: bool = False) -> int:
    """Each device's part of the weights and the optimizer's state: in its own memory, or not.

    A teacher counts too.
    """
    shapes = trainer.spec.shapes.values()
    held = (x for x in shapes if (x.sharding.memory_kind == host.KIND) == on_host)
    own = sum(shard_bytes(x, x.sharding) for x in held)
    return own if on_host else own + sum(side_bytes(trainer).values())


def side_bytes(trainer: RunTrainer) -> dict[str, int]:
    """Each device's part of each side model, such as a teacher."""
    objective = trainer.objective
    sizes = jax.tree.map(shard_bytes, objective.side_shapes, objective.side_shardings)
    return {name: sum(jax.tree.leaves(each)) for name, each in sizes.items()}


def shard_bytes(like: jax.ShapeDtypeStruct, sharding: jax.sharding.Sharding) -> int:
    return math.prod(sharding.shard_shape(like.shape)) * jax.dtypes.itemsize_bits(like.dtype) // 8


def step_need(step: jax.stages.Compiled, trainer: RunTrainer) -> Need | None:
    """The compiler's figures, with gradients and activations, if it gives any."""
    if (sizes := step.memory_analysis()) is None:
        return None
    if _is_cpu(trainer.mesh):  # its peak leaves the temporaries out, and it has one kind of memory
        return Need(sizes.argument_size_in_bytes + sizes.temp_size_in_bytes, 0, 0)
    if not sizes.peak_memory_in_bytes:
        return None
    need = Need.from_analysis(sizes)
    need.check_offloaded(trainer.run.offload)
    return need


def offload_note(trainer: RunTrainer, need: Need | None) -> str:
    """What to tell the user about a run's offload."""
    if _is_cpu(trainer.mesh):
        return f"warning: {host.SAME_MEMORY}"
    size = need.host_state + need.host_saved if need else state_bytes(trainer, on_host=True)
    return f"Offloaded: {terminal.size(size)} of pinned host memory for each device"


def check_inputs(trainer: RunTrainer) -> None:
    """Refuses a state or a batch that can't fit, without compiling. All hosts call it."""
    run, mesh = trainer.run, trainer.mesh
    what = f"the state of {trainer.memory.parameters:,} parameters"
    if run.teacher:
        what += f", with {terminal.size(side_bytes(trainer)['teacher'])} for the teacher,"
    _require(what, state_bytes(trainer), mesh, f"{_SMALLER_STATE}; {_FIT}")
    _require_on_host(state_bytes(trainer, on_host=True), mesh)
    ids = math.prod(meshes.batch_sharding(mesh).shard_shape((run.batch_size, run.seq_len)))
    _require("a batch of token ids", 4 * ids, mesh, "lower batch_size or seq_len")


def checked_need(trainer: RunTrainer, dataset: data.Data) -> Need | None:
    """Compiles the step, if that hasn't been done. Refuses one that can't fit."""
    run, batch = trainer.run, feeding.batch_shapes(dataset, trainer.run)
    if run.is_dpo:  # Before the imitation, the pairs have no reference yet.
        batch = run.task.batch_shapes(run.model, run.batch_size, run.seq_len) | batch
    step = trainer.program.compile(batch)
    if need := step_need(step, trainer):
        check_step(need, trainer.mesh)
    return need


def check_step(need: Need, mesh: Mesh) -> None:
    """Refuses a compiled step that can't fit. All hosts call it."""
    _require("a step", need.device, mesh, f"{_SMALLER_STEP}; or {_SMALLER_STATE}; {_FIT}")
    _require_on_host(need.host_state + need.host_saved, mesh)


@contextlib.contextmanager
def as_user_error() -> Iterator[None]:
    """Gives one line for a shortage that the checks couldn't foresee."""
    with memory.as_user_error("the run", f"{_SMALLER_STEP}; or {_SMALLER_STATE}; {_FIT}"):
        yield


def _require(what: str, need: int, mesh: Mesh, remedy: str) -> None:
    with hosts.together():
        if (limit := per_device(mesh)) and need > limit:
            raise UserError(
                f"{what} needs {terminal.size(need)} on each device, which has "
                f"{terminal.size(limit)}; {remedy}"
            )


def _require_on_host(for_each_device: int, mesh: Mesh) -> None:
    if not for_each_device:
        return
    # Several of a run's processes may share a host, as under Slurm with one for each GPU.
    name = socket.gethostname()
    everyone = hosts.gather([name, len(mesh.local_devices), memory.resident_bytes()])
    here = [(devices, resident) for other, devices, resident in everyone if other == name]
    devices, resident = map(sum, zip(*here, strict=True))
    # A CPU pins nothing, so it may use swap.
    limit = memory.host_bytes() if _is_cpu(mesh) else memory.pinnable_bytes(resident)
    most = gpu_memory.pinned_limit() if mesh.devices.flat[0].platform == "gpu" else None
    with hosts.together():
        if (need := for_each_device * devices) > limit:
            raise UserError(
                f"offload needs {terminal.size(need)} on this host, which can spare "
                f"{terminal.size(limit)}; close other programs, offload less, or "
                f"{_SMALLER_STATE}; {_FIT}, and takes --host_memory"
            )
        if most is not None and for_each_device > most:
            raise UserError(
                f"offload needs {terminal.size(for_each_device)} for each GPU, and "
                f"{gpu_memory.PINNED_LIMIT} allows {terminal.size(most)}; raise it"
            )


def _is_cpu(mesh: Mesh) -> bool:
    return bool(mesh.devices.flat[0].platform == "cpu")
