"""The recipes of the presets: rotated int8, fp8 by row, NVFP4, and what they leave wide."""

import collections
import itertools
from fractions import Fraction

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import scipy.linalg
from flax import nnx

import policies
from policies import Fp8, Policy, Quantizer
from policies.numerics import hadamard
from policies.spec.spared import Spared
from tests.excess_precision import COMPILERS
from tests.helpers import optimised_jit, relative_error

X, W, G = np.random.default_rng(0).normal(size=(3, 64, 64)).astype("f")
E2M1 = [Fraction(n, 2) for n in (0, 1, 2, 3, 4, 6, 8, 12)]
E4M3 = [Fraction(float(x)) for x in np.arange(1, 127, dtype="uint8").view(jnp.float8_e4m3fn)]
NVFP4 = Quantizer("float4_e2m1fn", block=16, scale="e4m3")


def both_passes(scaling, wrap=lambda fn: fn):
    def run(w, x, g):
        layer = Policy(fp8=Fp8(scaling=scaling)).transform(wrap(lambda w, x: x @ w))
        result, pull = jax.vjp(layer, w, x)
        return result, *pull(g)

    return run


def nearest(value, levels):
    """`levels` are in the order of their codes, so a tie goes to the even place."""
    place = min(range(len(levels)), key=lambda n: (abs(levels[n] - abs(value)), n % 2))
    return levels[place] if value >= 0 else -levels[place]


def in_nvfp4(x, height=1):
    """The published rounding in exact arithmetic, for blocks of `height` rows by 16."""
    exact = np.vectorize(Fraction, otypes="O")(x.astype(np.float64))
    of_tensor, found = abs(exact).max() / (448 * 6), np.zeros(x.shape)
    for row, column in itertools.product(range(0, len(x), height), range(0, x.shape[1], 16)):
        place = np.s_[row : row + height, column : column + 16]
        scale = max(nearest(abs(exact[place]).max() / 6 / of_tensor, [0, *E4M3]), E4M3[0])
        for index, value in np.ndenumerate(exact[place] / (scale * of_tensor)):
            found[place][index] = nearest(value, E2M1) * scale * of_tensor
    return found


@pytest.mark.parametrize("compiler", COMPILERS)
@pytest.mark.parametrize("size", [1e-20, 1, 1e20])
def test_nvfp4_rounds_as_exact_arithmetic_does(compiler, size):
    x = X[:16] * np.float32(size) * 2 ** -np.arange(16, dtype="f")[:, None]
    found = COMPILERS[compiler](lambda x: NVFP4.quantize(x, [1]).dequantize())(x)
    np.testing.assert_allclose(found, in_nvfp4(x), rtol=3e-7)


@pytest.mark.parametrize("compiler", COMPILERS)
def test_a_tie_between_two_elements_goes_to_the_even_one(compiler):
    ties = [0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5, 6]
    x = np.float32([[*ties, *np.negative(ties)]]) * 448
    found = COMPILERS[compiler](lambda x: NVFP4.quantize(x, [1]).data.astype("f"))(x)
    assert found[0, :8].tolist() == (-found[0, 8:]).tolist() == [0, 1, 1, 2, 2, 4, 4, 6]


def test_both_passes_of_nvfp4_see_one_weight():
    w, eye = W[:32, :32], np.eye(32, dtype="f")
    with pytest.warns(policies.EmulationWarning, match="emulated on this chip"):
        result, _, of_input = jax.jit(both_passes("nvfp4"))(w, eye, eye)
    np.testing.assert_allclose(result, in_nvfp4(w, height=16), rtol=1e-6)
    np.testing.assert_allclose(of_input.T, result, rtol=1e-6)


