"""Sharding of the parameters and their optimizer state."""

from collections.abc import Sequence
from typing import Any

import jax
from flax import nnx
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from policies.extend import fitted, paths
from zoo.errors import UserError
from zoo.models import ModelConfig, placement
from zoo.models.weights import by_name
from zoo.runtime import meshes


def one_device() -> Mesh:
    """A mesh of this host's first device, on which a loaded model lies."""
    return meshes.make_mesh(meshes.MeshConfig(), 1, jax.local_devices()[:1])


def param_shardings(mesh: Mesh, model: nnx.Module) -> Any:
    return jax.tree.map(lambda param: param.sharding, sharded_shapes(mesh, model))


def variable_shardings(mesh: Mesh, model: nnx.Module) -> Any:
    """Shardings like `nnx.state(model)`. A variable that is no parameter is on every device."""
    abstract = nnx.eval_shape(lambda x: x, model)  # A parameter may be a number, with no shape.
    params, everywhere = by_name(param_shardings(mesh, abstract)), meshes.replicated(mesh)
    return jax.tree.map_with_path(
        lambda path, _: params.get(paths.name_of(path), everywhere), nnx.state(model)
    )


def check_experts(mesh: Mesh, model: nnx.Module) -> None:
    """Refuses `mesh.expert` for a model that has no experts."""
    params = (param for _, param in nnx.to_flat_state(nnx.state(model, nnx.Param)))
    if mesh.shape["expert"] > 1 and not any("experts" in axes_of(param) for param in params):
        raise UserError(
            f"mesh.expert={mesh.shape['expert']} shards experts, and the model has none; "
            "use mesh.fsdp"
        )


def sharded_shapes(mesh: Mesh, model: nnx.Module) -> Any:
    """The shapes of a model's parameters, with their shardings."""
    config = getattr(model, "config", None)
    if isinstance(config, ModelConfig) and config.heads % mesh.shape["tensor"]:
        raise config.error(
            "heads", f"must be a multiple of mesh.tensor={mesh.shape['tensor']}; change either"
        )
    if isinstance(config, ModelConfig) and config.experts % mesh.shape["expert"]:
        raise config.error(
            "experts", f"must be a multiple of mesh.expert={mesh.shape['expert']}; change either"
        )
    devices_along = placement.Placement(mesh).devices_along

    def place(path: Sequence[Any], param: nnx.Variable[Any]) -> Any:
        axes = axes_of(param)
        spec = placement.mesh_axes(axes)
        for axis, length, names in zip(axes, param.shape, spec, strict=True):
            if length % devices_along(names):
                sizes = [f"mesh.{n}={mesh.shape[n]}" for n in names if mesh.shape[n] > 1]
                raise UserError(
                    f"{' x '.join(sizes)} doesn't divide the {axis} axis of "
                    f"{paths.name_of(path)}, which is {length} long; change the mesh or the model"
                )
        # A bias has no embed axis, so fsdp splits its last: on hundreds of devices, copies add up.
        if spec and not any("fsdp" in names for names in spec):
            last = (*spec[-1], "fsdp")
            if param.shape[-1] % devices_along(last) == 0:
                spec[-1] = last
        # The scales of a `ScaledArray` or a `FrozenArray` may be too few to split.
        whole = NamedSharding(mesh, PartitionSpec(*(names or None for names in spec)))
        return jax.tree.map(
            lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=fitted(whole, x.shape)),
            param.get_value(),
        )

    return jax.tree.map_with_path(
        place, nnx.state(model, nnx.Param), is_leaf=lambda node: isinstance(node, nnx.Variable)
    )


def axes_of(param: nnx.Variable[Any]) -> Sequence[str | None]:
    """The names of a parameter's axes. A model from outside the zoo may have None for each."""
    return param.get_metadata().get("out_sharding") or (None,) * len(param.shape)
