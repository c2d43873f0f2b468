"""The memory that a run's step needs on each device, and the largest microbatch that fits."""

import dataclasses
import math
import re
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from zoo.config import Run
from zoo.errors import UserError
from zoo.planning.topology import Topology
from zoo.runtime import meshes
from zoo.training.step import Trainer

_UNITS = {"K": 2**10, "M": 2**20, "G": 2**30, "T": 2**40}


@dataclasses.dataclass(frozen=True)
class Plan:
    """docs/planning.md describes each field. None stands for what wasn't compiled."""

    policy: str
    topology: str
    slices: int
    mesh: dict[str, int]
    parameters: int
    microbatch: int
    bytes_per_device_by_role: dict[str, int]
    capacity_bytes_per_device: int
    peak_bytes_per_device: int | None = None
    fits: bool | None = None
    largest_microbatch: int | None = None
    missing_extra: str | None = None


def make_plan(
    run: Run, topology: Topology, *, find_microbatch: bool = True, kernel: str = "auto"
) -> Plan:
    """Compiles `run`'s step, whose model must be completed, if the compiler is installed."""
    trainer = trainer_on(run, topology, kernel)
    shards = {
        name: jax.ShapeDtypeStruct(x.sharding.shard_shape(x.shape), x.dtype)
        for name, x in trainer.shapes.items()
    }
    plan = Plan(
        policy=run.policy.name,
        topology=topology.name,
        slices=topology.slices,
        mesh=dict(trainer.mesh.shape),
        parameters=trainer.memory.parameters,
        microbatch=run.batch_size // run.microbatches,
        bytes_per_device_by_role=trainer.memory_of(shards).bytes,
        capacity_bytes_per_device=topology.bytes_per_device,
        missing_extra=topology.missing_extra,
    )
    if plan.missing_extra:
        return plan
    fits, peak = _fit(trainer, topology)
    plan = dataclasses.replace(plan, fits=fits, peak_bytes_per_device=peak)
    if not find_microbatch:
        return plan

    def fits_with(size: int) -> bool:
        other = dataclasses.replace(trainer.run, microbatches=run.batch_size // size)
        return _fit(Trainer(other, trainer.mesh, kernel), topology)[0]

    ways = math.prod(plan.mesh[axis] for axis in meshes.BATCH)
    sizes = [size for size in range(ways, run.batch_size + 1, ways) if run.batch_size % size == 0]
    largest = largest_that_fits(sizes, fits_with, {plan.microbatch: fits})
    return dataclasses.replace(plan, largest_microbatch=largest)


def trainer_on(run: Run, topology: Topology, kernel: str = "auto") -> Trainer:
    """A trainer on the topology's first devices, or on an abstract mesh without their compiler."""
    if topology.chip == "h100" and run.model.attention == "auto":
        # cuDNN compiles nothing without a driver. Blockwise attention takes somewhat more memory.
        run = dataclasses.replace(run, model=dataclasses.replace(run.model, attention="blockwise"))
    microbatch, given = run.batch_size // run.microbatches, dataclasses.astuple(run.mesh)
    count = topology.device_count if -1 in given else min(math.prod(given), topology.device_count)
    if topology.missing_extra:
        mesh = meshes.abstract_mesh(run.mesh, microbatch, count)
    else:
        mesh = meshes.make_mesh(run.mesh, microbatch, topology.devices()[:count])
    return Trainer(run, mesh, kernel)


def lower_step(trainer: Trainer) -> jax.stages.Lowered:
    return trainer.step.lower(trainer.shapes, batch_shapes(trainer.run), np.False_)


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


def _fit(trainer: Trainer, topology: Topology) -> tuple[bool, int | None]:
    """Whether the step fits on a device, and its peak in bytes if the compiler gives one."""
    try:
        memory = lower_step(trainer).compile().memory_analysis()
    except jax.errors.JaxRuntimeError as error:
        if "RESOURCE_EXHAUSTED" not in str(error):
            raise
        # A TPU's compiler refuses what doesn't fit, and says how much it would take.
        needed = re.search(r"(?:Used|temporaries \() ?([\d.]+)([KMGT])", str(error))
        return False, needed and round(float(needed[1]) * _UNITS[needed[2]])
    if memory is None:
        raise UserError(f"the compiler for {topology.name} reports no memory; upgrade it")
    peak = memory.peak_memory_in_bytes
    return peak <= topology.bytes_per_device, peak
