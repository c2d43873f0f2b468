"""Weights outside `wrt`, held in bfloat16, int8 or NF4."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import scipy.stats
from flax import nnx
from jax.sharding import AxisType

import policies
from policies import PolicyError
from policies.extend import serving
from policies.numerics import is_frozen, nf4
from tests.excess_precision import COMPILERS
from tests.helpers import bits, mostly_slow, relative_error
from tests.policies.models import TOKENS, Transformer, token_loss

QLORA = policies.get("collage_qlora")
WIDTH, LAYERS = 64, 3
X = jax.random.normal(jax.random.key(0), (8, WIDTH))


def normal(*shape):
    return np.random.default_rng(0).normal(0, 0.02, shape).astype("f4")


class Stack(nnx.Module):
    """LoRA layers that are scanned along `axis`, or with None called in turn."""

    def __init__(self, axis):
        def layer(key):
            init = nnx.initializers.normal(0.1)
            return nnx.LoRALinear(WIDTH, WIDTH, lora_rank=2, b_initializer=init, rngs=nnx.Rngs(key))

        self.axis, keys = axis, jax.random.split(jax.random.key(0), LAYERS)
        looped = axis is None
        self.layers = nnx.List(map(layer, keys)) if looped else nnx.vmap(layer, out_axes=axis)(keys)

    def __call__(self, x):
        if self.axis is None:
            return nnx.Sequential(*self.layers)(x)
        scan = nnx.scan(in_axes=(nnx.Carry, self.axis), out_axes=nnx.Carry)
        return scan(lambda x, layer: jnp.tanh(layer(x)))(x, self.layers)


def loss(model, x):
    return jnp.mean((model(x) - 1) ** 2)


def prepared(policy, axis=0):
    return policy.prepare(nnx.jit(lambda: Stack(axis))(), optax.adam(1e-2), wrt=nnx.LoRAParam)


def test_the_levels_are_quantiles_of_a_normal():
    top = 0.5 * (1 - 1 / 32 + 1 - 1 / 30)
    lower, upper = np.linspace(1 - top, 0.5, 8), np.linspace(0.5, top, 9)[1:]
    expected = scipy.stats.norm.ppf([*lower, *upper]) / scipy.stats.norm.ppf(top)
    np.testing.assert_allclose(nf4.LEVELS, expected, atol=1e-12)


@pytest.mark.parametrize("compiler", COMPILERS)
@pytest.mark.parametrize(("format", "size"), [("nf4", 0.53125), ("int8", 1.03125)])
def test_each_weight_gets_the_nearest_level_of_its_block(format, size, compiler):
    weight, policy = normal(2, 128, 6), QLORA.replace(frozen=format)
    held = COMPILERS[compiler](policy.freeze)({"w": weight})["w"]
    levels = np.float32(nf4.LEVELS) if format == "nf4" else np.arange(-127, 128, dtype="f4")
    blocks = weight.reshape(2, 2, 64, 6)
    scale = (np.abs(blocks).max(2, keepdims=True) / levels[-1]).astype(jnp.bfloat16).astype("f4")
    nearest = levels[np.abs(blocks[..., None] / scale[..., None] - levels).argmin(-1)] * scale
    np.testing.assert_array_equal(COMPILERS[compiler](jnp.asarray)(held), nearest.reshape(2, -1, 6))
    assert sum(array.nbytes for array in jax.tree.leaves(held)) == size * weight.size


@pytest.mark.parametrize("format", mostly_slow(["q4_0", "nvfp4", "fp8"], "fp8"))
def test_a_served_format_holds_the_values_of_its_file_in_its_bytes(format):
    weight, policy = normal(2, 128, 6), QLORA.replace(frozen=format)
    held = policy.freeze({"w": weight, "odd": normal(33, 3)})
    expected = serving.quantize(weight.swapaxes(1, 2), format).dequantize().swapaxes(1, 2)
    np.testing.assert_array_equal(held["w"][...], expected)
    assert held["w"].data.nbytes == weight.size // (2 if "4" in format else 1)
    assert relative_error(held["odd"][...], normal(33, 3)) < 0.15
    assert policy.freeze(held)["w"].data is held["w"].data


def test_a_weight_that_is_widened_from_a_files_codes_follows_small_updates():
    codes = np.random.default_rng(0).choice(np.int8([1, 2, 4]), (128, 64))
    scales = jnp.ones((1, 64), "bfloat16")
    layer = nnx.Linear(128, 64, use_bias=False, kernel_init=nnx.initializers.ones, rngs=nnx.Rngs(0))
    layer.kernel.set_value(policies.FrozenArray(codes, scales, "int8", -2, 128, False, "published"))
    policy, step = policies.get("mixed_bf16"), 2.0**-10

    def followed(dither):
        start = np.asarray(policy.prepare(layer, optax.sgd(1), dither=dither)[0].kernel[...])
        before, after = (np.float64(w.astype("bfloat16")) for w in (start, start + step))
        return (after - before).mean() / step

    assert followed(dither=False) == 0
    assert 0.6 < followed(dither=True) < 1.2


def test_nf4_codes_that_are_given_by_hand_are_two_to_a_byte():
    data, scale = jnp.uint8([[0xF0], [0x7F]]), jnp.bfloat16([[2]])
    weight = policies.FrozenArray(data, scale, "nf4", -2, 4)
    assert weight[...].tolist() == [[-2], [2], [2], [0]]


@pytest.mark.parametrize("shape", mostly_slow([(67, 3), (1, 1), (2, 3, 130)], (67, 3)))
def test_any_shape_is_held_and_a_nan_shows(shape):
    through = jax.jit(lambda w: QLORA.freeze({"w": w})["w"][...])
    weight = normal(*shape)
    assert relative_error(through(weight), weight) < 0.11 and not through(0 * weight).any()
    weight.flat[0] = np.inf
    assert np.isnan(through(weight).ravel()[0])


def test_only_matrices_are_quantized_and_overrides_reach_them():
    names = "mlp/kernel mlp/bias norm/weight embed/embedding head/kernel gate/kernel out/kernel"
    params = dict.fromkeys(names.split(), normal(64, 4))
    overrides = {
        "head": {"frozen": "int8"},
        "gate": {"frozen": None},
        "out": {"frozen": "bfloat16"},
    }
    held = jax.eval_shape(QLORA.replace(overrides=overrides).freeze, params)
    formats = [x.format if is_frozen(x) else x.dtype for x in map(held.get, params)]
    assert formats == ["nf4", "bfloat16", "bfloat16", "bfloat16", "int8", "float32", "bfloat16"]


# Each format and each way to run the layers. Packed codes also go through a transpose.
CASES = [("nf4", 0), ("nf4", 1), ("int8", 1), ("nvfp4", 1), ("bfloat16", None)]


@pytest.mark.parametrize("case", mostly_slow(CASES, ("nf4", 0)), ids=str)
def test_gradients_are_those_of_the_widened_model_and_no_wide_copy_is_kept(case):
    format, axis = case
    policy = policies.Policy(frozen=format)
    model, optimizer = prepared(policy, axis)
    plain = nnx.eval_shape(lambda: Stack(axis))
    nnx.update(plain, nnx.jit(policies.full_precision)(model, optimizer))
    expected = nnx.jit(nnx.grad(loss, argnums=nnx.DiffState(0, nnx.LoRAParam)))(plain, X)
    _, grads = nnx.jit(policy.value_and_grad(loss))(model, optimizer, X)
    assert relative_error(grads, expected) < 1e-5

    kept = jax.eval_shape(lambda model: jax.vjp(model, X)[1], model)
    assert all(x.size < WIDTH**2 for x in jax.tree.leaves(kept) if x.dtype == jnp.float32)


@pytest.mark.parametrize("axis", [0, None])
@pytest.mark.parametrize("saved", [None, "float8"])
def test_saved_activations_hold_no_widened_weight(saved, axis):
    model, _ = nnx.eval_shape(lambda: prepared(QLORA.replace(saved_activations=saved), axis))
    kept = jax.tree.leaves(jax.eval_shape(lambda model: jax.vjp(model, X)[1], model))
    assert any(x.dtype == jnp.uint8 for x in kept)
    assert all(x.size < WIDTH**2 for x in kept if jnp.issubdtype(x.dtype, jnp.floating))


@pytest.mark.parametrize("way", mostly_slow(["release", "microbatches", "fp8"], "release"))
def test_adapters_learn_and_frozen_weights_keep_their_bits(way):
    policy = QLORA.replace(fp8=policies.Fp8()) if way == "fp8" else QLORA
    model, optimizer = prepared(policy)
    before = bits(nnx.state(model, nnx.Not(nnx.LoRAParam)))

    @nnx.jit
    def step(model, optimizer):
        if way == "release":
            return policy.release(loss)(model, optimizer, X)
        value, grads = policy.value_and_grad(loss, microbatches=2)(model, optimizer, X)
        optimizer.update(model, grads)
        return value

    losses = [step(model, optimizer) for _ in range(30)]
    assert losses[-1] < 0.8 * losses[0]
    assert bits(nnx.state(model, nnx.Not(nnx.LoRAParam))) == before


def test_memory_counts_them():
    held = policies.memory(*nnx.eval_shape(lambda: prepared(QLORA)))
    assert held.frozen == LAYERS * WIDTH * (WIDTH + 1) == held.parameters - LAYERS * 4 * WIDTH
    assert held.bytes["frozen"] == LAYERS * WIDTH * (WIDTH * 0.53125 + 2)
    assert held.dtypes["frozen"] == ("bfloat16", "nf4")


@pytest.mark.slow
def test_stock_layers_and_a_quantized_embedding_follow_the_policy():
    policy, wrt = QLORA.replace(overrides={"embed": {"frozen": "int8"}}), nnx.PathContains("bias")
    model, optimizer = policy.prepare(nnx.jit(Transformer)(), optax.sgd(0.1), wrt=wrt)
    plain = nnx.eval_shape(Transformer)
    nnx.update(plain, nnx.state(model))
    nnx.update(plain, nnx.jit(policies.full_precision)(model, optimizer))
    found, expected = (nnx.jit(token_loss)(each, TOKENS) for each in (model, plain))
    assert found == pytest.approx(float(expected), rel=5e-3)
    matmuls = policies.report(token_loss, model, optimizer, TOKENS).matmuls
    assert {m.operands for m in matmuls} == {("bfloat16", "bfloat16")}
    assert {"mix", "embed/embedding"} <= {m.path for m in matmuls}


def test_a_pytree_takes_them_as_another_argument():
    base, params = QLORA.freeze({"w": normal(64, 4)}), {"b": jnp.zeros(4)}
    state = QLORA.wrap(optax.sgd(0.1)).init(params)
    step = QLORA.value_and_grad(lambda p, x, base: jnp.mean(x @ base["w"] + p["b"]), microbatches=2)
    value, _ = jax.jit(step)(QLORA.cast(params), state, X, base=base)
    assert value == pytest.approx(float(jnp.mean(X @ base["w"][...])), abs=2e-3)
    with pytest.raises(PolicyError, match="'w' is frozen"):
        QLORA.wrap(optax.sgd(0.1)).init(base)


def test_they_can_be_set_and_trained_again():
    layer = nnx.Linear(64, 2, rngs=nnx.Rngs(0))
    model, optimizer = QLORA.prepare(layer, optax.sgd(0.1), wrt=nnx.PathContains("bias"))
    policies.set_weights(model, optimizer, {"kernel": jnp.full((64, 2), 0.5)})
    assert model.kernel.get_value().format == "nf4" and (model.kernel[...] == 0.5).all()
    with pytest.warns(UserWarning, match="under collage_qlora already"):
        thawed, _ = policies.get("fp32").prepare(model, optax.sgd(0.1))
    assert bits(thawed.kernel) == bits(jnp.full((64, 2), 0.5, jnp.float32))


@pytest.mark.parametrize("kind", mostly_slow([AxisType.Explicit, AxisType.Auto]))
@pytest.mark.parametrize("rows", [128, 64])
def test_a_mesh_changes_no_bit(kind, rows):
    weight = normal(rows, 8)
    expected = QLORA.freeze({"w": weight})["w"][...]
    with jax.set_mesh(jax.make_mesh((2,), ("d",), (kind,))):
        held = QLORA.freeze({"w": jax.device_put(weight, jax.P("d"))})
        read = jax.jit(policies.Policy().transform(lambda params: params["w"] + 0))
        assert bits(read(held)) == bits(expected)


def test_propagated_scales_are_refused():
    with pytest.raises(PolicyError, match="frozen='nf4' and propagated scales"):
        policies.get("collage_scalify").replace(frozen="nf4")
