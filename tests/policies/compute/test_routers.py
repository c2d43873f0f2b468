"""Routers compute in float32 and aren't quantized, whatever a model calls them."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import policies
from policies.numerics import is_frozen
from tests.helpers import bits, mostly_slow

D, E, F, L = 16, 4, 8, 3
QLORA = policies.get("collage_qlora")
DENSE = {"mlp/gate/kernel": (D, F), "mlp/up/kernel": (D, F), "mlp/down/kernel": (F, D)}

# The layouts of published Flax models. Each has its router's weights, and then the others.
LAYOUTS = {
    "tunix": (
        {"mlp/router/kernel": (D, E)},
        {"mlp/gate_proj": (E, D, F), "mlp/up_proj": (E, D, F), "mlp/down_proj": (E, F, D)},
    ),
    "gemma": (
        {"mlp/router_logits/w": (D, E), "mlp/router_scale": (D,)},
        {"mlp/gating_einsum/w": (E, 2, F, D), "mlp/linear/w": (E, F, D)},
    ),
    "maxtext, scanned": (
        {"MoeBlock_0/gate/kernel": (D, L, E), "MoeBlock_0/gate/bias": (E, L)},
        {"MoeBlock_0/wi_0": (E, L, D, F), "MoeBlock_0/wo": (E, L, F, D)},
    ),
    "a list of experts, and a shared one": (
        {"moe/gate/kernel": (D, E)},
        {"moe/experts/0/gate/kernel": (D, F), "moe/experts/0/up/kernel": (D, F)}
        | {"moe/shared_expert/gate/kernel": (D, F), "moe/shared_expert/up/kernel": (D, F)},
    ),
    "linen's own names": (
        {"TopKGating_0/Dense_0/kernel": (D, E)},
        {"Expert_0/Dense_0/kernel": (D, F), "aggregate/kernel": (D, 2)},
    ),
    "a dense MLP in the same layer": (
        {"mlp/router/kernel": (D, E)},
        DENSE | {"mlp/experts/gate/kernel": (E, D, F)},
    ),
    "experts inside the router": ({"router/w": (D, E)}, {"router/experts/w": (E, D, F)}),
    "dense": ({}, DENSE | {"ffw/gating_einsum": (2, D, F), "ffw/linear": (F, D)}),
    "attention's gate for each head": ({}, {"attn/gate/w": (D, E), "attn/query/w": (D, E, F)}),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_freezing_leaves_routers_alone_and_quantizes_the_rest(layout):
    routers, others = LAYOUTS[layout]
    params = {name: jax.ShapeDtypeStruct(shape, "f4") for name, shape in (routers | others).items()}
    held = jax.eval_shape(QLORA.freeze, params)
    assert {name for name, weight in held.items() if is_frozen(weight)} == set(others)
    assert all(held[name].dtype == jnp.float32 for name in routers)


def test_a_router_changes_no_other_weights_format():
    """People save frozen weights with their own calls, and freeze them a tensor at a time."""
    shapes = {"wi": (E, D, F), "wi_bias": (E, F), "experts/bias": (L, E, F)}
    others = {name: jnp.zeros(shape) for name, shape in shapes.items()}
    held = jax.eval_shape(QLORA.freeze, others | {"gate/kernel": jnp.zeros((D, E))})
    assert not is_frozen(held.pop("gate/kernel")) and not is_frozen(held["experts/bias"])
    assert held == jax.eval_shape(QLORA.freeze, others)


class Mixture(nnx.Module):
    """Its router is known only by the stack beside it. It returns its routing too."""

    def __init__(self):
        rngs = nnx.Rngs(0)
        self.gate = nnx.Linear(D, E, bias_init=nnx.initializers.normal(0.1), rngs=rngs)
        self.wi = nnx.Param(jax.random.normal(rngs(), (E, D, F)))

    def __call__(self, x):
        shares, chosen = jax.lax.top_k(jax.nn.softmax(1.1 * self.gate(x)), 2)
        outputs = jnp.take_along_axis(jnp.einsum("td,edf->tef", x, self.wi), chosen[..., None], 1)
        return jnp.mean((outputs * shares[..., None]) ** 2), (shares, chosen)


X = np.random.default_rng(0).normal(size=(256, D)).astype("f4")


def matmuls(policy, **options):
    """The dtypes of the operands in both passes, for each weight."""
    prepared = nnx.eval_shape(lambda: policy.prepare(Mixture(), optax.sgd(0.1), **options))
    found = policies.report(lambda model, x: model(x)[0], *prepared, X).matmuls
    return {m.path: {d for n in found if n.path == m.path for d in n.operands} for m in found}


PRESETS = ["mixed_bf16", "mixed_fp16", "collage_6byte", "collage_int8", "collage_scalify"]


@pytest.mark.parametrize("name", mostly_slow(PRESETS, "mixed_bf16"))
def test_routing_is_that_of_float32_on_the_stored_weight(name):
    policy, plain = policies.get(name), Mixture()
    model = policy.apply(plain)
    plain.gate.kernel[...], plain.gate.bias[...] = (
        jnp.asarray(param[...], jnp.float32) for param in (model.gate.kernel, model.gate.bias)
    )
    (shares, chosen), expected = (nnx.jit(lambda m: m(X)[1])(each) for each in (model, plain))
    np.testing.assert_allclose(shares, expected[0], rtol=1e-5)
    np.testing.assert_array_equal(chosen, expected[1])
    found = matmuls(policy)
    assert found["gate/kernel"] == {"float32"} != found["wi"]


@pytest.mark.parametrize(
    ("pattern", "dtype"), [("gate", "float16"), ("*", "float32"), ("kernel", "float32")]
)
def test_only_an_override_that_names_a_router_changes_its_dtype(pattern, dtype):
    policy = policies.get("bf16").replace(overrides={pattern: {"compute_dtype": "float16"}})
    assert matmuls(policy)["gate/kernel"] == {dtype}


def test_a_frozen_router_is_whole_unless_an_override_names_it():
    def kernel(policy):
        return policy.prepare(Mixture(), optax.sgd(0.1), wrt=nnx.PathContains("wi"))[0].gate.kernel

    assert bits(kernel(QLORA)) == bits(Mixture().gate.kernel)
    assert kernel(QLORA.replace(overrides={"gate": {"frozen": "nf4"}})).get_value().format == "nf4"


def test_a_trained_router_is_stored_as_any_other_weight():
    def layout(name):
        tx = policies.get("collage_6byte").wrap(optax.adam(1e-3))
        state = jax.eval_shape(tx.init, {name: jnp.ones((D, E))})
        return [(leaf.shape, leaf.dtype) for leaf in jax.tree.leaves(state)]

    assert layout("router") == layout("dense")


def test_dither_spares_a_router_that_is_read_whole():
    published = policies.get("bf16").cast(nnx.state(plain := Mixture()))
    nnx.update(plain, jax.tree.map(jnp.float32, published))
    model, _ = policies.get("mixed_bf16").prepare(plain, optax.sgd(0.1))
    assert bits(model.gate) == bits(plain.gate) and bits(model.wi) != bits(plain.wi)


def test_a_recomputed_router_chooses_the_same_experts():
    """Were its input saved in fp8, the backward pass would route some tokens elsewhere."""
    policy = policies.get("mixed_bf16").replace(saved_activations="float8")

    def loss(model, x):
        return nnx.remat(lambda model, x: model(x)[0])(model, x @ model.wi[0] @ model.wi[1].T)

    prepared = nnx.eval_shape(lambda: policy.prepare(Mixture(), optax.sgd(0.1)))
    saved = policies.report(loss, *prepared, X).saved
    assert {array.dtype for array in saved if array.shape == X.shape} == {"bfloat16"}
