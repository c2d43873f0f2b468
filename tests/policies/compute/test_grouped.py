"""`grouped_matmul` against float64 loops over the experts: alone, and under policies."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import P, lax
from jax.sharding import AxisType

import policies
from policies import Fp8, PolicyError, grouped_matmul
from policies.compute.grouped import loop, product
from policies.compute.grouped.forms import Form
from policies.numerics import frozen_array
from tests.excess_precision import with_excess_precision
from tests.helpers import equations, mostly_slow, operand_dtypes, relative_error

PLUS = policies.get("collage_plus")
SIZES = np.array([21, 0, 1, 14], np.int32)
E4M3, E5M2 = "float8_e4m3fn", "float8_e5m2"


def normal(*shape, seed=0):
    """Values that bfloat16 holds exactly."""
    return np.random.default_rng(seed).normal(size=shape).astype(jnp.bfloat16).astype(np.float32)


def problem(sizes=SIZES, rows=40, k=32, n=24):
    """Rows, kernels and the result's gradient. The rows that are in no group hold NaN."""
    x, gradient = normal(rows, k), normal(rows, n, seed=1)
    x[sum(sizes) :] = gradient[sum(sizes) :] = np.nan
    return x, normal(len(sizes), k, n, seed=2), gradient


def by_loops(x, kernels, gradient, sizes=SIZES):
    """The result, and the gradients of the rows and the kernels."""
    x, kernels, gradient = (np.asarray(a, np.float64) for a in (x, kernels, gradient))
    y, dx, dkernels = np.zeros_like(gradient), np.zeros_like(x), np.zeros_like(kernels)
    for group, end in enumerate(np.cumsum(sizes)):
        own = slice(end - sizes[group], end)
        y[own], dx[own] = x[own] @ kernels[group], gradient[own] @ kernels[group].T
        dkernels[group] = x[own].T @ gradient[own]
    return y, dx, dkernels


def both_passes(fn, x, kernels, gradient, sizes=SIZES):
    y, pull = jax.vjp(lambda x, kernels: fn(x, kernels, sizes), x, kernels)
    return y, *pull(gradient.astype(y.dtype))


def assert_close(found, expected, tolerance):
    for ours, theirs in zip(found, expected, strict=True):
        assert np.linalg.norm(np.float64(ours) - theirs) <= tolerance * np.linalg.norm(theirs)
        assert not np.float64(ours)[~theirs.any(-1)].any()  # as for an empty group


@pytest.mark.parametrize(
    ("rows", "loads"),
    [
        (40, [SIZES, [0, 0, 0, 0], [0, 0, 0, 40], [16, 16, 8, 0], [30, 0, 30, 5]]),
        (2, [[0, 1, 0, 1], [0, 0, 2, 0], [1, 0, 0, 0]]),  # too few for a loop
    ],
)
def test_both_passes_agree_with_loops(rows, loads):
    run = jax.jit(functools.partial(both_passes, grouped_matmul))
    for sizes in map(np.int32, loads):
        inputs = *problem(sizes, rows), sizes
        assert_close(run(*inputs), by_loops(*inputs), 1e-6)


@pytest.mark.parametrize("form", [Form.RESULTS, Form.KERNELS])
def test_an_accelerators_loop_takes_several_tiles_a_step(form, monkeypatch):
    monkeypatch.setattr(loop, "_MOST_TILES_A_STEP", 3)
    run = jax.jit(loop.Loop(form, jnp.dtype("float32"), None, is_cpu=False))
    order = Form.RESULTS, Form.ROWS, Form.KERNELS
    # A tile has 16 rows, so groups end within a step and at its end, and one spans three steps.
    for sizes in np.int32([[21, 0, 1, 14], [0, 0, 0, 0], [0, 48, 9, 0], [3, 100, 0, 17]]):
        x, kernels, gradient = inputs = problem(sizes, rows=120)
        other = gradient if form is Form.KERNELS else kernels
        expected = by_loops(*inputs, sizes)[order.index(form)]
        assert_close([run(x, other, sizes)], [expected], 1e-6)
    x[0] = np.nan  # It spoils its own row or its own group's kernel, and no other.
    assert np.isfinite(run(x, other, sizes)[1:]).all()


