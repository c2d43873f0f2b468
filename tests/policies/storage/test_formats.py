import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from policies import PolicyError, storage
from policies.numerics.blocking import block_axis
from policies.numerics.noise import random_bits, uniform
from tests.excess_precision import COMPILERS, with_excess_precision
from tests.helpers import bits, mostly_slow, relative_error

# The largest error of a tensor's norm that each format may make.
ERRORS = {
    "float32": 0,
    "bfloat16": 2**-8,
    "float16": 2**-11,
    "bfloat16_pair": 2**-16,
    "float16_pair": 2**-21,
    "bfloat16_stochastic": 2**-7,
    "bfloat16_pair_stochastic": 2**-15,
    "bfloat16_low8": 2**-15,
    "bfloat16_low3": 2**-10,
    "int5_ratio_block": 0.2,
    "int4_ratio_block": 0.3,
    "uint4_block": 0.6,  # squares of normals span so much that the codes lie 2 to 4 times apart
    "int8_block": 0.03,
    "uint8_block": 0.03,
    "float16_scaled": 2**-11,
    "float16_pair_scaled": 2**-21,
    "float16_peak_scaled": 2**-11,
    "float16_pair_stochastic": 2**-20,
    "float16_pair_scaled_stochastic": 2**-20,
    "float16_peak_scaled_stochastic": 2**-10,
}
RANDOM = [name for name in storage.names() if storage.get(name).is_random]
SQUARES = [name for name in storage.names() if storage.get(name).roles == ("second_moment",)]
each_format = pytest.mark.parametrize("name", storage.names())


def sample(name, shape, seed=0):
    values = np.random.default_rng(seed).normal(size=shape).astype(np.float32)
    return jnp.asarray(values**2 if name in SQUARES else values)


def write(stored, value, step=0, skip=False, decays=False):
    noise = random_bits(jnp.uint32(0), jnp.asarray(step), "w", value.shape, decays=decays)
    return stored.write(value, noise, jnp.asarray(skip))


@each_format
def test_excess_precision_changes_no_bit(name):
    def twice(first, second):
        stored = storage.get(name).store(first)
        rewritten = write(stored, stored.read() + second / 1000)
        return stored, rewritten, rewritten.read()

    inputs = sample(name, (64, 40)), sample(name, (64, 40), seed=1)
    assert bits(with_excess_precision(twice)(*inputs)) == bits(jax.jit(twice)(*inputs))


@each_format
@pytest.mark.parametrize(
    "shape", mostly_slow([(), (0, 3), (33,), (300, 5), (3, 3, 40, 2)], (), (300, 5))
)
def test_any_shape_round_trips(name, shape):
    value = sample(name, shape)

    @jax.jit
    def round_trips(value):
        format = storage.get(name)
        return format.store(value).read(), write(format.store(value * 0), value).read()

    for result in round_trips(value):
        assert result.shape == shape and result.dtype == jnp.float32
        assert value.size == 0 or relative_error(result, value) <= ERRORS[name]


@each_format
@pytest.mark.parametrize("compile", COMPILERS.values(), ids=COMPILERS)
def test_bits_stay_when_the_step_is_skipped_or_nothing_changes(name, compile):
    value = sample(name, (512, 64))
    rest = compile(
        lambda s: (write(s, jnp.full(value.shape, jnp.nan), 1, True), write(s, s.read(), 2))
    )
    fresh = storage.get(name).store(value)
    for stored in (fresh, jax.jit(write)(fresh, value * 1.1)):
        skipped, idle = rest(stored)
        assert bits(skipped) == bits(idle) == bits(stored)


@each_format
def test_a_format_says_truly_whether_it_is_random(name):
    value = sample(name, (64, 40))
    rewrite = jax.jit(lambda step: write(storage.get(name).store(value * 0), value, step))
    assert (bits(rewrite(0)) != bits(rewrite(1))) == storage.get(name).is_random


# uint4_block leans upward on purpose: see test_nibbles.py.
@pytest.mark.parametrize("name", [name for name in RANDOM if name != "uint4_block"])
@pytest.mark.parametrize("decays", [False, True])
def test_random_rounding_has_no_bias(name, decays):
    value = sample(name, (64,))
    empty = storage.get(name).store(value * 0)
    draws = jax.jit(jax.vmap(lambda step: write(empty, value, step, decays=decays).read()))(
        jnp.arange(20_000)
    )
    power = 1 / 8 if name == "uint8_block" else 1  # its code is unbiased, and not its value
    errors = np.asarray(draws, np.float64) ** power - np.asarray(value, np.float64) ** power
    assert errors.std(axis=0).mean() > 0
    assert np.all(
        np.abs(errors.mean(axis=0)) <= 5 * errors.std(axis=0) / np.sqrt(len(errors)) + 1e-9
    )