def test_nvfp4s_gradients_are_unbiased():
    """The random bits follow from the values, so each draw nudges those."""
    nudges = 1 + 1e-5 * np.random.default_rng(1).normal(size=(1024, 32, 32)).astype("f")
    w, x, g = W[:32, :32], X[:32, :32], G[:32, :32] ** 3
    draws = optimised_jit(jax.vmap(both_passes("nvfp4"), (None, None, 0)))(w, x, g * nudges)
    left, right = (np.kron(np.eye(2), hadamard.matrix(16, side)) for side in (0, 1))
    means = in_nvfp4((x.T @ right).astype("f")) @ (left.T @ g), g @ in_nvfp4(w, height=16).T
    for found, mean in zip(draws[1:], means, strict=True):
        one = relative_error(found[0], mean)
        assert 0.05 < one < 0.25
        assert relative_error(found.mean(0), mean) < 1.2 * one / 32


@pytest.mark.parametrize("size", [2, 16, 32, 64])
def test_the_rotation_is_hadamards_and_leaves_a_product_as_it_is(size):
    left, right = hadamard.matrix(size, 0), hadamard.matrix(size, 1)
    assert (left / left[:, :1] == scipy.linalg.hadamard(size)).all()
    assert (left @ right.T == np.eye(size)).all()
    product = hadamard.rotated(X, 1, size, 0) @ hadamard.rotated(W, 0, size, 1)
    assert relative_error(product, X @ W) < 1e-6


def in_int8(x, axis):
    scale = np.abs(x).max(axis, keepdims=True) / 127
    return np.round(x / scale) * scale


def in_fp8(x, axis, dtype=jnp.float8_e4m3fn):
    scale = np.abs(x).max(axis, keepdims=True) / np.float32(jnp.finfo(dtype).max)
    return (x / scale).astype(dtype).astype("f") * scale


@pytest.mark.parametrize("compiler", COMPILERS)
def test_rotated_int8_matches_numpy(compiler):
    result, of_weight, of_input = COMPILERS[compiler](both_passes("int8_rotated"))(W, X, G)
    x, w = X @ hadamard.matrix(64, 0), hadamard.matrix(64, 1).T @ W
    assert relative_error(result, in_int8(x, 1) @ in_int8(w, 0)) < 1e-3
    assert relative_error(of_weight, X.T @ G) < 1e-6
    assert 0.003 < relative_error(of_input, G @ in_int8(W, 1).T) < 0.012


@pytest.mark.parametrize("width", [64, 48])
def test_the_rotation_cures_an_outlier(width):
    x, w = X[:, :width].copy(), W[:width].copy()
    x[:, 3], w[3] = 100, w[3] / 100
    plain, rotated = (jax.jit(both_passes(x_))(w, x, G)[0] for x_ in ("int8", "int8_rotated"))
    assert relative_error(rotated, x @ w) < 0.8 * relative_error(plain, x @ w)


@pytest.mark.parametrize("compiler", COMPILERS)
def test_fp8_by_row_matches_numpy(compiler):
    x = X * 2 ** np.linspace(-16, 16, 64, dtype="f")[:, None]
    result, of_weight, of_input = COMPILERS[compiler](both_passes("rowwise"))(W, x, G)
    # A compiler that drops the casts to fp8 must only make the result more exact.
    expected = in_fp8(x, 1) @ in_fp8(W, 0) if compiler == "cpu" else x @ W
    assert max(map(relative_error, result, expected)) < 0.01
    assert relative_error(of_weight, in_fp8(x, 1).T @ G) < 0.08
    assert relative_error(of_input, G @ in_fp8(W, 0).T) < 0.08


@pytest.mark.parametrize("scaling", ["nvfp4", "int8_rotated"])
def test_a_wide_forward_pass_keeps_the_narrow_backward_one(scaling):
    result, *grads = jax.jit(both_passes(scaling, policies.wide_forward()))(W, X, G)
    assert relative_error(result, X @ W) < 1e-6
    assert relative_error(grads, jax.jit(both_passes(scaling))(W, X, G)[1:]) < 1e-6


