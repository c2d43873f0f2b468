"""A GPU's lowering of `keep_rows`, exported for CUDA and run on the CPU."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType

import policies
from policies import Fp8, Policy
from policies.compute import layout


def exported_gradient(policy, platform, rows=4):
    gradient = jax.jit(jax.grad(policy.transform(lambda w, x: jnp.sum((x @ w) ** 2))))
    shapes = [jax.ShapeDtypeStruct(shape, "float32") for shape in ((8, 128), (rows, 8))]
    return jax.export.export(gradient, platforms=[platform])(*shapes)


@pytest.mark.parametrize("platform", ["cuda", "tpu", "cpu"])
def test_only_a_gpu_gets_the_gradient_as_words(platform):
    text = exported_gradient(policies.get("bf16").replace(fp8=Fp8()), platform).mlir_module()
    assert ("tensor<4x32xui32>" in text) == (platform == "cuda")


def test_an_fp8_gradient_exports_for_any_batch():
    (rows,), policy = jax.export.symbolic_shape("rows"), Policy(fp8=Fp8())
    w, x = np.full((8, 128), 0.5, "f"), np.ones((3, 8), "f")
    assert np.array_equal(exported_gradient(policy, "cpu", rows).call(w, x), 2 * x.T @ (x @ w))
    assert "x32xui32>" in exported_gradient(policy, "cuda", rows).mlir_module()


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
@pytest.mark.parametrize("spec", [jax.P("x"), jax.P(None, "x")], ids=str)
def test_words_keep_every_byte_on_its_device(axis_type, spec):
    codes = np.arange(256, dtype="uint8").reshape(2, 128)
    with jax.set_mesh(jax.make_mesh((2,), ("x",), (axis_type,))):
        x = jax.device_put(codes.view(jnp.float8_e5m2), spec)
        compiled = jax.jit(layout._through_words).lower(x).compile()
        assert np.asarray(compiled(x)).tobytes() == codes.tobytes()
    assert "all-" not in compiled.as_text()


def test_derivatives_pass_through():
    hessian = jax.hessian(lambda x: jnp.sum(layout.keep_rows(x) ** 3))
    assert hessian(jnp.array([1.5, -2.0])).tolist() == [[9, 0], [0, -12]]
