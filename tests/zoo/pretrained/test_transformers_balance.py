"""The balance loss, against the function in transformers. Needs the `reference` extra."""

import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from zoo.models.layers import routing

REASON = "needs the reference extra: PyTorch and transformers"
torch = pytest.importorskip("torch", reason=REASON)
theirs = pytest.importorskip("transformers.models.qwen3_moe.modeling_qwen3_moe", reason=REASON)


def test_the_loss_and_its_gradient_are_those_of_transformers():
    config = types.SimpleNamespace(
        experts=8, active_experts=3, renormalize_experts=True, balance_weight=0.5
    )
    rng = np.random.default_rng(0)
    # Each of the three layers has favourites of its own, so pooling them shows.
    logits = np.float32(rng.normal(size=(3, 2, 7, 8)) + rng.normal(size=(3, 1, 1, 8)))
    is_token = np.arange(7) < np.array([[7], [4]])

    def loss(logits):
        load = jax.vmap(lambda each: routing.route(config, each, jnp.array(is_token))[1])(logits)
        return routing.balance_metrics(config, load)["balance_loss"]

    value, gradient = jax.jit(jax.value_and_grad(loss))(logits)
    given = torch.tensor(logits, requires_grad=True)
    by_layer, mask = tuple(given.reshape(3, -1, 8)), torch.tensor(is_token)
    wanted = 0.5 * theirs.load_balancing_loss_func(by_layer, 8, 3, mask)
    wanted.backward()
    assert value == pytest.approx(wanted.item(), rel=1e-6)
    np.testing.assert_allclose(gradient, given.grad, atol=1e-8)
