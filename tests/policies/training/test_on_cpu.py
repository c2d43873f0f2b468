"""A step's arrangement for a CPU gives the same numbers."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from policies.training import on_cpu
from tests.helpers import equations


def test_matmuls_are_widened_and_stacks_are_bits_and_the_gradient_is_exact(monkeypatch):
    monkeypatch.setattr(on_cpu, "_emulates_bfloat16", lambda: True)
    monkeypatch.setattr(on_cpu, "_COPIED", ("float8", "bfloat16"))

    def loss(weights, x):
        return lax.scan(lambda x, weight: (x @ weight, None), x, weights)[0].sum()

    # With integers this small, no sum is rounded in any order.
    rng = np.random.default_rng(0)
    weights, x = (rng.integers(0, 2, shape).astype(np.float32) for shape in ((3, 3, 3), (2, 3)))
    narrow = weights.astype(jnp.bfloat16), x.astype(jnp.bfloat16)
    traced = jax.jit(on_cpu.arranged_for_cpu(jax.grad(loss))).trace(*narrow)
    found = traced.lower().compile()(*narrow)
    assert found.dtype == jnp.bfloat16 and found.any()
    np.testing.assert_array_equal(found.astype(np.float32), jax.grad(loss)(weights, x))

    eqns = list(equations(traced.jaxpr))
    precisions = {e.params["precision"] for e in eqns if e.primitive.name == "dot_general"}
    assert precisions == {lax.DotAlgorithmPreset.F32_F32_F32}
    scanned = [v.aval for e in eqns if e.primitive.name == "scan" for v in e.invars + e.outvars]
    assert {aval.dtype.name for aval in scanned if aval.ndim == 3} == {"uint16"}


def test_a_widened_matmul_still_reads_rounded_operands(monkeypatch):
    monkeypatch.setattr(on_cpu, "_emulates_bfloat16", lambda: True)
    x = np.random.default_rng(0).normal(size=(64, 64)).astype(jnp.bfloat16)

    def squares(x):
        return jnp.dot(x * x, jnp.eye(64, dtype=x.dtype), preferred_element_type="float32")

    np.testing.assert_array_equal(jax.jit(on_cpu.arranged_for_cpu(squares))(x), np.float32(x * x))