@pytest.mark.slow
@pytest.mark.parametrize("name", ["collage_int8", "collage_fp8", "collage_nvfp4"])
def test_thousands_of_small_steps_reach_the_least_squares_weights(name):
    """Each step is far under one code of the weight, and most are under a bfloat16's last place."""
    policy, start = policies.get(name), W[:32, :32]
    target, tx = start * 1.5, policy.wrap(optax.sgd(optax.linear_schedule(3e-3, 0, 3000)))

    def loss(params, x):
        return jnp.sum((x @ params["w"] - jax.lax.stop_gradient(x @ target)) ** 2) / len(x)

    def step(carry, key):
        _, grads = policy.value_and_grad(loss)(*carry, jax.random.normal(key, (32, 32)))
        return policy.update(tx, grads, *carry[::-1]), None

    first, keys = (policy.cast({"w": start}), tx.init({"w": start})), jax.random.key(0)
    run = optimised_jit(lambda first: jax.lax.scan(step, first, jax.random.split(keys, 3000))[0])
    error = relative_error(policies.full_precision(*run(first)), {"w": target})
    # It starts a third away, and must end within what one rounding of the weight would cost.
    assert error < {"collage_int8": 0.005, "collage_fp8": 0.027, "collage_nvfp4": 0.11}[name]


class Layers(nnx.Module):
    def __init__(self, head):
        rngs = nnx.Rngs(0)
        self.embed, self.router = nnx.Embed(32, 16, rngs=rngs), nnx.Linear(16, 16, rngs=rngs)
        self.layers = nnx.List(nnx.Linear(16, 16, rngs=rngs) for _ in range(10))
        self.lm_head = nnx.Linear(16, 32, rngs=rngs) if head else None

    def __call__(self, ids):
        x = self.router(self.embed(ids))
        for layer in self.layers:
            x = layer(x)
        return (self.lm_head or self.embed.attend)(x).sum()


@pytest.mark.parametrize(
    ("name", "head", "wide"),
    [
        ("collage_fp8", True, ["lm_head"]),
        ("collage_scalify", False, ["embed"]),
        ("collage_nvfp4", False, ["embed", "layers/8", "layers/9"]),
        ("collage_int8", True, []),
        ("scalify_fp8", True, []),
    ],
)
def test_what_each_preset_leaves_wide(name, head, wide):
    policy = policies.get(name)
    model, optimizer = nnx.eval_shape(lambda: policy.prepare(Layers(head), optax.sgd(1)))
    sizes = collections.defaultdict(set)
    for each in policies.report(Layers.__call__, model, optimizer, np.arange(16)).matmuls:
        sizes[each.path.rpartition("/")[0]].add(jnp.dtype(each.operands[0]).itemsize)
    assert sorted(path for path, found in sizes.items() if 1 not in found) == [*wide, "router"]


@pytest.mark.parametrize(
    ("shapes", "wide"),
    [
        ({f"Net_0/Block_{n}/Dense_{k}/w": (4, 4) for n in range(3) for k in range(5)}, "Block_2"),
        ({"blocks/Dense_0/w": (9, 4, 8), "blocks/Dense_1/w": (9, 8, 4), "head/w": (4, 4)}, "head"),
        ({"multi_head/query/kernel": (4, 4), "to_logits/kernel": (4, 4)}, "logits"),
        ({"mlp/output/kernel": (4, 4), "params/output/kernel": (4, 4)}, "params"),
    ],
)
def test_heads_and_last_layers_are_known_by_common_names(shapes, wide):
    spared = Spared({name: np.ones(shape) for name, shape in shapes.items()})
    found = [name for name in shapes if spared(policies.get("collage_nvfp4").fp8, name)]
    assert found == [name for name in shapes if wide in name]


def test_fp8_by_row_scales_a_convolution_by_tensor():
    def convolved(scaling):
        layer = nnx.Conv(8, 4, (3,), rngs=nnx.Rngs(0))
        return Policy(fp8=Fp8(scaling=scaling), strict=True).apply(layer)(X.reshape(-1, 8, 8))

    np.testing.assert_array_equal(convolved("rowwise"), convolved("current"))
