"""Where block scales lie on a mesh."""

import jax
import jax.numpy as jnp
import optax
import pytest
from flax import nnx
from jax.sharding import AbstractMesh, AxisType, NamedSharding

import policies
from policies.tracing import paths

POLICY = policies.get("collage_8bit")


def scales(tree):
    return [leaf for name, leaf in jax.tree.leaves_with_path(tree) if "scale" in str(name)]


@pytest.mark.parametrize(
    ("shape", "spec", "shard"),
    [
        ((3, 2048, 64), (None, "a", "b"), (3, 4, 32)),
        ((3, 64, 64), (None, "a", "b"), (3, 2, 32)),
        ((3, 64, 64), (None, ("b", "a")), (3, 1, 64)),
        ((16, 64), (None, "a"), (16, 2)),
    ],
)
def test_scales_are_split_over_the_mesh_axes_that_divide_them(shape, spec, shard):
    placed = NamedSharding(AbstractMesh((16, 2), ("a", "b")), jax.P(*spec))
    init = POLICY.wrap(optax.adam(1e-3)).init
    state = jax.eval_shape(init, {"w": jax.ShapeDtypeStruct(shape, "bfloat16")})
    params = {"w": jax.ShapeDtypeStruct(shape, "bfloat16", sharding=placed)}
    found = zip(scales(state), scales(policies.state_shardings(state, params)), strict=True)
    assert [sharding.shard_shape(scale.shape) for scale, sharding in found] == [shard, shard]


@pytest.mark.parametrize("rows", [32, 64])  # one block for two devices, and one each
def test_nnx_annotations_agree_with_state_shardings(rows):
    mesh = jax.make_mesh((2,), ("fsdp",), axis_types=(AxisType.Auto,))
    with jax.set_mesh(mesh), nnx.logical_axis_rules([("embed", "fsdp")]):
        kernel = nnx.Param(jnp.ones((3, rows, 8)), out_sharding=(None, "embed", None))
        model, optimizer = POLICY.prepare(nnx.Dict(kernel=kernel), optax.adam(1e-3))
        annotated = paths.unbox(nnx.get_named_sharding(optimizer.opt_state, mesh))
    state = paths.unbox(optimizer.opt_state)
    expected = policies.state_shardings(state, paths.unbox(nnx.state(model)))
    assert [x.addressable_data(0).shape for x in scales(state)] == [(3, 1, 8)] * 2
    for array, *shardings in zip(*map(jax.tree.leaves, (state, expected, annotated)), strict=True):
        assert all(array.sharding.is_equivalent_to(each, array.ndim) for each in shardings)
