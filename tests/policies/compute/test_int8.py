"""int8 matmuls. `test_fp8.py` has what they share with the other recipes."""

import collections

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import policies
from policies import Fp8, Policy, PolicyError
from tests.excess_precision import COMPILERS
from tests.helpers import bits, relative_error
from tests.policies import models

INT8 = Policy(fp8=Fp8(scaling="int8"))
X, W, G = np.random.default_rng(0).normal(size=(3, 64, 64)).astype("f")


def rounded(x, axis):
    scale = np.abs(x).max(axis, keepdims=True) / 127
    return np.round(x / scale) * scale


def both_passes(w, x, g):
    result, pull = jax.vjp(INT8.transform(lambda w, x: x @ w), w, x)
    return result, *pull(g)


@pytest.mark.parametrize("compiler", COMPILERS)
def test_the_result_and_the_weights_gradient_match_numpy(compiler):
    result, of_weight, of_input = COMPILERS[compiler](both_passes)(W, X, G)
    assert relative_error(result, rounded(X, 1) @ rounded(W, 0)) < 1e-6
    assert relative_error(of_weight, rounded(X, 1).T @ G) < 1e-6
    assert 0.003 < relative_error(of_input, G @ rounded(W, 0).T) < 0.012


def test_a_gradient_far_under_one_code_survives_on_average():
    def of_input(largest):
        g = jnp.full((1, 64), 1e-3).at[0, 0].set(largest)  # an eighth of a code
        return both_passes(jnp.eye(64), X[:1], g)[2][0, 1:]

    draws = jax.jit(jax.vmap(of_input))(jnp.linspace(1, 1.01, 4096))
    np.testing.assert_allclose(draws.mean(0), 1e-3, rtol=0.2)
    assert draws.mean() == pytest.approx(1e-3, rel=0.02)


@pytest.mark.parametrize("shape", [(2**18, 1), (1, 2**18)])
def test_the_longest_sums_do_not_overflow(shape):
    ones = jnp.ones(shape), jnp.ones((1, shape[0])), jnp.ones((1, shape[1]))
    result, _, of_input = jax.jit(both_passes)(*ones)
    np.testing.assert_allclose(result, shape[0], rtol=1e-5)
    np.testing.assert_allclose(of_input, shape[1], rtol=1e-3)


def test_a_sum_that_is_longer_still_is_refused():
    row = jax.ShapeDtypeStruct((2**25,), "f")
    with pytest.raises(PolicyError, match="33,554,432 int8 products could overflow"):
        jax.eval_shape(INT8.transform(jnp.dot), row, row)


@pytest.mark.parametrize("where", range(3))
def test_a_value_that_is_not_finite_reaches_a_gradient(where):
    arrays = [W.copy(), X.copy(), G.copy()]
    arrays[where][3, 5] = np.inf
    result, of_weight, of_input = jax.jit(both_passes)(*arrays)
    assert np.isfinite(result).all() == (where == 2)
    assert np.isfinite(of_input).all() == (where == 1)
    assert np.isfinite(of_weight).all() == (where == 0)


def test_a_mesh_draws_the_same_bits():
    mesh = jax.make_mesh((2,), ("d",), (jax.sharding.AxisType.Auto,))
    g = jax.device_put(G, jax.NamedSharding(mesh, jax.P(None, "d")))
    assert bits(jax.jit(both_passes)(W, X, g)[2]) == bits(jax.jit(both_passes)(W, X, G)[2])


@pytest.mark.slow
def test_the_preset_takes_two_of_a_layers_three_matmuls():
    policy = policies.get("collage_int8").replace(overrides={"embed": {"fp8": None}})
    model, optimizer = nnx.eval_shape(lambda: policy.prepare(models.Transformer(), optax.sgd(1)))
    report = policies.report(models.token_loss, model, optimizer, models.TOKENS)
    found = collections.defaultdict(list)
    for m in report.matmuls:
        found[m.path].append((m.direction, *m.operands, m.result))
    assert sorted(found["mix"]) == [
        ("backward", "bfloat16", "bfloat16", "bfloat16"),
        ("backward", "int8", "int8", "int32"),
        ("forward", "int8", "int8", "int32"),
    ]
    assert "int8" not in str(found["embed/embedding"])
