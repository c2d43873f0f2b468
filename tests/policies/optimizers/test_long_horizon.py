"""Thousands of steps under every compensated preset, against float32 Optax."""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import policies
from policies import scaling, storage
from policies.optimizers.gradients import Gradients
from tests.excess_precision import COMPILERS
from tests.helpers import mostly_slow, optimised_jit


def formats_of(name):
    return tuple(vars(policies.get(name).formats).values())


def is_compensated(name):
    weights = storage.get(formats_of(name)[0])
    return weights.is_random or weights.dtypes.low is not None


# One preset for each set of formats.
COMPENSATED = list({formats_of(n): n for n in policies.names()[::-1] if is_compensated(n)}.values())
RATES = (1e-7, 1e-5, 1e-2)
SIZES = (1e-3, 0.1, 10.0)
SHAPE = (32, 16)


def noise(step):
    return jax.random.normal(jax.random.key(step), SHAPE)


def leaning(step):
    return 1e-3 * (noise(step) + 0.3)


GRADIENTS = {
    "noisy": leaning,
    "every 89 steps": lambda step: jnp.where(step % 89 == 0, leaning(step) + 2e-3, 0),
    "every 64 steps": lambda step: jnp.where(step % 64 == 0, leaning(step) + 2e-3, 0),
    "sparse": lambda step: jnp.where(noise(step + 2**20) > 2, leaning(step) + 1e-3, 0),
    "spiking": lambda step: leaning(step) * jnp.where(noise(step + 2**20) > 3.5, 100, 1),
    "decay alone": lambda step: jnp.zeros(SHAPE),
}


def as_given(policy, grads):
    """Gradients as the policy's backward pass would hand them over, but not in fp8."""
    if Gradients.needed_by(policy):
        return Gradients(scaling.as_scaled(grads, "float32"))
    return policy.cast(grads)


def run(name, tx, start, gradient, steps, compile=jax.jit):
    """The weights at the start and at the end. With no `name`, under Optax alone."""
    policy = name and policies.get(name)
    tx = policy.wrap(tx) if name else tx

    def step(carry, index):
        params, state = carry
        grads = jax.tree.map(lambda g: jax.lax.reduce_precision(g, 8, 7), gradient(index))
        if name:
            return policy.update(tx, as_given(policy, grads), state, params), None
        updates, state = tx.update(grads, state, params)
        return (optax.apply_updates(params, updates), state), None

    first = (policy.cast(start) if name else start, tx.init(start))
    last = compile(lambda carry: jax.lax.scan(step, carry, jnp.arange(steps))[0])(first)
    return [policies.full_precision(*end) if name else end[0] for end in (first, last)]


def moved(name, tx, start, gradient, steps, compile=optimised_jit):
    return difference(*run(name, tx, start, gradient, steps, compile))


def difference(first, last):
    """By NumPy: XLA would fuse the product that made `first`, and find its rounding error."""
    return jax.tree.map(lambda a, b: np.asarray(b, np.float64) - np.asarray(a), first, last)


def share(ours, reference):
    """How far `ours` goes along `reference`."""
    return np.vdot(ours, reference) / np.vdot(reference, reference)


def error(ours, reference):
    return np.linalg.norm(ours - reference) / np.linalg.norm(reference)


def weights_of(size, shape=SHAPE):
    return size * np.random.default_rng(0).uniform(0.5, 1.5, shape).astype(np.float32)


CASES = list(itertools.product(GRADIENTS, RATES, SIZES))


@functools.cache
def moves(name):
    """For each of `CASES`, how far each weight moved."""

    def one(kind, rate, size):
        def gradient(step):
            return jnp.stack([fn(step) for fn in GRADIENTS.values()])[kind]

        tx = optax.adamw(rate, weight_decay=0.01)
        return run(name, tx, weights_of(1) * size, gradient, 2000)

    kinds, rates, sizes = zip(*CASES, strict=True)
    kinds = [list(GRADIENTS).index(kind) for kind in kinds]
    return difference(*optimised_jit(jax.vmap(one))(*map(np.array, (kinds, rates, sizes))))


def failures(name):
    """The cases that moved 10% more or less than float32's, and how many could be judged."""
    weights, failed, judged = storage.get(formats_of(name)[0]), [], 0
    for case, ours, reference in zip(CASES, moves(name), moves(None), strict=True):
        start = weights_of(case[2])
        last_place = 4 * np.abs(weights.store(start).read() - start).mean()
        if np.abs(reference).sum() < 200 * last_place + 1e-30:
            continue  # too few weights should have moved to tell
        judged += 1
        chance = 4 * np.std(ours - reference) / np.sqrt(ours.size) / np.abs(reference).mean()
        if abs(share(ours, reference) - 1) > 0.1 + min(chance, 0.2):
            failed.append((*case, share(ours, reference)))
    return failed, judged