@pytest.mark.slow
def test_it_exports_for_any_number_of_rows():
    x, kernels, _ = inputs = problem()
    rows = jax.ShapeDtypeStruct(jax.export.symbolic_shape("m, 32"), x.dtype)
    exported = jax.export.export(jax.jit(grouped_matmul))(rows, kernels, SIZES)
    assert_close([exported.call(x, kernels, SIZES)], by_loops(*inputs)[:1], 1e-6)


def test_bfloat16_is_summed_in_float32():
    # A tile has 16 rows here, and a bfloat16 sum of 16s would stop at 4,096.
    ones, sizes = jnp.ones((8192, 1), jnp.bfloat16), np.array([8192] + [0] * 511)
    assert product(Form.KERNELS, ones, ones, sizes, jnp.bfloat16)[0, 0, 0] == 8192


@pytest.mark.parametrize(
    "transformed",
    mostly_slow(["vmap inside grad", "hessian", "scan and remat"], "vmap inside grad"),
)
def test_transformations_agree_with_dense_matmuls(transformed):
    xs, kernels, loads = normal(2, 6, 3), normal(3, 3, 3, seed=1), np.array([[2, 0, 3], [1, 4, 1]])

    def dense(x, kernels, sizes):
        owners = (jnp.arange(len(x))[:, None] >= sizes.cumsum()).sum(1)
        return jnp.einsum("mk,mg,gkn->mn", x, jax.nn.one_hot(owners, len(sizes)), kernels)

    def run(matmul):
        def loss(kernels):
            if transformed == "vmap inside grad":
                return jnp.sin(jax.vmap(matmul, (0, None, 0))(xs, kernels, loads)).sum()
            layer = jax.checkpoint(lambda x, sizes: (jnp.sin(matmul(x, kernels, sizes)), None))
            return lax.scan(layer, xs[0], loads)[0].sum()

        return jax.jit((jax.hessian if transformed == "hessian" else jax.grad)(loss))(kernels)

    assert relative_error(run(grouped_matmul), run(dense)) < 1e-5


@pytest.mark.parametrize(
    ("kernels", "sizes", "message"),
    [
        ((4, 5, 2), SIZES, r"not \[6, 3\], \[4, 5, 2\] and"),
        ((4, 3, 2), SIZES / 2, "integers"),
    ],
)
def test_wrong_arguments_are_named(kernels, sizes, message):
    with pytest.raises(PolicyError, match=message):
        grouped_matmul(np.ones((6, 3)), np.ones(kernels), sizes)


# Each has its settings, the most error, and the operands of the result and of the two gradients.
FP8 = [(E4M3, E4M3), (E5M2, E4M3), (E4M3, E5M2)]
RECIPES = {
    "bfloat16": (None, 0.004, [("bfloat16", "bfloat16")] * 3),
    "current": (Fp8(), 0.08, FP8),
    "rows": (Fp8(granularity="row"), 0.08, FP8),
    "block": (Fp8(scaling="block"), 0.08, FP8),
    "delayed": (Fp8(scaling="delayed"), 0.08, FP8),
    "propagate": (Fp8(scaling="propagate"), 0.08, FP8),
    "int8": (Fp8(scaling="int8"), 0.02, [("int8", "int8")] * 2 + [("bfloat16", "bfloat16")]),
}


def training(policy, matmul, weights, gradient):
    """A step's function and its arguments, for a loss whose gradient at the result is given."""

    def loss_fn(params, sizes):
        y = matmul(params["x"] * np.ones((1, 1), "f"), params["kernels"], sizes)  # x is no weight
        return jnp.sum(y * gradient), y

    return loss_fn, policy.cast(weights), policy.wrap(optax.sgd(0.1)).init(weights), SIZES


@pytest.mark.parametrize("name", mostly_slow(RECIPES, "bfloat16", "rows", "int8"))
def test_a_policy_reaches_both_passes(name):
    fp8, tolerance, operands = RECIPES[name]
    policy = PLUS.replace(fp8=fp8, strict=name != "propagate")
    x, kernels, gradient = problem()
    if name == "propagate":  # The gradient here is a constant, whose one scale can't skip NaN.
        gradient = np.nan_to_num(gradient)
    else:
        kernels[2] *= 2.0**-20  # It would vanish under a scale that the experts shared.
    matmul = lax.ragged_dot if name in ("bfloat16", "current") else grouped_matmul
    loss_fn, *inputs = training(policy, matmul, {"x": x, "kernels": kernels}, gradient)
    step = jax.jit(policy.value_and_grad(loss_fn, has_aux=True)).trace(*inputs)
    (_, y), grads = step.lower().compile()(*inputs)
    grads, expected = policies.gradient_tree(grads), by_loops(x, kernels, gradient)
    assert_close([y, grads["x"], grads["kernels"]], expected, tolerance)
    assert relative_error(y[21], expected[0][21]) < tolerance
    found = [dtypes[:2] for dtypes in operand_dtypes(step.jaxpr, ["grouped_matmul"])]
    assert sorted(found) == sorted(operands)
    assert not operand_dtypes(step.jaxpr, ["ragged_dot_general", "dot_general"])


