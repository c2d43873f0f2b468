"""The expert layer, against every expert computed on every token."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from zoo import models
from zoo.models import layers, options

PARTS = models.Parts(layers.rms_norm, functools.partial(layers.MixtureOfExperts, bias=True), False)
FAMILY = models.Family(
    name="routed",
    model=PARTS.decoder,
    activation="silu",
    norm_eps=1e-5,
    options=(*options.EXPERTS, "shared_expert_width"),
)


@pytest.fixture(scope="module", autouse=True)
def registered():
    models.register(FAMILY)
    yield
    del models.FAMILIES["routed"]


def config_of(**keys):
    sizes = {"width": 16, "heads": 2, "experts": 8, "active_experts": 3, "expert_width": 24}
    return models.ModelConfig("routed", **sizes | keys).completed(32, 8)


def randomized(module):
    """`module` with all its parameters drawn again, so that the biases show too."""
    rng = np.random.default_rng(0)
    state = jax.tree.map(lambda x: jnp.float32(rng.normal(0, 0.3, x.shape)), nnx.state(module))
    return nnx.merge(nnx.graphdef(module), state)


def layer_of(config):
    return randomized(nnx.eval_shape(lambda: PARTS.mlp(config, nnx.Rngs(0), out_std=1)))


def densely(layer, x, is_token):
    config, experts = layer.config, layer.experts
    probabilities = jax.nn.softmax(layer.router(x))
    least = jnp.sort(jax.lax.stop_gradient(probabilities))[..., -config.active_experts, None]
    weights = jnp.where(probabilities >= least, probabilities, 0)
    if config.renormalize_experts:
        weights /= weights.sum(-1, keepdims=True)
    gate, up = (
        jnp.einsum("bld,edh->bleh", x, each.kernel[...]) + each.bias[...]
        for each in (experts.gate, experts.up)
    )
    hidden = jax.nn.silu(gate) * up
    results = jnp.einsum("bleh,ehd->bled", hidden, experts.down.kernel[...]) + experts.down.bias
    y = jnp.einsum("ble,bled->bld", weights * is_token[..., None], results)
    if config.shared_expert_width:
        y += jax.nn.sigmoid(layer.shared_gate(x)) * layer.shared(x)
    return y


X = np.float32(np.random.default_rng(1).normal(size=(2, 8, 16)))
IS_TOKEN = np.arange(8) < np.array([[8], [5]])


def sparsely(layer, x, is_token):
    return layer(x, is_token)[0]


def result_and_gradients(fn, layer):
    def total(layer, x):
        y = fn(layer, x, IS_TOKEN)
        return jnp.sum(y * X[::-1]), y

    return jax.jit(jax.grad(total, (0, 1), has_aux=True))(layer, X)


def assert_close(found, wanted, tolerance=1e-5):
    for a, b in zip(jax.tree.leaves(found), jax.tree.leaves(wanted), strict=True):
        np.testing.assert_allclose(a, b, atol=tolerance * np.abs(b).max())


@pytest.mark.parametrize(
    "keys", [{}, {"renormalize_experts": False, "shared_expert_width": 8}], ids=str
)
def test_results_and_gradients_are_those_of_the_dense_form(keys):
    layer = layer_of(config_of(**keys))
    assert_close(result_and_gradients(sparsely, layer), result_and_gradients(densely, layer))
