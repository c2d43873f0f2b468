"""Sharding of the parameters and their optimizer state."""

import math
from collections.abc import Sequence
from typing import Any

import jax
from flax import nnx
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import policies
from policies.optimizers.sharding import fitted
from policies.tracing import paths
from zoo.errors import UserError
from zoo.models import Model
from zoo.models.layers import axes_of

# The mesh axis that each logical axis of a parameter is split over. The others are never split.
RULES = {"embed": "fsdp", "heads": "tensor", "mlp": "tensor", "vocabulary": "tensor"}


def state_shardings(
    mesh: Mesh, model: Model, state: policies.PolicyState, offload: str = "none"
) -> tuple[Any, Any]:
    """Shardings for a model's parameters and for its optimizer's state."""
    params = _sharded_shapes(mesh, model)
    inner = policies.state_shardings(state, params, offload=offload)
    return jax.tree.map(lambda p: p.sharding, params), inner


def param_shardings(mesh: Mesh, model: Model) -> Any:
    return jax.tree.map(lambda param: param.sharding, _sharded_shapes(mesh, model))


def _sharded_shapes(mesh: Mesh, model: Model) -> Any:
    """The shapes of a model's parameters, with their shardings."""
    if model.config.heads % mesh.shape["tensor"]:
        raise model.config.error(
            "heads", f"must be a multiple of mesh.tensor={mesh.shape['tensor']}; change either"
        )

    def place(path: Sequence[Any], param: nnx.Variable[Any]) -> Any:
        spec: list[Any] = [RULES.get(axis) for axis in axes_of(param)]
        for axis, length, over in zip(axes_of(param), param.shape, spec, strict=True):
            if over and length % mesh.shape[over]:
                raise UserError(
                    f"mesh.{over}={mesh.shape[over]} doesn't divide the {axis} axis of "
                    f"{paths.name_of(path)}, which is {length} long; change the mesh or the model"
                )
        # A bias has no embed axis, so fsdp splits its last: on hundreds of devices, copies add up.
        last = (*filter(None, spec[-1:]), "fsdp")
        if "fsdp" not in spec and param.shape[-1] % math.prod(map(mesh.shape.get, last)) == 0:
            spec[-1] = last
        # The scales of a `ScaledArray` or a `FrozenArray` may be too few to split.
        whole = NamedSharding(mesh, PartitionSpec(*spec))
        return jax.tree.map(
            lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=fitted(whole, x.shape)),
            param.get_value(),
        )

    return jax.tree.map_with_path(
        place, nnx.state(model, nnx.Param), is_leaf=lambda node: isinstance(node, nnx.Variable)
    )