@pytest.mark.slow
@pytest.mark.parametrize("name", COMPENSATED)
def test_every_small_update_lands(name):
    failed, judged = failures(name)
    assert not failed
    assert judged > len(CASES) / 2


@pytest.mark.slow
def test_that_would_find_a_pair_that_rounds_to_nearest(monkeypatch):
    formats = {"weights": "bfloat16_pair", "first_moment": "float32", "second_moment": "float32"}
    nearest = policies.get("bf16").replace(optimizer=formats)
    monkeypatch.setitem(policies.presets.PRESETS, "nearest", nearest)
    assert any(found < 0.5 for *_, found in failures("nearest")[0])


@pytest.mark.parametrize("compile", COMPILERS.values(), ids=COMPILERS)
@pytest.mark.parametrize("name", mostly_slow(["collage_plus", "collage_light"], "collage_plus"))
def test_a_gain_of_1_follows_a_fine_tuning_rate(name, compile):
    case = (optax.adamw(1e-5), jnp.ones(SHAPE), lambda step: 1e-3 * (noise(step) - 0.1), 5000)
    assert share(moved(name, *case, compile), moved(None, *case)) == pytest.approx(1, abs=0.1)


@pytest.mark.parametrize("name", ["collage_plus", "collage_light"])
def test_decay_alone_shrinks_the_weights(name):
    case = (optax.adamw(3e-4, weight_decay=0.01), weights_of(0.03), GRADIENTS["decay alone"], 5000)
    assert share(moved(name, *case), moved(None, *case)) == pytest.approx(1, abs=0.1)


def test_lights_second_moment_decays_at_a_high_beta():
    def shrinking(step):
        return leaning(step) * jnp.where(step < 500, 1, 0.1)

    case = (optax.adamw(2e-5, b2=0.999), weights_of(0.02), shrinking, 5000)
    assert share(moved("collage_light", *case), moved(None, *case)) == pytest.approx(1, abs=0.05)


