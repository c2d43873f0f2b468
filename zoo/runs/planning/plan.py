"""The memory that a run's step needs on each device, and the largest microbatch that fits."""

import dataclasses
import math
import re
from collections.abc import Callable
from typing import Any

import jax

from zoo.config import Run
from zoo.errors import UserError
from zoo.runs import capacity, utilization
from zoo.runs.capacity import Need
from zoo.runs.planning.topology import Topology
from zoo.runs.trainer import RunTrainer
from zoo.runtime import memory, meshes
from zoo.training import float16


@dataclasses.dataclass(frozen=True)
class Plan:
    """What `plan --json` prints. None stands for what wasn't compiled.

    Attributes:
      microbatch: the sequences in a microbatch, on all devices together.
      bytes_per_device_by_role: the state, the gradients and any teacher, offloaded or not.
      capacity_bytes_per_device: what a run can use of a device.
      peak_bytes_per_device: the compiler's peak, without what is offloaded.
      largest_microbatch: the largest divisor of `batch_size` that fits; 0 if none does.
      missing_extra: "tpu", "cuda" or "cuda12", if that compiler isn't installed.
      host_bytes_per_device: the pinned host memory that offload takes.
      transfer_bytes_per_step: what crosses between a device and its host, both ways together.
      compute_dtype: the policy's, or the one that training would choose on this chip.
      note: what training would say about that choice.
    """

    policy: str
    topology: str
    slices: int
    mesh: dict[str, int]
    parameters: int
    active_parameters: int
    microbatch: int
    bytes_per_device_by_role: dict[str, int]
    capacity_bytes_per_device: int
    peak_bytes_per_device: int | None = None
    fits: bool | None = None
    largest_microbatch: int | None = None
    missing_extra: str | None = None
    host_bytes_per_device: int = 0
    transfer_bytes_per_step: int = 0
    compute_dtype: str = ""
    note: str = ""