@pytest.mark.slow
@pytest.mark.parametrize("name", [n for n in RANDOM if "weights" in storage.get(n).roles])
def test_steps_far_below_the_last_place_add_up(name):
    def step(stored, index):
        return write(stored, stored.read() - 2.0**-20, index), None

    start = storage.get(name).store(jnp.ones(4096))
    end, _ = jax.lax.scan(step, start, jnp.arange(8192))
    assert float(1 - end.read().mean()) == pytest.approx(2**-7, rel=0.05)


@pytest.mark.parametrize(
    "name", [n for n in storage.names() if storage.get(n).dtypes.word == "bfloat16"]
)
def test_non_finite_values_stay_non_finite(name):
    value = jnp.array([jnp.inf, -jnp.inf, jnp.nan, 0, 3e38])
    result = write(storage.get(name).store(jnp.ones(5)), value).read()
    assert jnp.isfinite(result).tolist() == [False, False, False, True, True]


def test_the_8bit_low_word_leaves_the_nearest_high_word():
    value = sample("", (100_000,))
    format = storage.get("bfloat16_low8")
    assert bits(format.store(value).word) == bits(value.astype(jnp.bfloat16))
    stored = write(format.store(value * 0), value)
    distance = jnp.abs(stored.word.astype(jnp.float32) - stored.read())
    assert jnp.all(distance <= jnp.abs(stored.read().astype(jnp.bfloat16) - stored.read()))


@pytest.mark.parametrize("name", SQUARES)
def test_a_small_second_moment_never_becomes_zero(name):
    value = jnp.array([1.0, 1e-30, 0.0] + [1e-12] * 29)
    result = write(storage.get(name).store(value * 0), value).read()
    assert (result > 0).tolist() == (value > 0).tolist()


@pytest.mark.parametrize(
    ("shape", "axis"),
    [
        ((2048, 8192), 0),
        ((24, 16), 1),
        ((24, 2048, 8192), 1),
        ((32, 4096), 1),
        ((2, 64, 2, 32), 1),
        ((7,), 0),
    ],
)
def test_blocks_avoid_the_last_axis_and_a_stack_of_layers(shape, axis):
    assert block_axis(shape) == axis


def test_noise_is_uniform_and_differs_by_seed_name_and_role():
    def draw(seed, step, name, role=""):
        noise = random_bits(jnp.uint32(seed), jnp.int32(step), name, (300, 400), role=role)
        return np.asarray(uniform(noise))

    base = draw(0, 0, "a")
    counts, _ = np.histogram(base, bins=100, range=(0, 1))
    assert np.sum((counts - 1200) ** 2 / 1200) < 150
    neighbours = [np.roll(base, 1, 0), np.roll(base, 1, 1)]
    for other in [draw(1, 0, "a"), draw(0, 0, "b"), draw(0, 0, "a", "mu"), *neighbours]:
        assert abs(np.corrcoef(base.ravel(), other.ravel())[0, 1]) < 0.015
    np.testing.assert_array_equal(base, draw(0, 0, "a"))


def test_the_errors_of_like_steps_cancel():
    """Independent draws would leave each element about 9 places from the true sum."""

    def step(stored, index):
        return write(stored, stored.read() + 0.3 * 2.0**-7, index), None

    start = storage.get("bfloat16_stochastic").store(jnp.ones(999))
    end, _ = jax.lax.scan(step, start, jnp.arange(400))
    assert np.abs((end.read() - 1) * 2**7 - 120).max() <= 3


@pytest.mark.parametrize("name", RANDOM)
@pytest.mark.parametrize("spec", mostly_slow([("x", None), (None, "x")], (None, "x")))
def test_the_mesh_changes_no_bit(name, spec):
    value = sample(name, (304, 48))
    encode = jax.jit(lambda value: write(storage.get(name).store(value * 0), value))
    sharding = NamedSharding(Mesh(jax.devices(), ("x",)), PartitionSpec(*spec))
    assert bits(encode(jax.device_put(value, sharding))) == bits(encode(value))


def test_a_name_is_registered_once():
    with pytest.raises(PolicyError, match="exists"):
        storage.register(storage.Format("bfloat16", storage.Words("float16")))