@pytest.mark.slow
def test_no_period_of_multi_steps_resonates():
    def missed(period):
        tx = optax.MultiSteps(optax.adamw(1e-5), period)
        case = (tx, weights_of(0.02), lambda step: 1e-3 * noise(step // period), 200 * period)
        return error(moved("collage_6byte", *case), moved(None, *case))

    assert max(missed(34), missed(89)) < 1.5 * missed(1)


@pytest.mark.parametrize("name", ["collage_6byte", "stochastic"])
def test_no_period_of_gradients_resonates(name):
    @functools.partial(jax.jit, static_argnums=0)
    def after(name, period):
        def gradient(step):
            return jnp.where((step % period == 0) & (step < 30 * period), 1e-3, jnp.zeros(SHAPE))

        first, last = run(name, optax.adamw(1e-5, b1=0), weights_of(0.02), gradient, 30 * 144)
        return last - first

    errors = [error(after(name, p), after(None, p)) for p in (100, 34, 55, 64, 89, 128, 144)]
    assert max(errors) < 2 * errors[0]


@pytest.mark.parametrize("name", ["collage_8bit", "collage_6byte", "collage_5byte"])
def test_a_huge_gradient_does_not_fling_its_block_away(name):
    rate, policy = 1e-3, policies.get(name)
    tx = policy.wrap(optax.adam(rate))

    def step(carry, index):
        grads = (1e-6 * noise(index)).at[0].mul(jnp.where(index == 200, 1e10, 1))
        new = policy.update(tx, policy.cast(grads), *carry[::-1])
        return new, jnp.abs(policies.full_precision(*new) - policies.full_precision(*carry))[1:]

    start = weights_of(0.02)
    _, steps = jax.lax.scan(step, (policy.cast(start), tx.init(start)), jnp.arange(400))
    assert float(steps.max()) < 8 * rate


@pytest.mark.slow
@pytest.mark.parametrize("name", ["collage_8bit", "collage_6byte", "collage_5byte"])
def test_a_rounded_second_moment_leaves_the_rate_as_it_is(name):
    """Its noise would make 1/√v too large on average, which acts as a higher rate."""

    def steady(step):
        return 1e-3 * (jax.random.normal(jax.random.key(step), (64, 64)) + 1)

    case = (optax.adam(1e-4), weights_of(0.02, (64, 64)), steady, 3000)
    assert share(moved(name, *case), moved(None, *case)) == pytest.approx(1, abs=0.002)


# In these weights every fourth expert is busy throughout. The next is idle for a long time, and the
# one after it has had no token until then. A bias's blocks run across its experts.
EXPERTS = {"kernel": (1, 4, 32, 4), "bias": (1, 32, 16)}
BUSY, IDLE, UNUSED = (np.s_[..., first::4, :] for first in range(3))
CHUNK, LEAVES, RETURNS, ENDS = 100, 5, 35, 37  # the last three count chunks
RATE = 1e-3
# Each has Adam's b2, the size of a gradient, and the weight decay.
SETTINGS = [(0.999, 1e-3, 0.0), (0.95, 1.0, 0.0), (0.99, 1e-5, 0.1)]
FORMATS = list({formats_of(name): name for name in policies.names()[::-1]}.values())


@functools.cache
def experts_history(name):
    """After each chunk: the weights, their second moments, and the longest step that each took.

    Each has an array [setting, chunk, expert, element] for each weight. With no `name`, they are
    those of Optax alone.
    """
    policy = name and policies.get(name)

    def gradient(step, size, shape):
        role = np.arange(shape[1]).reshape(-1, *[1] * (len(shape) - 2)) % 4
        is_early, is_late = step < LEAVES * CHUNK, step >= RETURNS * CHUNK
        has_tokens = (role % 3 == 0) | is_late | (is_early & (role == 1))
        drawn = size * (jax.random.normal(jax.random.key(step), shape) + 0.3)
        return jax.lax.reduce_precision(jnp.where(has_tokens, drawn, 0), 8, 7)

    def one(b2, size, decay):
        tx = optax.adamw(RATE, b2=b2, weight_decay=decay)
        tx = policy.wrap(tx) if name else tx
        read = policies.full_precision if name else lambda params, _: params

        def step(carry, index):
            (params, state), longest = carry
            grads = {key: gradient(index, size, shape) for key, shape in EXPERTS.items()}
            if name:
                new = policy.update(tx, as_given(policy, grads), state, params)
            else:
                updates, after = tx.update(grads, state, params)
                new = optax.apply_updates(params, updates), after
            move = optax.tree.sub(read(*new), read(params, state))
            return (new, jax.tree.map(lambda a, b: jnp.maximum(a, abs(b)), longest, move)), None

        def chunk(carry, indices):
            (carry, longest), _ = jax.lax.scan(step, (carry, optax.tree.zeros_like(start)), indices)
            adam = (policies.optax_state(carry[1]) if name else carry[1])[0]
            return carry, (read(*carry), adam.nu, longest)

        start = {key: jnp.asarray(weights_of(0.02, shape)) for key, shape in EXPERTS.items()}
        first = (policy.cast(start) if name else start, tx.init(start))
        return jax.lax.scan(chunk, first, jnp.arange(ENDS * CHUNK).reshape(ENDS, CHUNK))[1]

    found = optimised_jit(lambda *settings: jax.lax.map(lambda each: one(*each), settings))(
        *np.float32(SETTINGS).T
    )
    return [
        {key: np.float64(x).reshape(*x.shape[:2], x.shape[3], -1) for key, x in tree.items()}
        for tree in found
    ]


def idle_faults(name):
    """The ways in which the experts under a preset stray from float32's."""
    found = set()
    for key in EXPERTS:
        ours, theirs = ([tree[key] for tree in experts_history(each)] for each in (name, None))
        found |= {fault for fault, is_met in idle_checks(ours, theirs).items() if not is_met}
    return found


def idle_checks(ours, theirs):
    (w, v, longest), (w32, v32, longest32) = ours, theirs

    def follows(who, first, last, settings=range(3), within=0.1):
        moves, moves32 = ((x[:, last - 1] - x[:, first - 1])[who] for x in (w, w32))
        return all(abs(share(moves[i], moves32[i]) - 1) < within for i in settings)

    def jump(who):
        return np.max(longest[:, RETURNS][who].max((1, 2)) / longest32[:, RETURNS][who].max((1, 2)))

    quiet = LEAVES + 2  # By then float32's momentum has died away.
    drift = np.abs(w[:2, RETURNS - 1] - w[:2, quiet - 1])
    return {
        "momentum": follows(IDLE, LEAVES, quiet, within=0.2),  # It is only a few bfloat16s long.
        "drift": max(drift[IDLE].max(), drift[UNUSED].max()) < 0.1 * RATE,
        "second moment": 0.6 < np.median(v[0, RETURNS - 1][IDLE] / v32[0, RETURNS - 1][IDLE]) < 1.4,
        "weight decay": all(follows(who, quiet, RETURNS, [2]) for who in (IDLE, UNUSED)),
        "stall": all(follows(who, RETURNS, ENDS) for who in (IDLE, UNUSED)),
        "jump": max(jump(IDLE), jump(UNUSED)) < 2,
        "neighbours": follows(BUSY, LEAVES, RETURNS),
    }


# Weights that are rounded to nearest lose small steps, whether their expert is idle or not. Under
# `bf16` the second moment doesn't decay either, which shows that these checks can fail.
LOST_ANYWAY = {
    "scalify_fp16_master": {"weight decay"},
    "scalify_fp8_state": {"weight decay"},
    "bf16_fp32_moments": {"weight decay", "momentum", "stall", "neighbours"},
    "bf16": {"weight decay", "momentum", "stall", "neighbours", "second moment"},
}


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name in FORMATS if name != "fp32"])
def test_an_idle_expert_neither_stalls_nor_jumps(name):
    assert idle_faults(name) == LOST_ANYWAY.get(name, set())
