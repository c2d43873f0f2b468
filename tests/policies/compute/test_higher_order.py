"""Forward-mode and second derivatives through 8-bit matmuls, on numbers that those hold exactly."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import policies
from tests.helpers import operand_dtypes, relative_error
from tests.policies.programs import IMAGES

W, X, V = np.full((2, 2), 0.5, "f"), np.ones((1, 2), "f"), np.ones((2, 2), "f")
QUANTIZED = ["collage_int8", "collage_fp8"]


def loss(w):
    return jnp.sum((X @ w) ** 2)


DERIVATIVES = {
    "hessian_product": (lambda f: lambda w: jax.jvp(jax.grad(f), (w,), (V,))[1], 4),
    "jvp": (lambda f: lambda w: jax.jvp(f, (w,), (V,))[1], 8),
    "jacfwd": (jax.jacfwd, 2),
    "penalty": (lambda f: jax.grad(lambda w: jnp.sum(jax.grad(f)(w) ** 2)), 16),
}


@pytest.mark.parametrize("name", QUANTIZED)
@pytest.mark.parametrize("derivative", DERIVATIVES)
def test_derivatives_outside_and_inside_the_policy(name, derivative):
    transform, (take, expected) = policies.get(name).transform, DERIVATIVES[derivative]
    for f in (take(loss), take(transform(loss)), take(jax.jit(transform(loss)))):
        np.testing.assert_array_equal(jax.jit(f)(W), expected)
    np.testing.assert_array_equal(jax.jit(transform(take(loss)))(W), expected)


@pytest.mark.parametrize("name", QUANTIZED)
@pytest.mark.parametrize("derivative", DERIVATIVES)
def test_a_call_that_was_traced_for_a_gradient_alone_refuses_more(name, derivative):
    jitted = jax.jit(policies.get(name).transform(loss))
    jitted.trace(W)
    with pytest.raises(policies.PolicyError, match="take that derivative inside"):
        jax.jit(DERIVATIVES[derivative][0](jitted)).lower(W)


def test_the_value_stays_quantized_in_forward_mode():
    f, w = policies.Policy(fp8=policies.Fp8()).transform(loss), W + 0.02  # e4m3 rounds it to 0.5
    assert jax.jvp(f, (w,), (V,))[0] == loss(W) != loss(w)


@pytest.mark.parametrize("name", QUANTIZED)
def test_a_custom_jvp_may_multiply_a_tangent_by_a_weight(name):
    layer = jax.custom_jvp(jnp.matmul)
    layer.defjvp(lambda p, t: (p[0] @ p[1], 3 * t[0] @ p[1] + p[0] @ t[1]))

    def two_layers(w):
        return layer(X @ w, w).sum()

    found = jax.jit(jax.grad(policies.get(name).transform(two_layers)))(W)
    np.testing.assert_array_equal(found, jax.grad(two_layers)(W))


def test_int8_runs_a_convolution_in_the_compute_dtype():
    rngs, policy = nnx.Rngs(0), policies.get("collage_int8")
    plain = nnx.Sequential(nnx.Conv(3, 4, (2, 2), rngs=rngs), nnx.Linear(4, 2, rngs=rngs))
    model, optimizer = policy.prepare(plain, optax.sgd(0.1))

    def loss_fn(model):
        return jnp.mean(model(IMAGES) ** 2)

    forward = operand_dtypes(jax.make_jaxpr(lambda: loss_fn(model))())
    assert forward == [("bfloat16", "bfloat16"), ("int8", "int8")]
    _, grads = nnx.jit(policy.value_and_grad(loss_fn))(model, optimizer)
    assert relative_error(grads, nnx.grad(loss_fn)(plain)) < 0.03
