"""Pairs against exact arithmetic. Float64 holds every sum and product used here exactly."""

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest

from policies import PolicyError, mcf
from policies.numerics import round_to
from tests.excess_precision import COMPILERS, with_excess_precision

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")
each_compiler = pytest.mark.parametrize("compile", COMPILERS.values(), ids=COMPILERS)
each_dtype = pytest.mark.parametrize("dtype", mcf.COMPONENT_DTYPES)


def exact(x):
    return np.asarray(x).astype(np.float64)


def nearest(x, dtype):
    return exact(np.asarray(x).astype(jnp.dtype(dtype)))


def total(pair):
    return exact(pair[0]) + exact(pair[1])


def all_values(dtype):
    size = jnp.dtype(dtype).itemsize
    values = np.arange(256**size, dtype=f"uint{8 * size}").view(jnp.dtype(dtype))
    return values[np.isfinite(exact(values))]


def operands(dtype):
    """Every two fp8 numbers; for 16 bits, seeded ones over 2^-20 to 2^20 or the whole range."""
    values = all_values(dtype)
    if values.itemsize == 1:
        return [grid.ravel() for grid in np.meshgrid(values, values)]
    if dtype == "bfloat16":
        size = np.abs(exact(values))
        values = values[(size == 0) | ((size > 2.0**-20) & (size < 2.0**20))]
    return np.random.default_rng(0).choice(values, (2, 200_000))


def pairs(dtype, seed):
    """Pairs whose products stay clear of overflow, and for fp8 all of them in that range."""
    rng = np.random.default_rng(seed)
    values = (rng.uniform(4, 16, 50_000) * rng.choice([-1, 1], 50_000)).astype(np.float32)
    return mcf.split(values, dtype)


def unit(dtype):
    return float(ml_dtypes.finfo(jnp.dtype(dtype)).eps) / 2


@each_compiler
@each_dtype
def test_round_to_agrees_with_a_cast_at_every_tie_and_beside_it(compile, dtype):
    values = np.sort(exact(all_values(dtype)))
    top = values[-1]
    ties = np.append((values[1:] + values[:-1]) / 2, top + (top - values[-2]) / 2).astype("float32")
    points = np.concatenate(
        [ties, np.nextafter(ties, np.inf), np.nextafter(ties, -np.inf), [np.inf, -np.inf, np.nan]]
    ).astype(np.float32)
    points = points[~(np.abs(points) < 2.0**-126)]  # XLA flushes float32's subnormals
    rounded = compile(lambda x: round_to(x, dtype))(points)
    np.testing.assert_array_equal(exact(rounded), nearest(points, dtype))


@each_compiler
@each_dtype
@pytest.mark.parametrize("operation", [mcf.two_sum, mcf.fast_two_sum])
def test_sums_are_error_free(compile, dtype, operation):
    a, b = operands(dtype)
    valid = np.isfinite(nearest(exact(a) + exact(b), dtype))
    if operation is mcf.fast_two_sum:
        valid &= np.abs(exact(a)) >= np.abs(exact(b))
    a, b = a[valid], b[valid]
    result = compile(operation)(a, b)
    assert result.high.dtype == result.low.dtype == jnp.dtype(dtype)
    np.testing.assert_array_equal(exact(result.high), nearest(exact(a) + exact(b), dtype))
    np.testing.assert_array_equal(total(result), exact(a) + exact(b))


@each_compiler
@each_dtype
def test_products_are_error_free_unless_the_error_underflows(compile, dtype):
    a, b = operands(dtype)
    valid = np.isfinite(nearest(exact(a) * exact(b), dtype))
    a, b = a[valid], b[valid]
    product = exact(a) * exact(b)
    result = compile(mcf.two_prod)(a, b)
    np.testing.assert_array_equal(exact(result.high), nearest(product, dtype))
    np.testing.assert_array_equal(exact(result.low), nearest(product - exact(result.high), dtype))
    roomy = np.abs(product) >= float(ml_dtypes.finfo(jnp.dtype(dtype)).tiny) / unit(dtype)
    assert roomy.mean() > 0.3
    np.testing.assert_array_equal(total(result)[roomy], product[roomy])


