"""`scalify` changes no result in float32, and keeps float16 in range at any scale."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from jax import lax
from jax.ad_checkpoint import checkpoint_name
from jax.experimental.layout import Layout, with_layout_constraint
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import policies
from policies import PolicyError, scaling
from policies.compute import layout
from policies.scaling import ScaledArray, as_scaled, scalify, unscale
from policies.scaling.rules import REGISTRY
from tests.excess_precision import with_excess_precision
from tests.helpers import bits, equations, mostly_slow, operand_dtypes, relative_error
from tests.policies import models
from tests.policies.compute.test_transform import DIFFERENTIABLE, FORWARD_ONLY

ROWS = np.array([3, 0, 3])
BY_ROW = NamedSharding(Mesh(jax.devices(), ("x",)), PartitionSpec("x"))


def unit(x):
    return x / jnp.abs(x).max()


def image(x):
    return x[None, :, :, None]


def on_each_device(a, row, check_vma):
    def exchange(a, row):
        rows = lax.all_gather(a * row, "x", tiled=True) + lax.psum(a, "x").sum(0)
        a = lax.ppermute(lax.psum_scatter(rows, "x", tiled=True), "x", [(0, 1), (1, 0)])
        return lax.all_to_all(a, "x", 1, 0, tiled=True)

    specs = {"in_specs": (BY_ROW.spec, PartitionSpec()), "out_specs": BY_ROW.spec}
    return jax.shard_map(exchange, mesh=BY_ROW.mesh, check_vma=check_vma, **specs)(a, row)


FUNCTIONS = {
    "sums": lambda a, b: [a + b, a - b, -a, abs(a), jnp.maximum(a, b), jnp.minimum(a, 0)],
    "products": lambda a, b: [a * b, a * 3e-9, a / (abs(b) + abs(b).max()), jnp.square(a), a**3],
    "roots": lambda a, b: [jnp.sqrt(a * a), lax.rsqrt(a * a + abs(a).max() ** 2), jnp.cbrt(a)],
    "gates": lambda a, b: [
        f(unit(a)) for f in (jnp.tanh, lax.erf, jnp.sin, jnp.atan, jnp.expm1, lax.logistic)
    ],
    "others": lambda a, b: [
        f(unit(a) / 2) for f in (jnp.exp, jnp.exp2, jnp.cos, lax.erfc, lax.erf_inv, jnp.log1p)
    ],
    "logs": lambda a, b: [
        jnp.log(abs(a)),
        jnp.sign(a),
        2.5 ** unit(a),
        jax.nn.log_softmax(unit(a)),
    ],
    "choices": lambda a, b: [jnp.where(a > 0, a, b), lax.clamp(-abs(b), a, abs(b)), a * (b > 0)],
    "moves": lambda a, b: [
        a.T.reshape(4, 16)[::-1, 2:],
        jnp.squeeze(a[None]),
        a[ROWS],
        *jnp.split(a, 2),
        *jnp.unstack(a),
        jnp.tile(a, 2),
    ],
    "joins": lambda a, b: [
        jnp.concatenate([a, b]),
        jnp.stack([a, b]),
        jnp.pad(a, 1),
        lax.dynamic_update_slice(a, b[:2], (1, 0)),
    ],
    "slices": lambda a, b: [
        lax.dynamic_slice(a, (jnp.int32(1), 0), (2, 2)),
        a.at[ROWS].add(b[:3]),
        a.at[ROWS[:2]].set(b[:2]),
    ],
    "experts": lambda a, b: [
        product(a, b.reshape(2, 8, 4), jnp.array([5, 3]))
        for product in (lax.ragged_dot, policies.grouped_matmul)
    ],
    "shards": lambda a, b: [on_each_device(a, b[0], check_vma) for check_vma in (True, False)],
    "reductions": lambda a, b: [
        a.sum(0),
        a.max(0),
        a.min(),
        a.cumsum(1),
        lax.cummax(a),
        lax.cummin(a),
        (a * a).mean(1),
    ],
    "pools": lambda a, b: (
        [pool(image(a), (2, 2), (2, 2)) for pool in (nnx.max_pool, nnx.avg_pool)]
        + [lax.reduce_window(a, jnp.inf, lax.min, (2, 2), (2, 2), "VALID")]
    ),
    "matmuls": lambda a, b: [
        a @ b,
        jnp.einsum("bij,bjk->bik", a.reshape(2, 4, 8), b.reshape(2, 8, 4)),
    ],
    "convolution": lambda a, b: [lax.conv(a[None, None], b[None, None, :3, :3], (1, 1), "SAME")],
    "marks": lambda a, b: [
        jnp.copy(a),
        a + lax.stop_gradient(layout.keep_rows(b)),
        checkpoint_name(a, "a"),
        lax.optimization_barrier(a),
        lax.with_sharding_constraint(a, BY_ROW),
        with_layout_constraint(a, Layout((0, 1))),
    ],
    "made": lambda a, b: [
        a * jnp.arange(8.0),
        a * jnp.arange(8),
        a * jax.random.normal(jax.random.key(0), (8,)),
    ],
    "hints": lambda a, b: [
        scaling.set_scale(a, scaling.get_scale(a) * 2),
        scaling.rescale(a, gradient="max"),
        scaling.cast(a, "float32"),
    ],
}
STEPS = {
    "steps": lambda a, b: [f(unit(a) * 99.3) + a for f in (jnp.floor, jnp.ceil, jnp.round)],
    "precision": lambda a, b: [lax.reduce_precision(a, 8, 10)],
}


def with_gradients(fn):
    def both(a, b):
        outputs, pullback = jax.vjp(fn, a, b)
        return outputs, pullback([unit(y) for y in outputs])

    return both


def operands(seed, spread):
    rng = np.random.default_rng(seed)
    scale = 2.0 ** rng.integers(-spread, spread + 1)
    return [(rng.normal(size=(8, 8)) * scale * rng.uniform(1, 4)).astype("f") for _ in "ab"]


def errors(results, expected):
    pairs = zip(jax.tree.leaves(unscale(results)), jax.tree.leaves(expected), strict=True)
    return [relative_error(r, e) if np.any(e) else float(np.abs(r).max()) for r, e in pairs]


@pytest.mark.parametrize("name", mostly_slow([*FUNCTIONS, *STEPS], "gates", "moves", "reductions"))
def test_every_rule_keeps_values_and_gradients(name):
    fn = with_gradients({**FUNCTIONS, **STEPS}[name])
    plain, scaled = jax.jit(fn), jax.jit(scalify(fn, strict=True))
    for seed in range(8):
        inputs = as_scaled(operands(seed, 14))
        results = scaled(*inputs)
        assert max(errors(results, plain(*unscale(inputs)))) < 1e-4
        scales = [
            x.scale for x in jax.tree.leaves(results, is_leaf=lambda x: isinstance(x, ScaledArray))
        ]
        assert np.all(np.frexp(scales)[0] == 0.5)


def test_the_table_above_reaches_every_rule():
    fns = [with_gradients(fn) for fn in {**FUNCTIONS, **STEPS}.values()]
    jaxprs = [jax.make_jaxpr(fn)(*operands(0, 0)) for fn in [*fns, *FUNCTIONS.values()]]
    seen = {eqn.primitive.name for jaxpr in jaxprs for eqn in equations(jaxpr)}
    only_some_versions = {"one_minus_square", "stack", "unstack", "tile", "reshard", "polynomial"}
    served = {"round_to_served", "served_exponent"}  # test_serving.py has those, under scalify_fp16
    assert set(REGISTRY) - seen <= only_some_versions | served


@pytest.mark.slow
@pytest.mark.parametrize("name", sorted(set(FUNCTIONS) - {"hints"}))
def test_float16_data_holds_values_far_outside_its_range(name):
    scaled, plain = jax.jit(scalify(FUNCTIONS[name])), jax.jit(FUNCTIONS[name])
    for seed in range(4):
        inputs = as_scaled(operands(seed, 35), "float16")
        results = scaled(*inputs)
        assert max(errors(results, plain(*unscale(inputs)))) < 3e-3
        assert results[0].dtype == jnp.float16


@pytest.mark.parametrize("name", mostly_slow([*DIFFERENTIABLE, *FORWARD_ONLY], "scan_from_zeros"))
def test_control_flow_custom_derivatives_and_vmap(name):
    fn = {**DIFFERENTIABLE, **FORWARD_ONLY}[name]
    if name in DIFFERENTIABLE:
        fn = with_gradients(lambda a, b, fn=fn: [fn(a, b)])
    inputs = [x / 8 for x in operands(0, 0)]
    expected = jax.jit(fn)(*inputs)
    exact = 2e-3 if name == "own_casts" else 1e-5
    assert max(errors(jax.jit(scalify(fn))(*as_scaled(inputs)), expected)) < exact
    assert max(errors(jax.jit(scalify(fn))(*as_scaled(inputs, "float16")), expected)) < 0.02


WHOLE_MODELS = [
    (models.Transformer, models.token_loss, models.TOKENS),
    (models.ConvNet, models.image_loss, models.IMAGES),
]


@pytest.mark.slow
@pytest.mark.parametrize(("build", "loss_fn", "batch"), WHOLE_MODELS)
def test_a_whole_training_step(build, loss_fn, batch):
    graphdef, params, rest = nnx.split(nnx.jit(build)(), nnx.Param, ...)
    tx = optax.chain(
        optax.clip_by_global_norm(1), optax.adamw(optax.cosine_decay_schedule(1e-2, 9), eps=1e-4)
    )

    def step(params, state):
        loss, grads = jax.value_and_grad(
            lambda p: loss_fn(nnx.merge(graphdef, p, rest, copy=True), batch)
        )(params)
        updates, state = tx.update(grads, state, params)
        return loss, grads, optax.apply_updates(params, updates), state

    inputs = (params, tx.init(params))
    results = unscale(
        jax.jit(lambda inputs: scalify(step, strict=True)(*as_scaled(inputs)))(inputs)
    )
    for result, expected in zip(results, jax.jit(step)(*inputs), strict=True):
        assert relative_error(result, expected) < 1e-4


@pytest.mark.slow
def test_stock_linen_layers_need_no_fallback():
    module = models.LinenTransformer()
    variables = jax.jit(module.init)(jax.random.key(0), models.TOKENS)
    fn = jax.grad(lambda v: jnp.mean(module.apply(v, models.TOKENS, mutable=True)[0] ** 2))
    result = jax.jit(lambda v: scalify(fn, strict=True)(as_scaled(v, "float16")))(variables)
    assert relative_error(unscale(result), jax.jit(fn)(variables)) < 0.01


@pytest.mark.parametrize(
    ("fn", "exponent"),
    [
        (lambda a, b: a + b, 5),
        (lambda a, b: a * b, 8),
        (lambda a, b: a @ b, 11),
        (lambda a, b: a.sum(0), 6),
        (lambda a, b: a * 0.3, 1),
        (lambda a, b: jnp.where(a > 0, a, -jnp.inf), 3),
        (lambda a, b: jnp.where(a > 0, a, -1e9) * 1 + jnp.zeros_like(a), 29),
        (lambda a, b: scaling.activation(jax.nn.gelu)(b), 5),
        (lambda a, b: scaling.normalization(lambda x: x / 4)(b), 0),
        (lambda a, b: scaling.get_data_scale(b)[0], 0),
    ],
)
def test_the_papers_scales(fn, exponent):
    data = np.random.default_rng(0).normal(size=(64, 64)).astype("float16")
    assert scalify(fn)(ScaledArray(data, 8.0), ScaledArray(data, 32.0)).scale == 2.0**exponent


@pytest.mark.parametrize("fill", [-jnp.inf, -1e9, float(jnp.finfo("float32").min), "additive"])
@pytest.mark.parametrize("exponent", [-20, 0, 20])
def test_causal_attention_in_scaled_float16(exponent, fill):
    def attention(q, k, v):
        scores, visible = q @ k.T / 4, jnp.tril(jnp.ones((8, 8), bool))
        if fill == "additive":
            return jax.nn.softmax(scores + (1 - visible) * -1e30) @ v
        return jax.nn.softmax(jnp.where(visible, scores, fill)) @ v

    inputs = as_scaled(
        list(np.random.default_rng(0).normal(size=(3, 8, 16)) * 2.0**exponent), "float16"
    )
    fn = scalify(attention, strict=True)
    assert errors(jax.jit(fn)(*inputs), attention(*unscale(inputs))) < [5e-3]
    assert operand_dtypes(jax.make_jaxpr(fn)(*inputs)) == [("float16", "float16")] * 2


def test_a_norms_epsilon_keeps_its_meaning():
    norm = scaling.normalization(lambda x: x * lax.rsqrt(jnp.mean(x * x) + 1e-6))
    x = as_scaled(jnp.full(4, 1e-4), "float16")
    assert errors(scalify(norm)(x), norm(unscale(x))) < [2e-3]


def test_hints_do_nothing_outside_the_transform():
    def hinted(x):
        x = scaling.cast(
            scaling.rescale(x, "l1", gradient="max"), "float8_e4m3fn", gradient="float8_e5m2"
        )
        data, scale = scaling.get_data_scale(scaling.set_scale(x, 1024))
        return jnp.sin(data * scale).sum()

    x = operands(0, 0)[0]
    for wrap in (lambda f: f, jax.jit, jax.vmap):
        results = [wrap(jax.value_and_grad(f))(x) for f in (hinted, lambda x: jnp.sin(x).sum())]
        assert bits(results[0]) == bits(results[1])


@pytest.mark.parametrize(("norm", "scale"), [("l1", 1), ("l2", 4), ("max", 16)])
def test_dynamic_rescaling_of_values_and_gradients(norm, scale):
    x = ScaledArray(jnp.zeros(16).at[0].set(17 / 1024), 1024.0)
    assert scalify(lambda x: scaling.rescale(x, norm))(x).scale == scale
    backward = jax.grad(lambda y, x: (scaling.rescale(y, None, gradient=norm) * x).sum())
    assert scalify(backward)(x, x).scale == scale


def test_casts_act_on_one_pass_and_saturate():
    def passes(x, **options):
        y, pullback = jax.vjp(lambda x: scaling.cast(x, **options), x)
        return y, pullback(x)[0]

    x = ScaledArray(jnp.array([448, 465, -1e5, jnp.inf, jnp.nan]), 1.0)
    y, gradient = scalify(passes)(x, dtype="float8_e4m3fn")
    np.testing.assert_array_equal(unscale(y), [448, 448, -448, np.nan, np.nan])
    assert (y.dtype, gradient.dtype) == (jnp.float8_e4m3fn, jnp.float32)
    y, gradient = scalify(passes)(x, gradient="float8_e5m2")
    assert (y.dtype, gradient.dtype) == (jnp.float32, jnp.float8_e5m2)


def test_zeros_take_any_scale():
    tiny = as_scaled(jnp.full(3, 2.0**-60), "float16")
    for zeros in (as_scaled(jnp.zeros(3), "float16"), jnp.zeros(3, "float16")):
        result = scalify(jnp.add)(zeros, tiny)
        assert (result.scale, result.data.tolist()) == (2.0**-60, [1, 1, 1])


@pytest.mark.parametrize("dtype", ["float32", "float16", "float8_e5m2"])
def test_zeros_times_a_constant_stay_zeros_when_compiled(dtype):
    zeros = jnp.zeros(4)
    propagated = jax.jit(scalify(lambda x: scaling.cast(1024 * x, dtype)))(as_scaled(zeros))
    measured = jax.jit(lambda x: as_scaled(1024 * x, dtype))(zeros)
    np.testing.assert_array_equal(unscale([propagated, measured]), 0)


def test_a_zero_element_keeps_its_derivative_from_outside():
    fn = scalify(lambda x: scaling.cast(x, "bfloat16"))
    assert jax.grad(lambda x: unscale(fn(x)).sum())(jnp.array([0.0, 64.0])).tolist() == [1, 1]


PROPAGATING = [name for name in policies.names() if policies.get(name).propagates]


@pytest.mark.parametrize("name", mostly_slow(PROPAGATING, "collage_scalify"))
def test_weights_that_start_at_zero_get_their_gradients_and_train(name):
    policy, rng = policies.get(name), np.random.default_rng(0)
    x, y, a = (jnp.float32(rng.normal(size=(16, 16)) / 4) for _ in range(3))
    weights = {"a": a, "b": jnp.zeros((16, 16)), "gate": jnp.zeros(16)}

    def loss(w):
        hidden = 8 * (x @ w["a"])
        return jnp.mean((hidden @ w["b"] + w["gate"] * hidden - y) ** 2)

    @jax.jit
    def step(params, state):
        value, grads = policy.value_and_grad(loss)(params, state)
        return value, policies.gradient_tree(grads), policy.update(tx, grads, state, params)

    tx = policy.wrap(optax.sgd(0.5))
    first, grads, trained = step(policy.cast(weights), tx.init(weights))
    expected = jax.grad(loss)(weights)
    assert not grads["a"].any()
    assert all(relative_error(grads[key], expected[key]) < 0.12 for key in ("b", "gate"))
    for _ in range(5):
        last, _, trained = step(*trained)
    assert last < 0.7 * first and trained[1].skipped == 0


def test_sharding_constraints_are_kept():
    fn = jax.jit(scalify(lambda x: lax.with_sharding_constraint(x @ x, BY_ROW)))
    assert fn(as_scaled(operands(0, 0)[0], "float16")).data.sharding.shard_shape((8, 8)) == (4, 8)


def test_excess_precision_keeps_the_range():
    fn = scalify(with_gradients(FUNCTIONS["matmuls"]))
    inputs = as_scaled(operands(1, 30), "float16")
    assert max(errors(with_excess_precision(fn)(*inputs), unscale(fn(*inputs)))) < 2e-3


def test_the_fallback_measures_and_strict_mode_refuses_it():
    x = as_scaled(jnp.array([3.0, 1.0, 2.0]) * 2.0**-40, "float16")
    result = scalify(jnp.sort)(x)
    assert (result.dtype, result.scale, result.data.tolist()) == (
        jnp.float16,
        2.0**-39,
        [0.5, 1, 1.5],
    )
    with pytest.raises(PolicyError, match=r"no rule for sort, at .*test_scalify\.py:\d+"):
        scalify(lambda x: lax.sort(x), strict=True)(x)


def test_scales_by_row_work_elementwise_and_are_refused_by_a_matmul():
    x = ScaledArray(jnp.ones((2, 2), "float16"), jnp.array([[2.0**-30], [2.0**30]]))
    np.testing.assert_array_equal(
        unscale(scalify(lambda x: x * x + x)(x)), unscale(x) ** 2 + unscale(x)
    )
    with pytest.raises(
        PolicyError, match=r"dot_general at .*test_scalify\.py:\d+.* shape \(2, 1\)"
    ):
        scalify(lambda x: x @ x)(x)
    with pytest.raises(PolicyError, match="doesn't broadcast"):
        scalify(jnp.abs)(ScaledArray(jnp.ones(2), jnp.ones(3)))
    assert unscale(scalify(jnp.abs)(ScaledArray(jnp.float16(-1), 3.0))) == 3
