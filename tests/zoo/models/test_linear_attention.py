"""The linear attention layer, against the gated delta rule taken token by token in float64."""

import dataclasses
import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import policies
from benchmarks.compiled.linear_attention import compile_layer
from policies.extend import is_frozen, paths
from tests.excess_precision import COMPILERS
from tests.helpers import relative_error
from zoo.models import ModelConfig, weights
from zoo.models.layers import linear_attention
from zoo.models.layers.attention import Context
from zoo.models.layers.masks import Mask, positions_in
from zoo.runtime import meshes

KEY_HEADS, HEADS, KEY_WIDTH, VALUE_WIDTH, TAPS, WIDTH = 2, 4, 8, 6, 3, 16
COLLECTIVE = r" (all-reduce|all-gather|all-to-all|collective-permute|reduce-scatter)\("
CONFIG = ModelConfig(
    family="qwen3_5",
    width=WIDTH,
    linear_heads=HEADS,
    linear_key_heads=KEY_HEADS,
    linear_key_dim=KEY_WIDTH,
    linear_value_dim=VALUE_WIDTH,
    linear_taps=TAPS,
).completed(vocabulary=8, length=8)


def abstract_layer():
    return nnx.eval_shape(lambda: linear_attention.LinearAttention(CONFIG, nnx.Rngs(0), out_std=1))


def drawn(rng):
    """Weights that both 16-bit dtypes hold exactly."""
    shapes = weights.parameters(abstract_layer())
    return {n: np.float32(rng.integers(-64, 65, x.shape) / 128) for n, x in shapes.items()}


def layer_with(params):
    graphdef, state = nnx.split(abstract_layer())
    filled = jax.tree.map_with_path(lambda path, _: params[paths.name_of(path)], state)
    return nnx.merge(graphdef, filled)


def context_for(positions, is_token=None):
    is_token = np.ones(positions.shape, bool) if is_token is None else is_token
    return Context(positions, positions, Mask(causal=True), is_token)


