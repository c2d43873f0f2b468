"""The `mesh.*` config keys, and the device mesh that they describe."""

import collections
import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax.experimental import mesh_utils
from jax.sharding import AbstractMesh, AxisType, Mesh, NamedSharding, PartitionSpec

from zoo.errors import UserError
from zoo.runtime.settings import Section

BATCH = ("data", "fsdp")  # the axes that a batch is split over


@dataclasses.dataclass(frozen=True)
class MeshConfig(Section):
    prefix = "mesh."

    data: int = -1  # -1: the devices that the other axes leave
    fsdp: int = 1
    tensor: int = 1

    def check(self) -> None:
        for axis, size in dataclasses.asdict(self).items():
            if size < 1 and size != -1:
                raise self.error(axis, "must be at least 1, or -1 for the remaining devices")
        if dataclasses.astuple(self).count(-1) > 1:
            raise UserError(
                "only one of mesh.data, mesh.fsdp and mesh.tensor may be -1; set the others"
            )


def make_mesh(config: MeshConfig, microbatch: int, devices: Sequence[Any] | None = None) -> Mesh:
    """A mesh of all `devices`. Between slices it splits `data` first, and then `fsdp`."""
    devices = jax.devices() if devices is None else devices
    shape = abstract_mesh(config, microbatch, len(devices))
    slices = collections.Counter(getattr(device, "slice_index", 0) for device in devices)
    if len(slices) == 1:
        grid = _arrange(shape.axis_sizes, devices)
    else:
        across = _across_slices(shape.shape, list(slices.values()))
        within = [size // parts for size, parts in zip(shape.axis_sizes, across, strict=True)]
        grid = mesh_utils.create_hybrid_device_mesh(
            within, across, devices, allow_split_physical_axes=True
        )
    return Mesh(grid, shape.axis_names, axis_types=shape.axis_types)


def abstract_mesh(config: MeshConfig, microbatch: int, devices: int) -> Any:
    """The mesh's shape on this many devices."""
    given = dataclasses.asdict(config)
    rest = devices // abs(math.prod(given.values()))
    sizes = {axis: rest if size == -1 else size for axis, size in given.items()}
    if math.prod(sizes.values()) != devices:
        shape = " x ".join(f"{axis}={size}" for axis, size in given.items())
        raise UserError(f"the mesh {shape} doesn't fit {devices} devices; change mesh.*")
    ways = math.prod(sizes[axis] for axis in BATCH)
    if microbatch % ways:
        raise UserError(
            f"a microbatch of {microbatch} can't be split over {ways} devices; "
            f"make batch_size / microbatches a multiple of {ways}"
        )
    return AbstractMesh(tuple(sizes.values()), tuple(sizes), (AxisType.Auto,) * len(sizes))


def _arrange(shape: Sequence[int], devices: Sequence[Any]) -> Any:
    try:
        return mesh_utils.create_device_mesh(shape, devices, allow_split_physical_axes=True)
    except AssertionError:  # the devices are part of a slice, and don't form a cuboid
        return np.reshape(devices, shape)


def _across_slices(sizes: Mapping[str, int], slices: list[int]) -> tuple[int, int, int]:
    """How many slices each axis spans. `tensor` spans one: the network between them is too slow."""
    if len(set(slices)) > 1:
        raise UserError(f"the mesh takes {slices} devices of its slices; give it whole slices")
    data = math.gcd(sizes["data"], len(slices))
    if sizes["fsdp"] % (len(slices) // data):
        raise UserError(
            f"mesh.data={sizes['data']} x mesh.fsdp={sizes['fsdp']} must be a multiple of the "
            f"{len(slices)} slices, so that mesh.tensor={sizes['tensor']} stays within a slice "
            f"of {slices[0]} devices"
        )
    return data, len(slices) // data, 1


def batch_sharding(mesh: Mesh) -> NamedSharding:
    return NamedSharding(mesh, PartitionSpec(BATCH))


def replicated(mesh: Mesh) -> NamedSharding:
    return NamedSharding(mesh, PartitionSpec())