def make_plan(
    run: Run, topology: Topology, *, find_microbatch: bool = True, kernel: str = "auto"
) -> Plan:
    """Compiles `run`'s step, whose model must be completed, if the compiler is installed."""
    trainer = trainer_on(run, topology, kernel)
    state_on_host = capacity.state_bytes(trainer, on_host=True)
    fits, need = (None, None) if topology.missing_extra else _fit(trainer, topology, run)
    saved = need.host_saved if need else 0
    roles = trainer.spec.memory_of(shard_shapes(trainer)).bytes
    plan = Plan(
        policy=run.policy.name,
        topology=topology.name,
        slices=topology.slices,
        mesh=dict(trainer.mesh.shape),
        parameters=trainer.memory.parameters,
        active_parameters=utilization.active_parameters(trainer.spec.fresh),
        microbatch=run.batch_size // run.microbatches,
        bytes_per_device_by_role=roles | capacity.side_bytes(trainer),
        capacity_bytes_per_device=topology.bytes_per_device,
        peak_bytes_per_device=need.device if need else None,
        fits=fits,
        missing_extra=topology.missing_extra,
        host_bytes_per_device=state_on_host + saved,
        transfer_bytes_per_step=crossing_bytes(run, state_on_host, saved),
        compute_dtype=trainer.policy.compute_dtype,
        note=_choice(run, topology).note,
    )
    if fits is None or not find_microbatch:
        return plan

    def fits_with(size: int) -> bool:
        return _fit(trainer.rebuilt(microbatches=run.batch_size // size), topology, run)[0]

    # Gradient release takes only the whole batch.
    sizes = [run.batch_size] if run.gradient_release else microbatch_sizes(trainer)
    largest = largest_that_fits(sizes, fits_with, {plan.microbatch: fits})
    return dataclasses.replace(plan, largest_microbatch=largest)


def trainer_on(run: Run, topology: Topology, kernel: str = "auto") -> RunTrainer:
    """A trainer on the topology's first devices, or on an abstract mesh without their compiler."""
    if topology.card and run.model.attention == "auto":
        # cuDNN compiles nothing without a driver. `cudnn_allowance` makes up the difference.
        run = dataclasses.replace(run, model=dataclasses.replace(run.model, attention="blockwise"))
    run = dataclasses.replace(run, policy=_choice(run, topology).policy)
    microbatch, given = run.batch_size // run.microbatches, dataclasses.astuple(run.mesh)
    count = topology.device_count if -1 in given else min(math.prod(given), topology.device_count)
    if topology.missing_extra:
        mesh = meshes.abstract_mesh(run.mesh, microbatch, count)
    else:
        mesh = meshes.make_mesh(run.mesh, microbatch, topology.devices()[:count])
    return RunTrainer(run, mesh, kernel, may_download=False)


def shard_shapes(trainer: RunTrainer) -> dict[str, jax.ShapeDtypeStruct]:
    """Each device's part of the state."""
    return {
        name: jax.ShapeDtypeStruct(x.sharding.shard_shape(x.shape), x.dtype)
        for name, x in trainer.spec.shapes.items()
    }


def batch_ways(trainer: RunTrainer) -> int:
    return math.prod(trainer.mesh.shape[axis] for axis in meshes.BATCH)


def microbatch_sizes(trainer: RunTrainer) -> list[int]:
    """The sizes that divide the batch and that the mesh divides, rising."""
    batch, ways = trainer.run.batch_size, batch_ways(trainer)
    return [size for size in range(ways, batch + 1, ways) if batch % size == 0]


def crossing_bytes(run: Run, state: int, saved: int) -> int:
    """What crosses to and from the host in a step: the state once, and each microbatch's arrays."""
    return 2 * (state + saved * run.microbatches)


def lower_step(trainer: RunTrainer) -> jax.stages.Lowered:
    mesh, device = trainer.mesh, None
    if trainer.spec.settings.kernel == "pallas" and isinstance(mesh, jax.sharding.Mesh):
        # Mosaic writes a GPU's kernel for the default device, or else for an H100. LLVM would
        # abort the process when it compiled an H100's kernel for an older card.
        device = mesh.devices.flat[0] if mesh.devices.flat[0].platform == "gpu" else None
    with jax.default_device(device):
        return trainer.program.trace(batch_shapes(trainer.run)).lower()


def batch_shapes(run: Run) -> dict[str, Any]:
    """A training batch as `zoo.data` makes it for this model."""
    return run.task.batch_shapes(run.model, run.batch_size, run.seq_len)


def largest_that_fits(sizes: list[int], fits: Callable[[int], bool], known: dict[int, bool]) -> int:
    """The largest of the rising `sizes` that fits, or 0, by bisection from what is `known`.

    The last is the whole batch. It needs no accumulator, so it may fit where less doesn't.
    """
    *parts, whole = sizes
    if known[whole] if whole in known else fits(whole):
        return whole
    best = max((size for size in parts if known.get(size)), default=0)
    too_large = min((size for size in parts if known.get(size) is False), default=whole)
    while untried := [size for size in parts if best < size < too_large]:
        size = untried[len(untried) // 2]
        best, too_large = (size, too_large) if fits(size) else (best, size)
    return best


def _choice(run: Run, topology: Topology) -> float16.Choice:
    if not (run.auto_float16 and topology.card):
        return float16.Choice(run.policy)
    return float16.choose(run.policy, topology.card.capability, run.model.family)


def cudnn_allowance(trainer: RunTrainer) -> int:
    """An estimate of the most bytes that a step takes with cuDNN, beyond blockwise attention's.

    cuDNN's bias, or the second copy of its result on a very long row, is about as large as the
    queries, which are 16 bits wide. We allow half as much again.
    """
    run, model = trainer.run, trainer.run.model
    tokens = run.batch_size // run.microbatches * run.seq_len
    return 3 * tokens * model.heads * model.head_width // trainer.mesh.size


def _fit(trainer: RunTrainer, topology: Topology, asked: Run) -> tuple[bool, Need | None]:
    """Whether the step fits on a device, and what it needs if the compiler says."""
    try:
        need = capacity.step_need(lower_step(trainer).compile(), trainer)
    except jax.errors.JaxRuntimeError as error:
        if "RESOURCE_EXHAUSTED" not in str(error):
            raise
        # A TPU's compiler refuses what doesn't fit, and says how much it would take.
        needed = re.search(r"(?:Used|temporaries \() ?([\d.]+)([KMGT])", str(error))
        return False, needed and Need(memory.in_bytes(needed[1], needed[2]), 0, 0)
    if need is None:
        raise UserError(f"the compiler for {topology.name} reports no memory; upgrade it")
    if asked.model.attention != trainer.run.model.attention:
        need = need._replace(device=need.device + cudnn_allowance(trainer))
    return need.device <= topology.bytes_per_device, need
