import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import policies
from policies import PolicyError
from policies.optimizers import loss_scale
from tests.helpers import bits, relative_error

PLUS = policies.get("collage_plus")


def start(policy, params, tx=None):
    tx = policy.wrap(tx or optax.sgd(1.0))
    return tx, policy.cast(params), tx.init(params)


@pytest.mark.parametrize(
    ("mask", "expected"), [([[1, 0, 0], [1, 1, 1]], 1.75), ([[0, 0, 0], [1, 1, 1]], 1.0)]
)
def test_microbatches_are_weighted_by_their_tokens(mask, expected):
    def loss_fn(weight, losses, mask):
        return jnp.sum(weight * losses * mask) / mask.sum()

    _, weight, state = start(PLUS, jnp.ones(()))
    step = PLUS.value_and_grad(loss_fn, microbatches=2, weight_fn=lambda _, mask: mask.sum())
    assert (
        step(weight, state, jnp.array([[4.0] * 3, [1.0] * 3]), jnp.array(mask)) == (expected,) * 2
    )


def test_1024_microbatches_are_as_accurate_as_one():
    x = np.random.default_rng(0).normal(1, 1, (1024, 16)).astype("f")
    _, weight, state = start(PLUS, jnp.ones(16))
    step = PLUS.value_and_grad(lambda w, x: jnp.mean(x @ w), microbatches=1024)
    assert relative_error(step(weight, state, x)[1], x.mean(0)) < 2e-4
    assert policies.memory(weight, state, microbatches=1024).by_role["accumulator"] == 4


def test_keys_are_split_and_keywords_go_whole():
    def loss_fn(w, x, key, *, table):
        return jnp.mean(w * x) * table.sum(), jax.random.uniform(key)

    _, weight, state = start(PLUS, jnp.ones(()))
    step = PLUS.value_and_grad(loss_fn, has_aux=True, microbatches=2)
    (loss, draws), _ = step(weight, state, jnp.ones(4), jax.random.key(0), table=jnp.ones(3))
    assert loss == 3 and draws[0] != draws[1]


@pytest.mark.parametrize("microbatches", [1, 2])
def test_integer_leaves_are_left_alone(microbatches):
    tx, params, state = start(
        PLUS, {"w": jnp.ones(3), "order": jnp.array([2, 0, 1])}, optax.adamw(0.5)
    )
    step = PLUS.value_and_grad(
        lambda p, x: (p["w"][p["order"]] * x).mean(), microbatches=microbatches
    )
    new, _ = PLUS.update(tx, step(params, state, jnp.ones((2, 3)))[1], state, params)
    assert bits(new["order"]) == bits(params["order"]) and new["w"].tolist() == [0.5] * 3


def test_loss_scaling_rescues_small_gradients():
    def loss_fn(w, x):
        return (x @ w).sum() * 2.0**-30

    def gradient(policy):
        _, weight, state = start(policy, jnp.ones((1, 1)))
        return jax.tree.leaves(policy.value_and_grad(loss_fn)(weight, state, jnp.ones((1, 1)))[1])[
            0
        ]

    assert gradient(policies.get("mixed_fp16")) == 2.0**-30
    assert gradient(policies.Policy(compute_dtype="float16")) == 0


def test_the_loss_scale_backs_off_and_grows_again():
    policy = policies.get("mixed_fp16")
    tx, weight, state = start(policy, jnp.ones((1, 1)), optax.sgd(0.0))

    def step(carry, _):
        weight, state = carry
        _, grads = policy.value_and_grad(lambda w: (jnp.full((1, 1), 8.0) @ w).sum())(weight, state)
        return policy.update(tx, grads, state, weight), state.loss_scale.scale

    (_, state), scales = jax.lax.scan(step, (weight, state), length=loss_scale.GROWTH_INTERVAL + 5)
    assert np.log2(scales[:5]).tolist() == [15, 14, 13, 12, 12]
    assert np.log2(scales[-3:]).tolist() == [12, 13, 12]
    assert state.skipped == 4


def test_misuse_is_refused():
    _, weight, state = start(PLUS, jnp.ones(()))

    def mean(w, *arrays):
        return w * sum(x.mean() for x in arrays)

    for options, loss_fn, args, message in [
        ({"microbatches": 3}, mean, (state, jnp.ones(4)), "3 doesn't divide the batch of 4"),
        ({"microbatches": 2}, mean, (state, jnp.ones(4), jnp.ones(2)), "one leading length"),
        ({"microbatches": 0}, mean, (state,), "whole number"),
        ({}, lambda w, x: w * x, (state, jnp.ones(4)), "one floating-point number"),
        ({"has_aux": True}, mean, (state, jnp.ones(4)), r"\(loss, aux\)"),
        ({}, mean, (jnp.ones(4),), "expected the optimizer"),
    ]:
        with pytest.raises(PolicyError, match=message):
            PLUS.value_and_grad(loss_fn, **options)(weight, *args)


@pytest.mark.parametrize("name", ["bf16", "scalify_fp16"])
def test_gradients_can_be_read_and_added(name):
    policy = policies.get(name)
    tx, weight, state = start(policy, jnp.ones(2))
    _, grads = policy.value_and_grad(lambda w: w.sum() / 8)(weight, state)
    assert policies.gradient_tree(grads).tolist() == [0.125] * 2
    twice = policies.map_gradients(jnp.add, grads, grads)
    assert policy.update(tx, twice, state, weight)[0].tolist() == [0.75] * 2


def test_whole_linen_variables_keep_their_statistics():
    ones = {"x": jnp.ones(2)}
    tx, variables, state = start(PLUS, {"params": ones, "batch_stats": ones, "extra": ones})
    new, _ = PLUS.update(tx, variables, state, variables)
    assert {key: float(tree["x"][0]) for key, tree in new.items()} == {
        "params": 0,
        "batch_stats": 1,
        "extra": 0,
    }