def exact_fast_two_sum(a, b, dtype):
    high = nearest(a + b, dtype)
    return high, nearest(b - nearest(high - a, dtype), dtype)


@pytest.mark.slow
@each_compiler
@pytest.mark.parametrize("dtype", ["float8_e4m3fn", "float8_e5m2"])
def test_grow_and_scale_on_every_fp8_pair_and_word(compile, dtype):
    high, low = operands(dtype)
    normalised = (nearest(exact(high) + exact(low), dtype) == exact(high)) & (exact(high) >= 0)
    words = all_values(dtype)[None, :]
    high, low = high[normalised, None], low[normalised, None]
    x, y, a = exact(high), exact(low), exact(words)
    grown, scaled = compile(lambda p, w: (mcf.grow(p, w), mcf.scale(p, w)))(
        mcf.Pair(high, low), words
    )

    for result, first, second in ((grown, x + a, y), (scaled, x * a, nearest(y * a, dtype))):
        head = nearest(first, dtype)
        tail = nearest(second + nearest(first - head, dtype), dtype)
        expected = exact_fast_two_sum(head, tail, dtype)
        valid = np.isfinite(expected[0])
        assert valid.mean() > 0.5
        np.testing.assert_array_equal(exact(result.high)[valid], expected[0][valid])
        np.testing.assert_array_equal(exact(result.low)[valid], expected[1][valid])


@each_compiler
@each_dtype
def test_pair_arithmetic_has_twice_the_precision(compile, dtype):
    a, b = pairs(dtype, 1), pairs(dtype, 2)
    small = (b.high.astype(jnp.float32) / 16).astype(dtype)
    results = compile(
        lambda a, b, small: (mcf.grow(a, small), mcf.scale(a, b.high), mcf.multiply(a, b))
    )(a, b, small)
    truths = (total(a) + exact(small), total(a) * exact(b.high), total(a) * total(b))
    for result, truth, bound in zip(results, truths, (2, 3, 8), strict=True):
        assert np.max(np.abs(total(result) / truth - 1)) <= bound * unit(dtype) ** 2


@each_compiler
def test_grow_takes_an_addend_larger_than_the_pair(compile):
    pair = mcf.split(jnp.float32(3e-4))
    result = compile(mcf.grow)(pair, jnp.bfloat16(1))
    assert total(result) == pytest.approx(1 + total(pair), abs=2.0**-19)


@each_compiler
@each_dtype
def test_split_and_merge(compile, dtype):
    values = np.random.default_rng(3).uniform(4, 200, 100_000).astype(np.float32)
    pair, merged = compile(lambda x: (p := mcf.split(x, dtype), mcf.merge(p)))(values)
    np.testing.assert_array_equal(exact(pair.high), nearest(values, dtype))
    np.testing.assert_array_equal(exact(pair.low), nearest(values - exact(pair.high), dtype))
    np.testing.assert_array_equal(exact(merged), total(pair))


def test_only_the_excess_precision_test_catches_a_naive_split():
    def naive(x):
        high = x.astype(jnp.bfloat16)
        return high, (x - high.astype(jnp.float32)).astype(jnp.bfloat16)

    x = jnp.float32(1 + 2**-10)
    assert [float(word) for word in jax.jit(naive)(x)] == [1, 2**-10]
    assert [float(word) for word in with_excess_precision(naive)(x)] == [1, 0]
    assert [float(word) for word in with_excess_precision(mcf.split)(x)] == [1, 2**-10]


def test_wrong_dtypes_are_refused():
    with pytest.raises(PolicyError, match="bfloat16 and float16"):
        mcf.two_sum(jnp.bfloat16(1), jnp.float16(1))
    with pytest.raises(PolicyError, match="component dtype 'float32'"):
        mcf.split(1.0, jnp.float32)