def test_a_recipe_with_a_product_of_its_own_is_not_passed_over(monkeypatch):
    monkeypatch.setattr(Fp8().kind, "dot", lambda *_: None)
    run = PLUS.replace(fp8=Fp8(), strict=True).transform(lambda w, x: grouped_matmul(x, w, SIZES))
    x, kernels, _ = problem()
    with pytest.raises(PolicyError, match=r"grouped_matmul at .* can't run under"):
        jax.eval_shape(run, kernels, x)


def test_the_report_lists_each_product():
    x, kernels, gradient = problem()
    policy = PLUS.replace(fp8=Fp8())
    inputs = training(policy, grouped_matmul, {"x": x, "kernels": kernels}, gradient)
    matmuls = policies.report(*inputs, has_aux=True).matmuls
    found = [(m.direction, m.operands, m.escaped) for m in matmuls]
    assert found == list(zip(["forward", "backward", "backward"], FP8, [False] * 3, strict=True))


def test_widening_narrow_operands_keeps_their_rounding_under_excess_precision():
    x, kernels, gradient = problem()

    def multiply(x, kernels):
        run = loop.Loop(Form.RESULTS, x.dtype, None, is_cpu=True)
        return run(x.astype(E4M3), kernels.astype(E4M3), jnp.asarray(SIZES))

    expected = by_loops(x.astype(E4M3), kernels.astype(E4M3), gradient)
    assert_close([with_excess_precision(multiply)(x, kernels)], expected[:1], 1e-6)


@pytest.mark.slow
def test_a_gradient_inside_the_loss_is_quantized_in_its_own_two_passes():
    x, kernels, gradient = map(np.nan_to_num, problem())

    def loss(kernels, x):
        _, dx, dkernels = both_passes(lax.ragged_dot, x, kernels, gradient + x[:, :24])
        return jnp.sum(dx**2) / 8 + jnp.sum(dkernels**2) / 8

    def exact(kernels, x):
        _, dx, dkernels = both_passes(grouped_matmul, x, kernels, gradient + x[:, :24])
        return jnp.sum(dx**2) / 8 + jnp.sum(dkernels**2) / 8

    quantized = PLUS.replace(fp8=Fp8(granularity="row"), strict=True).transform(loss)
    found, expected = (jax.jit(jax.grad(fn, (0, 1)))(kernels, x) for fn in (quantized, exact))
    assert 0.01 < relative_error(found, expected) < 0.1


def frozen_layers(format):
    """Two layers of four experts in `format`, and their values."""
    stack = normal(2, 4, 128, 128, seed=3) / 8
    if format == "bfloat16":
        return jnp.asarray(stack, format), stack
    held = jax.jit(frozen_array.quantize, static_argnums=1)(stack, format)
    return held, np.asarray(jax.jit(lambda held: held[...])(held))


def two_devices():
    return jax.make_mesh((2,), ("d",), axis_types=(AxisType.Auto,))


def in_shards(matmul, check_vma):
    """`matmul` on two devices, which gather the kernels along their blocks' axis."""

    @jax.shard_map(
        mesh=two_devices(),
        in_specs=(P(), P(None, "d"), P()),
        out_specs=P(None, "d"),
        check_vma=check_vma,
    )
    def sharded(x, kernels, sizes):
        y = matmul(x, lax.all_gather(kernels, "d", axis=1, tiled=True), sizes)
        return lax.dynamic_slice_in_dim(y, 64 * lax.axis_index("d"), 64, axis=1)

    return sharded


def constrained(x, kernels, sizes):
    placed = jax.NamedSharding(two_devices(), P(None, "d"))
    return lax.ragged_dot(x, lax.with_sharding_constraint(kernels, placed), sizes)


