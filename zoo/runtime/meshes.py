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

from policies.extend import unknown
from zoo.errors import UserError
from zoo.runtime.settings import Section

BATCH = ("data", "fsdp", "expert")  # the axes that a batch is split over
AXES = (*BATCH, "tensor")


@dataclasses.dataclass(frozen=True)
class MeshConfig(Section):
    prefix = "mesh."

    data: int = -1  # -1: the devices that the other axes leave
    fsdp: int = 1
    expert: int = 1
    tensor: int = 1

    def check(self) -> None:
        for axis, size in dataclasses.asdict(self).items():
            if size < 1 and size != -1:
                raise self.error(axis, "must be at least 1, or -1 for the remaining devices")
        if dataclasses.astuple(self).count(-1) > 1:
            first, second, *_ = (axis for axis in AXES if getattr(self, axis) == -1)
            raise UserError(f"only one of mesh.{first} and mesh.{second} may be -1; set the other")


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
    sizes, ways = _sizes(config, devices), batch_ways(config, devices)
    if microbatch % ways:
        raise UserError(
            f"a microbatch of {microbatch} can't be split over {ways} devices; "
            f"make batch_size / microbatches a multiple of {ways}"
        )
    return AbstractMesh(tuple(sizes.values()), tuple(sizes), (AxisType.Auto,) * len(sizes))


def batch_ways(config: MeshConfig, devices: int) -> int:
    """How many parts a batch is split into, on this many devices."""
    return math.prod(_sizes(config, devices)[axis] for axis in BATCH)


def _sizes(config: MeshConfig, devices: int) -> dict[str, int]:
    given = dataclasses.asdict(config)
    rest = devices // math.prod(size for size in given.values() if size != -1)
    sizes = {axis: rest if size == -1 else size for axis, size in given.items()}
    if math.prod(sizes.values()) != devices:
        raise UserError(f"the mesh {described(given)} doesn't fit {devices} devices; change mesh.*")
    return sizes


def shown(sizes: Mapping[str, int]) -> list[str]:
    """The axes to show a user. Most models have no experts, so that axis is shown only if used."""
    return [axis for axis, size in sizes.items() if (axis, size) != ("expert", 1)]


def described(sizes: Mapping[str, int]) -> str:
    return " x ".join(f"{axis}={sizes[axis]}" for axis in shown(sizes))


def _arrange(shape: Sequence[int], devices: Sequence[Any]) -> Any:
    try:
        return mesh_utils.create_device_mesh(shape, devices, allow_split_physical_axes=True)
    except AssertionError:  # The devices are part of a slice, and don't form a cuboid.
        return np.reshape(devices, shape)


def _across_slices(sizes: Mapping[str, int], slices: list[int]) -> tuple[int, ...]:
    """How many slices each axis spans. For `expert` and `tensor` that network is too slow."""
    if len(set(slices)) > 1:
        raise UserError(f"the mesh takes {slices} devices of its slices; give it whole slices")
    data = math.gcd(sizes["data"], len(slices))
    if sizes["fsdp"] % (len(slices) // data):
        raise UserError(
            f"mesh.data={sizes['data']} x mesh.fsdp={sizes['fsdp']} must be a multiple of the "
            f"{len(slices)} slices, so that mesh.expert={sizes['expert']} x "
            f"mesh.tensor={sizes['tensor']} stays within a slice of {slices[0]} devices"
        )
    return data, len(slices) // data, 1, 1


def batch_sharding(mesh: Mesh) -> NamedSharding:
    return NamedSharding(mesh, PartitionSpec(BATCH))


def replicated(mesh: Mesh) -> NamedSharding:
    return NamedSharding(mesh, PartitionSpec())


def as_mesh(mesh: Mesh | Mapping[str, int] | None) -> Mesh:
    """A mesh with all of our axes, from their sizes or from a mesh that has some of them."""
    sizes = mesh.shape if isinstance(mesh, Mesh | AbstractMesh) else mesh or {}
    for name in sizes:
        if name not in AXES:
            raise UserError(unknown("mesh axis", name, AXES))
    if isinstance(mesh, AbstractMesh):
        return mesh
    if not isinstance(mesh, Mesh):
        config = MeshConfig(**{"data": 1 if -1 in sizes.values() else -1, **sizes})
        return make_mesh(config, batch_ways(config, jax.device_count()))
    grid = mesh.devices.transpose([mesh.axis_names.index(name) for name in AXES if name in sizes])
    grid = grid.reshape([sizes.get(name, 1) for name in AXES])
    return Mesh(grid, AXES, axis_types=(AxisType.Auto,) * len(AXES))


def batch_shardings(mesh: Mesh, batch: Any) -> Any:
    """Each array is split along its first axis. One that the devices don't divide is on all."""
    ways = math.prod(mesh.shape[axis] for axis in BATCH)

    def sharding(array: Any) -> NamedSharding:
        divides = np.ndim(array) > 0 and np.shape(array)[0] % ways == 0
        return batch_sharding(mesh) if divides else replicated(mesh)

    return jax.tree.map(sharding, batch)


def placed_batch(mesh: Mesh, batch: Any) -> Any:
    """`batch` on the mesh. A list of numbers counts as an array, and so does a PyTorch tensor."""

    def as_array(path: Any, leaf: Any) -> Any:
        array = leaf if isinstance(leaf, jax.Array) else np.asarray(leaf)
        if not isinstance(array, jax.Array) and array.dtype.kind in "OSU":
            raise UserError(f"batch{jax.tree_util.keystr(path)} isn't an array of numbers")
        return array

    def is_numbers(node: Any) -> bool:
        return isinstance(node, list) and isinstance(next(iter(node), 0), list | int | float)

    # What a `transformers` tokenizer or collator gives is a `UserDict`, which is no pytree.
    batch = dict(batch) if isinstance(batch, collections.UserDict) else batch
    arrays = jax.tree.map_with_path(as_array, batch, is_leaf=is_numbers)
    return jax.device_put(arrays, batch_shardings(mesh, arrays))