def token_by_token(params, x, positions):
    """The results of a batch of rows, and their last states."""
    taps = jnp.concatenate([params[f"conv/{n}"] for n in ("query", "key", "value")], axis=1)
    inward = jnp.concatenate([params[f"{n}/kernel"] for n in ("query", "key", "value")], axis=1)

    def unit(features):
        each = jnp.repeat(features.reshape(KEY_HEADS, -1), HEADS // KEY_HEADS, axis=0)
        return each / jnp.sqrt((each**2).sum(1, keepdims=True) + 1e-6)

    def step(carry, token):
        x, position = token
        state, seen = (jnp.where(position == 0, 0, each) for each in carry)
        seen = jnp.concatenate([seen[1:], (x @ inward)[None]])
        size = KEY_HEADS * KEY_WIDTH
        query, key, value = jnp.split(jax.nn.silu((seen * taps).sum(0)), [size, 2 * size])
        query, key, value = unit(query) / KEY_WIDTH**0.5, unit(key), value.reshape(HEADS, -1)
        time = x @ params["gates/step/kernel"] + params["gates/step/bias"]
        decay = jnp.exp(-jnp.exp(params["gates/log_rate"]) * jax.nn.softplus(time))
        strength = jax.nn.sigmoid(x @ params["gates/strength/kernel"])
        state *= decay[:, None, None]
        error = value - jnp.einsum("hk,hkv->hv", key, state)
        state += jnp.einsum("h,hk,hv->hkv", strength, key, error)
        read = jnp.einsum("hk,hkv->hv", query, state)
        read *= params["scale"] / jnp.sqrt((read**2).mean(1, keepdims=True) + CONFIG.epsilon)
        gated = read.ravel() * jax.nn.silu(x @ params["out_gate/kernel"])
        return (state, seen), gated @ params["out/kernel"]

    start = jnp.zeros((HEADS, KEY_WIDTH, VALUE_WIDTH)), jnp.zeros(taps.shape)
    (states, _), results = jax.vmap(lambda *row: jax.lax.scan(step, start, row))(x, positions)
    return results, states


def in_float64(fn, *args):
    with jax.enable_x64(True):
        wide = jax.tree.map(lambda x: np.float64(x) if x.dtype == np.float32 else x, args)
        return jax.device_get(fn(*wide))


def with_gradients(fn):
    @jax.jit
    def both(params, x, positions, cotangent):
        result, pull = jax.vjp(lambda params, x: fn(params, x, positions), params, x)
        return {"result": result, **dict(zip(("params", "x"), pull(cotangent), strict=True))}

    return both


OURS = with_gradients(lambda params, x, at: layer_with(params)(x, None, context_for(at))[0])
EXACT = with_gradients(lambda *args: token_by_token(*args)[0])


@pytest.fixture(autouse=True)
def spans_of_two_chunks(monkeypatch):
    monkeypatch.setattr(linear_attention, "SPAN", 1)


def packed_case(rng):
    """Texts start at, just before and just after the borders of chunks and of spans."""
    lengths = [[1, 2, 60, 1, 1, 62, 1, 1, 171], [128, 100, 72]]
    segments = np.int32([np.repeat(np.arange(len(row)) + 1, row) for row in lengths])
    x, cotangent = rng.normal(size=(2, *segments.shape, WIDTH)).astype("f4")
    return drawn(rng), x, np.asarray(positions_in(segments)), cotangent


@pytest.mark.parametrize("case", ["usual", "strong decay", "repeated keys"])
def test_values_and_gradients_of_packed_rows(case):
    rng = np.random.default_rng(0)
    params, x, positions, cotangent = packed_case(rng)
    if case == "usual":
        params["gates/log_rate"] -= 3
    elif case == "strong decay":  # The log decays are anything from -1e-9 to -1e4.
        params["gates/step/kernel"] *= 8
        params["gates/log_rate"] += np.float32([0, 2, 4, 6])
    else:  # All keys are nearly alike, are written in full, and hardly decay.
        x = 0.05 * x + 1
        params["gates/strength/kernel"] = abs(params["gates/strength/kernel"])
        params["gates/log_rate"] -= 9
    found = OURS(params, x, positions, cotangent)
    expected = in_float64(EXACT, params, x, positions, cotangent)
    for name, exact in weights.by_name(expected).items():
        assert relative_error(weights.by_name(found)[name], exact) < 2e-5, name


def test_a_text_changes_no_bit_of_its_neighbours():
    params, x, positions, cotangent = packed_case(np.random.default_rng(1))
    params["gates/log_rate"] -= 9
    is_changed = np.zeros(positions.shape, bool)
    is_changed[0, 3:63] = is_changed[1, 128:228] = True
    first, second = (
        OURS(params, each, positions, cotangent)
        for each in (x, np.where(is_changed[..., None], 1000 * x, x))
    )
    for name in ("result", "x"):
        np.testing.assert_array_equal(first[name][~is_changed], second[name][~is_changed])


def test_the_cache_takes_rows_of_any_lengths_in_chunks_and_token_by_token():
    rng = np.random.default_rng(2)
    params, x, _, _ = packed_case(rng)
    params["gates/log_rate"] -= 3
    layer, done = layer_with(params), np.zeros(2, int)
    expected, _ = in_float64(token_by_token, params, x, np.tile(np.arange(300), (2, 1)))
    cache = layer.empty_cache(2, 0)
    call = jax.jit(lambda x, at, real, cache: layer(x, None, context_for(at, real), cache))
    for width, counts in [(140, [140, 1]), (1, [1, 0]), (140, [0, 70]), (1, [1, 1]), (140, [5, 9])]:
        real = np.arange(width) < np.array(counts)[:, None]
        at = np.where(real, done[:, None] + np.arange(width), 0)
        found, cache = call(x[[[0], [1]], at], at, real, cache)
        np.testing.assert_allclose(found[real], expected[[[0], [1]], at][real], atol=1e-4)
        done += counts


NARROW = {
    "bf16": policies.get("bf16"),
    "all in fp8": policies.get("collage_fp8").replace(
        fp8=policies.Fp8(scaling="delayed"), saved_activations="float8"
    ),
    "propagated": policies.get("collage_scalify").replace(
        fp8=policies.Fp8(scaling="propagate"), gradient_dtype="float16"
    ),
}


@functools.cache
def long_case():
    """A row of 4,096 tokens with little decay, on which even fp8's dense layers are exact."""
    rng = np.random.default_rng(3)
    params, x = drawn(rng), np.float32(rng.integers(-1, 2, (1, 4096, WIDTH)))
    params["gates/log_rate"] = np.float32([-2, -4, -6, -9])
    params["gates/strength/kernel"] *= 2
    for name in ("query/kernel", "key/kernel", "value/kernel"):
        params[name] = np.eye(WIDTH, dtype="f4")[:, rng.integers(WIDTH, size=params[name].shape[1])]
    positions = np.arange(4096)[None]
    cotangent = rng.normal(size=(1, HEADS, KEY_WIDTH, VALUE_WIDTH)).astype("f4")
    exact = with_gradients(lambda *args: token_by_token(*args)[1])
    return params, x, positions, cotangent, in_float64(exact, params, x, positions, cotangent)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "compiler"),
    [("bf16", "excess_precision"), ("all in fp8", "cpu"), ("propagated", "cpu")],
)
def test_the_state_of_a_long_row_is_float32_under_a_narrow_policy(name, compiler):
    (params, x, positions, cotangent, expected), policy = long_case(), NARROW[name]

    def loss(layer, x):
        state = layer(x, None, context_for(positions), layer.empty_cache(1, 0))[1].state
        return (state * cotangent).sum(), state

    def measure(params, x):
        prepared = policy.prepare(layer_with(params), optax.sgd(1))
        (_, state), grads = policy.value_and_grad(loss, has_aux=True)(*prepared, x)
        return state, weights.by_name(policies.gradient_tree(grads))

    state, grads = COMPILERS[compiler](measure)(params, x)
    assert relative_error(state, expected["result"]) < 2e-6
    # These gradients are rounded once, to 16 bits. An operand in fp8 would be off by 3%.
    for key in ("conv/key", "conv/value", "gates/step/kernel"):
        assert relative_error(grads[key], expected["params"][key]) < 4e-3, key
    assert relative_error(grads["key/kernel"], expected["params"]["key/kernel"]) < 0.1


