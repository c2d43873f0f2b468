"""The expert layer, against every expert computed on every token."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from jax.interpreters import partial_eval

import policies
from tests.helpers import equations
from tests.zoo.runs import ROOT
from zoo import Trainer, data, models
from zoo.config import Run
from zoo.errors import UserError
from zoo.models import decoding, layers, options, placement, sharding
from zoo.models.layers import loops, routing
from zoo.models.weights import abstract
from zoo.runs import inherited, utilization
from zoo.runtime import meshes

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


def with_gradients(fn):
    def total(layer, x):
        y = fn(layer, x, IS_TOKEN)
        return jnp.sum(y * X[::-1]), y

    return jax.jit(jax.grad(total, (0, 1), has_aux=True))


@functools.cache
def wanted(**keys):
    return with_gradients(densely)(layer_of(config_of(**keys)), X)


def assert_close(found, expected, tolerance=1e-5):
    for a, b in zip(jax.tree.leaves(found), jax.tree.leaves(expected), strict=True):
        np.testing.assert_allclose(a, b, atol=tolerance * np.abs(b).max())


@pytest.mark.parametrize(
    "keys", [{}, {"renormalize_experts": False, "shared_expert_width": 8}], ids=str
)
def test_results_and_gradients_are_those_of_the_dense_form(keys):
    assert_close(with_gradients(sparsely)(layer_of(config_of(**keys)), X), wanted(**keys))


def test_no_token_is_dropped_when_all_choose_alike_and_forward_mode_works():
    layer = layer_of(config_of())
    layer.router.bias[...] = 30.0 * (jnp.arange(8) >= 5)

    @functools.partial(jax.jit, static_argnums=0)
    def pushed(fn):
        return jax.jvp(lambda x: fn(layer, x, IS_TOKEN), [X], [X[::-1]])

    assert_close(pushed(sparsely), pushed(densely))
    load = jax.jit(lambda: layer(X, IS_TOKEN)[1])()
    metrics = routing.balance_metrics(layer.config, jax.tree.map(lambda x: x[None], load))
    assert (metrics["expert_load"], metrics["idle_experts"]) == pytest.approx((8 / 3, 5 / 8))


@pytest.mark.slow
def test_a_long_row_goes_in_tiles(monkeypatch):
    monkeypatch.setattr(loops, "tile_length", lambda *_: 6)
    layer = layer_of(config_of(remat="full"))
    step = with_gradients(sparsely).trace(layer, X)
    sorts = {e.invars[0].aval.shape for e in equations(step.jaxpr) if e.primitive.name == "sort"}
    assert sorts == {(6 * 3,)}
    assert_close(step.lower().compile()(layer, X), wanted())


@pytest.mark.parametrize(
    ("axis", "kind"),
    [
        ("expert", placement.Placement),
        pytest.param("fsdp", placement.Placement, marks=pytest.mark.slow),
        pytest.param("tensor", placement.Placement, marks=pytest.mark.slow),
        pytest.param("expert", decoding._WeightsStay, marks=pytest.mark.slow),
        pytest.param("fsdp", decoding._WeightsStay, marks=pytest.mark.slow),
    ],
)
def test_two_devices_give_the_same_and_gather_no_more_than_they_must(axis, kind):
    mesh, layer = meshes.as_mesh({axis: 2}), layer_of(config_of())
    nnx.update(layer, jax.device_put(nnx.state(layer), sharding.variable_shardings(mesh, layer)))
    with placement.current(kind(mesh)):
        traced = with_gradients(sparsely).trace(layer, X)
        step = traced.lower().compile()
    assert_close(step(layer, X), wanted())

    gathered = set(re.findall(r" = \w+\[([\d,]+)\]\S* all-gather\(", step.as_text()))
    splits_tokens = axis != "tensor" and kind is placement.Placement
    assert ("8,16,24" in gathered) == (axis == "fsdp" and splits_tokens)
    if splits_tokens:
        sorts = [e for e in equations(traced.jaxpr) if e.primitive.name == "sort"]
        assert {e.invars[0].aval.shape for e in sorts} == {(8 * 3,)}  # half of the tokens
        assert not gathered & {"2,8,16", "16,16", "2,8,8", "2,8,3", "16,3"}


TOKENS = np.random.default_rng(0).integers(0, 32, (1, 8))
PADDED = {"inputs": TOKENS, "targets": TOKENS, "segments": np.int32([[1] * 5 + [0] * 3])}
PADDED["weights"] = np.float32(PADDED["segments"])


def test_only_training_adds_the_balance_loss_and_padding_is_left_out():
    model = randomized(abstract(config_of(layers=1, balance_loss=0.5)))
    short = {name: PADDED[name][:, :5] for name in ("inputs", "targets", "weights")}
    loss = jax.jit(data.Text().loss)
    trained, metrics = jax.device_get(loss(model, PADDED, jax.random.key(0)))
    held_out, held_out_metrics = jax.device_get(loss(model, short, None))
    assert metrics["balance_loss"] > 0.5
    assert trained == pytest.approx(held_out + metrics["balance_loss"], rel=1e-5)
    manual = {}
    exec((ROOT / "docs/experts.md").read_text().split("```python")[1].split("```")[0], manual)
    own, _ = jax.jit(manual["loss"])(model, PADDED, jax.random.key(0))
    assert float(own) == pytest.approx(trained, rel=1e-5)
    for name, value in metrics.items():
        assert value == pytest.approx(held_out_metrics[name], rel=1e-5)


@pytest.mark.parametrize(
    ("remat", "devices", "products"),
    [
        ("matmuls", 1, 9),
        ("full", 1, 11),  # The gate and up run again, and down doesn't.
        pytest.param("none", 2, 9, marks=pytest.mark.slow),
        pytest.param("matmuls", 2, 9, marks=pytest.mark.slow),
        pytest.param("full", 2, 11, marks=pytest.mark.slow),
    ],
)
def test_remat_never_chooses_again_and_repeats_only_what_it_says(remat, devices, products):
    model = abstract(config_of(layers=1, remat=remat))
    batch = jax.tree.map(lambda x: x.repeat(2, 0), PADDED)
    loss = policies.get("mixed_bf16").transform(data.Text().loss)
    gradient = jax.grad(lambda model: loss(model, batch, jax.random.key(0))[0])
    mesh = meshes.as_mesh(jax.sharding.Mesh(jax.devices()[:devices], "expert"))
    jaxpr = jax.make_jaxpr(placement.on_mesh(gradient, mesh))(model).jaxpr
    used, _ = partial_eval.dce_jaxpr(jaxpr, True)
    names = [eqn.primitive.name for eqn in equations(used)]
    assert (names.count("top_k"), names.count("grouped_matmul")) == (1, products)


def test_only_the_chosen_experts_count_as_active():
    few, many = config_of(experts=3), config_of(experts=8)
    routers = 2 * 16 * (8 - 3)
    assert utilization.flops_per_token(many, 8) == utilization.flops_per_token(few, 8) + 6 * routers
    everything = sum(x.size for x in jax.tree.leaves(nnx.state(abstract(few))))
    assert utilization.active_parameters(abstract(many)) == everything + routers + 2 * (8 - 3)


@pytest.mark.parametrize(("asked", "used"), [(-1.0, 0.02), (0.0, 0.0), (0.001, 0.001)])
def test_a_run_takes_the_published_coefficient_unless_it_sets_one(asked, used):
    source = config_of(balance_loss=0.02)
    run = Run(seq_len=8).updated({"model": {"balance_loss": asked}})
    assert inherited.with_shape(run, source).model.balance_weight == used


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"active_experts": 9}, "active_experts=9 must be from 1 to model.experts=8"),
        ({"experts": 0}, "active_experts=3 needs model.experts"),
        (
            {"experts": 0, "active_experts": 2, "expert_width": 0, "balance_loss": 1},
            "loss=1.0 needs",
        ),
        ({"balance_loss": -0.5}, "balance_loss=-0.5 must be at least 0"),
        ({"experts": 3}, "experts=3 must be a multiple of mesh.expert=2"),
        (None, "mesh.expert=2 shards experts, and the model has none"),
    ],
)
def test_what_cant_work_is_refused(keys, message):
    with pytest.raises(UserError, match=message):
        config = models.ModelConfig().completed(32, 8) if keys is None else config_of(**keys)
        Trainer(abstract(config), optax.sgd(1), mesh={"expert": 2})


@pytest.mark.slow
def test_generation_on_a_mesh_gives_the_tokens_of_one_device():
    model, mesh = randomized(abstract(config_of(layers=1))), meshes.as_mesh({"expert": 2})
    prompts = [[5, 9, 7], [3], [8, 1]]
    alone = models.generate(model, prompts, tokens=4, temperature=0)
    nnx.update(model, jax.device_put(nnx.state(model), sharding.variable_shardings(mesh, model)))
    assert models.generate(model, prompts, tokens=4, temperature=0) == alone
