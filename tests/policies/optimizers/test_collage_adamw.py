import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from ml_dtypes import bfloat16

import policies
from policies import PolicyError
from tests.excess_precision import COMPILERS
from tests.helpers import bits, run_steps

each_variant = pytest.mark.parametrize("variant", ["light", "plus"])


def split(x):
    high = np.float32(x).astype(bfloat16)
    return high, (np.float32(x) - high.astype("f")).astype(bfloat16)


def fast_two_sum(a, b):
    return a + b, b - ((a + b) - a)


def grow(x, y, a):
    total = x + a
    virtual = total - x
    error = (x - (total - virtual)) + (a - virtual)
    return fast_two_sum(total, y + error)


def times(x, scalar):
    return (x.astype("f") * np.float32(scalar)).astype(bfloat16)


def reference(weights, grads, variant, rate, b1=0.9, b2=0.999, eps=1e-8, decay=0.1):
    """The algorithm in NumPy, whose bfloat16 arithmetic rounds every operation."""
    high, low = split(weights)
    m = v = v_low = np.zeros_like(high)
    for step, g in enumerate(grads, 1):
        m = bfloat16(b1) * m + bfloat16(1 - b1) * g
        fresh = bfloat16(1 - b2) * (g * g)
        if variant == "light":
            v = bfloat16(b2) * v + fresh
        else:
            beta, beta_low = split(b2)
            product, error = split(beta.astype("f") * v.astype("f"))
            v, v_low = grow(*fast_two_sum(product, error + (beta * v_low + beta_low * v)), fresh)
        m_hat, v_hat = (times(x, 1 / (1 - np.float32(b) ** step)) for x, b in ((m, b1), (v, b2)))
        update = m_hat / (np.sqrt(v_hat) + bfloat16(eps)) + bfloat16(decay) * high
        high, low = grow(high, low, times(update, -rate))
    return high, low, m, v


@each_variant
@pytest.mark.parametrize("compile", COMPILERS.values(), ids=COMPILERS)
def test_it_matches_numpy(variant, compile):
    rng = np.random.default_rng(0)
    weights = (rng.normal(size=2000) * np.logspace(-6, 0, 2000)).astype("f")
    grads = rng.normal(size=(60, 2000)).astype(bfloat16)
    tx = policies.collage_adamw(1e-3, weight_decay=0.1, variant=variant)
    high, state = run_steps(
        policies.get("bf16"), tx, weights, lambda step, _: jnp.asarray(grads)[step], 60, compile
    )
    expected = reference(weights, grads, variant, 1e-3)
    assert bits((state.inner.mu, state.inner.nu)) == bits(expected[2:])
    # NumPy's and XLA's float32 powers may differ in the last place of a bias correction.
    same = (np.asarray(high) == expected[0]) & (np.asarray(state.inner.low) == expected[1])
    assert same.mean() > 0.95
    merged = expected[0].astype("f") + expected[1].astype("f")
    np.testing.assert_allclose(policies.full_precision(high, state), merged, atol=4e-5)


def test_plus_keeps_a_second_moment_that_decays():
    tx = policies.collage_adamw(1e-4, variant="plus")
    for steps, expected in ((1000, 0.632), (4000, 0.0314)):
        _, state = run_steps(
            policies.get("bf16"), tx, jnp.ones(()), lambda s, _: jnp.bfloat16(s < 1000), steps
        )
        assert float(state.inner.nu) == pytest.approx(expected, rel=0.02)


@each_variant
def test_it_runs_without_a_policy_and_obeys_its_mask(variant):
    tx = policies.collage_adamw(
        1e-3, weight_decay=0.1, mask={"a": True, "b": False}, variant=variant
    )
    params = {"a": jnp.bfloat16(1), "b": jnp.bfloat16(1)}

    def step(_, carry):
        params, state = carry
        updates, state = tx.update(optax.tree.zeros_like(params), state, params)
        return optax.apply_updates(params, updates), state

    params, state = jax.lax.fori_loop(0, 1000, step, (params, tx.init(params)))
    assert float(params["a"]) + float(state.low["a"]) == pytest.approx(0.9048, abs=0.002)
    assert params["b"] == 1


@pytest.mark.parametrize("name", sorted(set(policies.names()) - {"bf16"}))
def test_other_presets_refuse_it(name):
    tx = optax.chain(optax.clip_by_global_norm(1), policies.collage_adamw(1e-3))
    with pytest.raises(PolicyError, match=f"can't run under {name}; use the bf16 preset"):
        policies.get(name).wrap(tx).init(jnp.ones(3))


def test_bad_arguments_are_refused():
    with pytest.raises(PolicyError, match="variant 'heavy'"):
        policies.collage_adamw(1e-3, variant="heavy")
    tx = policies.collage_adamw(1e-3)
    with pytest.raises(PolicyError, match="needs bfloat16 parameters"):
        tx.update(jnp.ones(3), tx.init(jnp.ones(3)), jnp.ones(3))
