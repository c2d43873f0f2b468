"""The served formats, against the `gguf` package and against exact arithmetic."""

import dataclasses
import functools

import gguf
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from policies import PolicyError
from policies.extend import serving
from policies.numerics import block_scales, served
from tests.excess_precision import with_excess_precision
from tests.helpers import bits, mostly_slow, optimised_jit

NAMES = serving.FORMATS.names()
SHAPE = (64, 128)


def matrix(seed=0):
    """Rows of many sizes. Half hold bfloat16 values, which are often tied between two codes."""
    rng = np.random.default_rng(seed)
    x = np.float32(rng.normal(size=SHAPE) * 2.0 ** rng.uniform(-8, -2, (SHAPE[0], 1)))
    x[::2] = x[::2].astype("bfloat16")
    return x


def steps_of(quantized):
    """Each element's scale, in float64."""
    scale = quantized.scale
    if isinstance(scale, serving.Quantized):
        scale = np.float64(scale.data) * np.float64(scale.scale)
    return np.repeat(np.float64(scale), SHAPE[1] // scale.shape[1], axis=1)


def value_of(quantized):
    return np.asarray(quantized.data).astype("f8") * steps_of(quantized)


def plain(x, name, choose):
    """`x` in a format whose scales aren't searched."""
    format = dataclasses.replace(serving.FORMATS[name], choose=choose)
    exponent = served.tensor_exponent(x, format, (0, 1))
    return jax.jit(served.encoded, static_argnums=1)(x, format, exponent)


@pytest.mark.parametrize("name", ["q4_0", "q8_0"])
def test_with_plain_scales_gguf_rounds_alike_but_for_ties(name):
    blocks = matrix().reshape(-1, 32)
    x = blocks[blocks.max(1) != -blocks.min(1)]  # In Q4_0, such a tie chooses the scale's sign.
    kind = gguf.GGMLQuantizationType[name.upper()]
    packed = gguf.quants.quantize(x, kind)
    ours = (
        plain(x, name, block_scales.by_signed_peak) if name == "q4_0" else serving.quantize(x, name)
    )
    assert bits(ours.scale) == bits(packed[:, :2].copy().view("float16"))
    differs = ours.dequantize() != gguf.quants.dequantize(packed, kind)
    units = np.float64(x) / np.abs(x).max(1, keepdims=True) * {"q4_0": 8, "q8_0": 127}[name]
    np.testing.assert_allclose(units[differs] % 1, 0.5, atol=2e-5)


@pytest.mark.parametrize("name", ["q4_0", "int4", "nvfp4", "fp8"])
def test_each_code_is_the_nearest_under_its_scale(name):
    x, format = matrix(), serving.FORMATS[name]
    quantized = serving.quantize(x, name)
    assert quantized.data.dtype == format.codes
    assert jax.tree.leaves(quantized.scale)[0].dtype == format.scales
    codes = np.arange(256 if name == "fp8" else 16, dtype="uint8").view(format.codes).astype("f8")
    codes, steps = codes[np.isfinite(codes)], steps_of(quantized)
    least = np.abs(x[..., None] - codes * steps[..., None]).min(-1)
    np.testing.assert_array_equal(np.abs(x - value_of(quantized)), least)
    np.testing.assert_array_equal(quantized.dequantize(), value_of(quantized))
    assert name == "q4_0" or (steps > 0).all()
    if name == "fp8":
        np.testing.assert_allclose(np.abs(x / steps).max(1), 448, rtol=2**-8)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "block", "choose"),
    [
        ("q4_0", 32, block_scales.by_signed_peak),
        ("int4", 128, block_scales.by_range),
        ("nvfp4", 16, block_scales.by_range),
    ],
)
def test_the_search_lowers_the_error_and_harms_no_block(name, block, choose):
    x = matrix()
    searched, unsearched = (
        np.square(x - value_of(each)).reshape(-1, block).sum(1)
        for each in (serving.quantize(x, name), plain(x, name, choose))
    )
    assert (searched / unsearched).max() < 1.02
    assert (searched / unsearched).mean() < 0.93


