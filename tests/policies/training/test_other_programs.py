"""`value_and_grad` and its gradients, as the programs around them use them."""

import equinox as eqx
import flax.linen as nn
import flax.serialization
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import policies
from policies import Fp8
from tests.helpers import bits, equations, mostly_slow, operand_dtypes, relative_error
from tests.policies.programs import ROWS, Program, normal

PLUS, SCALIFY = policies.get("collage_plus"), policies.get("collage_scalify")
DELAYED = PLUS.replace(fp8=Fp8(scaling="delayed"))
W = {"w": normal(8, 8, seed=1)}


def power_loss(params, x, power=2):
    return jnp.mean((x @ params["w"]) ** power if power > 1 else x @ params["w"])


def start(policy, weights=W):
    return policy.cast(weights), policy.wrap(optax.sgd(0.1)).init(weights)


def test_jit_finds_arguments_by_name():
    step = PLUS.value_and_grad(power_loss)
    expected = step(*start(PLUS), ROWS, 4)[0]
    jitted = jax.jit(step, static_argnames="power")
    for loss, _ in (
        jitted(*start(PLUS), ROWS, 4),
        jitted(*start(PLUS), ROWS, power=4),
        eqx.filter_jit(step)(*start(PLUS), ROWS, 4),
        jax.jit(PLUS.value_and_grad(lambda *args: power_loss(*args, 4)))(*start(PLUS), ROWS),
    ):
        assert float(loss) == pytest.approx(float(expected), rel=0.02)


@pytest.mark.parametrize("policy", [SCALIFY, policies.get("scalify_fp16")], ids=lambda p: p.name)
def test_scaled_gradients_add_up_under_tree_map(policy):
    small, large = (policy.value_and_grad(power_loss)(*start(policy), k * ROWS)[1] for k in (1, 4))
    total = policies.gradient_tree(jax.tree.map(jnp.add, small, large))
    expected = policies.gradient_tree(small)["w"] + policies.gradient_tree(large)["w"]
    assert relative_error(total, expected) < 0.004


def test_mapping_over_gradients_leaves_delayed_scalings_history_true():
    params, state = start(DELAYED)
    _, grads = DELAYED.value_and_grad(power_loss)(params, state, ROWS)

    def history(fn):
        tx = DELAYED.wrap(optax.sgd(0.1))
        return DELAYED.update(tx, jax.tree.map(fn, grads), state, params)[1].history.values

    plain = history(lambda x: x)
    assert plain.max() == abs(params["w"]).max()
    assert (
        bits(history(lambda x: x / 1024)) == bits(history(lambda x: x.clip(-1, 1))) == bits(plain)
    )
    assert not history(lambda x: x + 1e-3).any()
    assert relative_error(optax.tree.norm(grads), optax.tree.norm(grads.tree)) < 0.01


# A preset for each form that weights and gradients take in the state.
KINDS = ["collage_scalify", "fp32", "mixed_fp16", "collage_6byte"]


@pytest.mark.parametrize("name", mostly_slow(KINDS, "collage_scalify"))
def test_linens_train_state(name):
    policy, module = policies.get(name), nn.Dense(2)

    class WithCount(policies.TrainState):
        seen: int

    weights = module.init(jax.random.key(0), ROWS)["params"]
    tx = policy.wrap(optax.adam(0.02))
    state = WithCount.create(apply_fn=module.apply, params=weights, tx=tx, seen=0)

    def loss_fn(params):
        return jnp.mean((state.apply_fn({"params": params}, ROWS) - 1) ** 2)

    @jax.jit
    def step(state):
        loss, grads = policy.value_and_grad(loss_fn)(state.params, state.opt_state)
        return state.apply_gradients(grads=grads, seen=state.seen + 4), loss

    later, first = step(state)
    for _ in range(39):
        later, _ = step(later)
    assert loss_fn(later.params) < first / 10 and (later.step, later.seen) == (40, 160)
    restored = flax.serialization.from_bytes(state, flax.serialization.to_bytes(later))
    assert bits(restored) == bits(later)


def test_other_methods_read_a_scaled_weight_as_an_array():
    model = SCALIFY.apply(Program(None, w=nnx.Param(W["w"])))
    for expression in (
        lambda w: ROWS @ w,
        lambda w: w @ ROWS.T,
        lambda w: np.asarray(ROWS) @ w[...],
        lambda w: 2 * w.T - w / 3 + w.reshape(8, 8).sum() + (-w) ** 2,
        lambda w: w + w,
        lambda w: jnp.dot(ROWS, w[...]),
    ):
        assert relative_error(expression(model.w), expression(W["w"])) < 2e-3


def test_ragged_matmuls_with_a_batch_axis_run_in_fp8_in_both_passes():
    policy, sizes = PLUS.replace(fp8=Fp8()), jnp.array([20, 0, 9])
    weights = {"experts": normal(3, 16, 8), "tokens": normal(32, 16, seed=1)}

    def loss_fn(params, sizes):
        operands = params["tokens"][None], params["experts"][None], sizes[None]
        (y,) = jax.vmap(jax.lax.ragged_dot)(*operands)
        return jnp.mean(jnp.sin(y / 4)), y

    step = policy.value_and_grad(loss_fn, has_aux=True)
    jaxpr = jax.make_jaxpr(step)(*start(policy, weights), sizes)
    value, gradient = "float8_e4m3fn", "float8_e5m2"
    found = [dtypes[:2] for dtypes in operand_dtypes(jaxpr, ["ragged_dot_general"])]
    assert found == [(value, value), (gradient, value), (value, gradient)]
    (_, y), grads = jax.jit(step)(*start(policy, weights), sizes)
    grads, (expected, expected_y) = (
        policies.gradient_tree(grads),
        jax.grad(loss_fn, has_aux=True)(weights, sizes),
    )
    assert relative_error(y, expected_y) < 0.06
    assert all(relative_error(grads[name], expected[name]) < 0.12 for name in weights)
    assert not jnp.any(grads["experts"][1]) and not jnp.any(y[29:])


@pytest.mark.parametrize("scaling", ["current", "delayed", "propagate"])
def test_backward_fp8_matmuls_ask_for_full_accumulation(scaling):
    policy = PLUS.replace(fp8=Fp8(scaling=scaling))
    jaxpr = jax.make_jaxpr(policy.value_and_grad(power_loss))(*start(policy), ROWS)
    forward, *backward = (
        e.params["precision"] for e in equations(jaxpr) if "precision" in e.params
    )
    assert forward is None and set(backward) == {(jax.lax.Precision.HIGHEST,) * 2}