FROZEN = {
    "nf4 in shard_map": ("nf4", PLUS, in_shards(grouped_matmul, True), 0.01),
    "int8, unrolled": ("int8", PLUS, constrained, 0.01),
    "bfloat16 under fp32": ("bfloat16", policies.get("fp32"), grouped_matmul, 1e-5),
    "nf4 under int8": ("nf4", policies.get("collage_int8"), in_shards(grouped_matmul, False), 0.04),
    "int8 under delayed": ("int8", PLUS.replace(fp8=Fp8(scaling="delayed")), grouped_matmul, 0.15),
    "bfloat16 under scalify": ("bfloat16", policies.get("collage_scalify"), grouped_matmul, 0.15),
}


@pytest.mark.parametrize("name", mostly_slow(FROZEN, "nf4 in shard_map"))
def test_frozen_experts_are_never_widened_all_at_once(name):
    format, policy, matmul, tolerance = FROZEN[name]
    policy, (held, values) = policy.replace(frozen=format), frozen_layers(format)
    weights, gradient = {"x": normal(40, 128)}, normal(40, 128, seed=1)

    def loss_fn(params, stack):
        if "unrolled" in name:
            y = matmul(matmul(params["x"], stack[0], SIZES), stack[1], SIZES)
        else:
            y = lax.scan(lambda x, w: (matmul(x, w, SIZES), None), params["x"], stack)[0]
        return jnp.sum(y * gradient)

    if format == "bfloat16":  # A plain array is a weight only in the first argument.
        step = policy.transform(lambda stack, params: jax.value_and_grad(loss_fn)(params, stack))
        inputs = held, weights
    else:
        state = policy.wrap(optax.sgd(0.1)).init(weights)
        step, inputs = policy.value_and_grad(loss_fn), (policy.cast(weights), state, held)
    traced = jax.jit(step).trace(*inputs)
    compiled = traced.lower().compile()
    expected = gradient
    for kernels in values[::-1]:
        expected = by_loops(gradient, kernels, expected)[1]
    assert relative_error(policies.gradient_tree(compiled(*inputs)[1]), expected) < tolerance
    # `scalify` computes in float32, and leaves it to XLA to fuse that away.
    width = 4 if policy.propagates else jax.tree.leaves(held)[0].dtype.itemsize
    for eqn in equations(traced.jaxpr):
        for aval in (var.aval for var in eqn.outvars):
            assert aval.dtype.itemsize <= width or aval.size <= values[0, 0].size, eqn


@pytest.mark.slow
@pytest.mark.parametrize("how", ["in shard_map", "constrained"])
def test_frozen_blocks_that_devices_would_split_give_the_right_product(how):
    held = jax.jit(frozen_array.quantize, static_argnums=1)(normal(4, 64, 128), "nf4")
    x = normal(40, 64)
    matmul = constrained if how == "constrained" else in_shards(grouped_matmul, True)
    y = jax.jit(PLUS.transform(lambda kernels, x: matmul(x, kernels, SIZES)))(held, x)
    assert_close([y], by_loops(x, held[...], np.zeros((40, 128)))[:1], 0.01)


@pytest.mark.slow
def test_activations_that_are_saved_in_fp8_reach_its_backward_pass():
    x, kernels, gradient = map(np.nan_to_num, problem())
    policy = PLUS.replace(saved_activations="float8")

    def matmul(x, kernels, sizes):
        return grouped_matmul(x @ np.eye(32, dtype="f"), kernels, sizes)

    loss_fn, *inputs = training(policy, matmul, {"x": x, "kernels": kernels}, gradient)
    grads = jax.jit(policy.value_and_grad(loss_fn, has_aux=True))(*inputs)[1]
    expected = by_loops(x, kernels, gradient)[2]
    assert 0.01 < relative_error(policies.gradient_tree(grads)["kernels"], expected) < 0.05


def test_explicit_axes_give_a_whole_result():
    x, kernels, gradient = problem()
    with jax.set_mesh(jax.make_mesh((2,), ("d",))):
        placed = jax.device_put((x, kernels), P("d"))
        found = jax.jit(functools.partial(both_passes, grouped_matmul))(*placed, gradient)
    assert_close(found, by_loops(x, kernels, gradient), 1e-6)