@pytest.mark.parametrize("name", NAMES)
def test_the_order_of_a_blocks_sums_changes_no_bit(name):
    x = matrix()
    backwards = serving.quantize(x[:, ::-1], name).dequantize()
    np.testing.assert_array_equal(backwards[:, ::-1], serving.quantize(x, name).dequantize())


@pytest.mark.parametrize("name", mostly_slow(NAMES, "q8_0"))
def test_every_compiler_and_the_forward_pass_give_the_same_bits(name):
    format = serving.FORMATS[name]

    def both(x):
        narrow = x.astype("bfloat16")
        wide = served.as_float32(narrow).T
        exponent = served.tensor_exponent(wide, format, (0, 1))
        return serving.quantize(narrow, name).dequantize(), served.rounded(
            wide, format, 0, exponent
        ).T

    expected = value_of(serving.quantize(matrix().astype("bfloat16").astype("f4"), name))
    for compiled in (with_excess_precision(both), optimised_jit(both)):
        for value in compiled(matrix()):
            np.testing.assert_array_equal(value, expected)


@pytest.mark.parametrize("name", NAMES)
def test_a_weight_on_the_grid_stays_there(name):
    x = matrix()
    x[:16] *= np.float32(2.0 ** -np.arange(16))[:, None]  # These reach the least scales.
    x[16:32] **= 3  # These have outliers.
    x[32:48, 1:] = 0
    once = serving.quantize(x, name).dequantize()
    np.testing.assert_array_equal(serving.quantize(once, name).dequantize(), once)


@pytest.mark.parametrize("name", NAMES)
def test_zero_tiny_huge_and_non_finite_blocks(name):
    x = matrix()
    x[0], x[1], x[2, 5], x[3, 5] = 0, 1e-40, np.nan, -np.inf
    value = np.asarray(serving.quantize(x, name).dequantize())
    assert not value[:2].any()
    assert np.isnan(value[2:4, :16]).all()
    np.testing.assert_array_equal(
        value[4:], serving.quantize(np.where(np.isfinite(x), x, 0), name).dequantize()[4:]
    )
    for factor in (np.float32(2.0**-60), np.float32(2.0**100)):
        value = serving.quantize(matrix() * factor, name).dequantize()
        if serving.FORMATS[name].scales != "float16":
            np.testing.assert_array_equal(
                value / factor, serving.quantize(matrix(), name).dequantize()
            )
        else:
            np.testing.assert_array_equal(value, 0 if factor < 1 else np.nan)


def test_matrices_that_are_fused_share_a_scale_that_is_a_power_of_two():
    small, large = matrix(), matrix(1) * np.float32(2000)
    scales = [serving.quantize(x, "nvfp4", np.abs(large).max()).scale for x in (small, large)]
    assert scales[0].scale == scales[1].scale
    assert np.frexp(scales[0].scale)[0] == 0.5
    assert 100 < np.float32(scales[1].data).max() <= 448
    assert np.float32(scales[0].data).min() == 2**-6


def test_blocks_must_be_whole():
    groups = [
        jax.eval_shape(functools.partial(serving.quantize, format="int4"), np.ones((2, n)))
        for n in (1536, 576, 96)
    ]
    assert [each.scale.shape[1] for each in groups] == [12, 9, 3]
    with pytest.raises(PolicyError, match="q4_0 can't hold this matrix: it has 48 inputs"):
        serving.quantize(jnp.ones((2, 48)), "q4_0")


def test_base_plus_adapter_has_the_same_bits_in_any_order_of_the_sum():
    rng = np.random.default_rng(0)
    a, b = np.float32(rng.normal(size=(64, 16))), np.float32(rng.normal(size=(16, 128)))
    add, order = functools.partial(serving.plus_low_rank, scale=0.3), rng.permutation(16)
    total = jax.jit(add)(matrix(), a, b)
    assert bits(total) == bits(optimised_jit(add)(matrix(), a[:, order], b[order]))
    np.testing.assert_allclose(total, matrix() + 0.3 * np.float64(a) @ b, atol=3e-5)