def test_the_backward_pass_keeps_the_projections_and_a_state_for_each_span(monkeypatch):
    monkeypatch.setattr(linear_attention, "SPAN", 1024)
    config = dataclasses.replace(CONFIG, linear_key_dim=128, linear_value_dim=128)
    layer = nnx.eval_shape(lambda: linear_attention.LinearAttention(config, nnx.Rngs(0), out_std=1))

    def kept(length):
        context = context_for(np.arange(length)[None])
        call = policies.get("bf16").transform(lambda layer, x: layer(x, None, context)[0])
        x = jax.ShapeDtypeStruct((1, length, WIDTH), jnp.bfloat16)
        pull = jax.eval_shape(lambda *inputs: jax.vjp(call, *inputs)[1], layer, x)
        return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(pull))

    # The queries, keys, values, gates and results. A state for each chunk would be as much again.
    needed = 2 * 128 * (2 * KEY_HEADS + 3 * HEADS)
    assert needed < (kept(8192) - kept(4096)) / 4096 < 1.15 * needed


@pytest.mark.slow
def test_devices_that_split_the_heads_only_add_up_results_and_gradients():
    mesh = meshes.make_mesh(meshes.MeshConfig(data=1, tensor=2), 2)
    text = compile_layer(CONFIG, policies.get("fp32"), mesh, 2, 256).as_text()
    collectives = [line for line in text.splitlines() if re.search(COLLECTIVE, line)]
    assert collectives and all("all-reduce(" in x and "while" not in x for x in collectives)


def test_a_new_layer_has_short_and_long_memories_and_freezes_only_its_large_matrices():
    config = dataclasses.replace(CONFIG, linear_heads=64)
    layer = nnx.jit(lambda: linear_attention.LinearAttention(config, nnx.Rngs(0), out_std=1))()
    memories = -1 / np.asarray(layer.gates(np.zeros((1, WIDTH), "f4"))[1])
    assert 0.6 < memories.min() < 3 and 100 < memories.max() < 1000
    frozen = jax.eval_shape(policies.get("collage_qlora").freeze, nnx.state(layer))
    quantized = {name for name, weight in paths.weights(frozen).items() if is_frozen(weight)}
    assert quantized == {f"{x}/kernel" for x in ("query", "key", "value", "out_gate", "out")}
