"""The compute rules, on small functions."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax

import policies
from policies import EscapedMatmulWarning
from tests.helpers import equations, operand_dtypes, relative_error

BF16 = policies.get("bf16")
W, X = np.random.default_rng(0).normal(0, 0.4, (2, 8, 8)).astype("f")


@jax.custom_vjp
def doubled_gradient(w, x, count):
    return x @ w, count + 1


doubled_gradient.defvjp(
    lambda w, x, count: ((x @ w, count + 1), (w, x)),
    lambda saved, g: (2 * saved[1].T @ g[0], g[0] @ saved[0].T, None),
)


@jax.custom_jvp
def tripled_gradient(w, x):
    return x @ w


tripled_gradient.defjvp(lambda p, t: (p[1] @ p[0], 3 * p[1] @ t[0] + t[1] @ p[0]))


def repeat_until(w, x, limit):
    return lax.while_loop(lambda c: c[0] < limit, lambda c: (c[0] + 1, c[1] @ w), (0, x))[1]


DIFFERENTIABLE = {
    "jit": lambda w, x: jax.jit(jnp.matmul)(x, w),
    "scan_from_zeros": lambda w, x: lax.scan(
        lambda h, row: (jnp.tanh(h @ w + row),) * 2, jnp.zeros(8), x, reverse=True
    )[1],
    "cond": lambda w, x: lax.cond(x[0, 0] > 0, lambda: x @ w, lambda: x),
    "platform": lambda w, x: lax.platform_dependent(x, tpu=lambda x: -x, default=lambda x: x @ w),
    "checkpoint": jax.checkpoint(
        lambda w, x: jnp.sin(x @ w), policy=jax.checkpoint_policies.dots_saveable
    ),
    "custom_vjp": lambda w, x: doubled_gradient(w, x, jnp.int32(1))[0],
    "custom_jvp": tripled_gradient,
    "vmap": lambda w, x: jax.vmap(lambda row: jax.nn.softplus(row @ w))(x),
    "inner_grad": lambda w, x: jax.grad(lambda x: jnp.tanh(x @ w).sum())(x),
    "attention": lambda w, x: jax.nn.dot_product_attention(*[(x @ w)[:, None]] * 3, is_causal=True),
    "own_casts": lambda w, x: (x.astype(jnp.float16) @ w.astype(jnp.float16)).astype(jnp.float32),
    "moves": lambda w, x: jnp.pad(jnp.concatenate(jnp.split(x @ w, 2)[::-1]), 1).at[0].set(1.0),
    "sorting": lambda w, x: jnp.cumsum(jnp.sort(x @ w), 1) + lax.top_k(x @ w, 1)[0],
}
FORWARD_ONLY = {
    "while": lambda w, x: repeat_until(w, x, 3),
    "batched_while": lambda w, x: jax.vmap(repeat_until, (None, 0, 0))(w, x, jnp.arange(8) % 3),
}


@pytest.mark.parametrize("name", [*DIFFERENTIABLE, *FORWARD_ONLY])
def test_control_flow_and_custom_derivatives(name):
    fn = {**DIFFERENTIABLE, **FORWARD_ONLY}[name]

    def outputs(fn):
        def gradient(w, x):
            return jax.grad(lambda w: jnp.sum(fn(w, x).astype(jnp.float32) ** 2))(w)

        return lambda w, x: (fn(w, x), gradient(w, x) if name in DIFFERENTIABLE else ())

    narrow = outputs(BF16.transform(fn))
    assert set(operand_dtypes(jax.make_jaxpr(narrow)(W, X))) == {("bfloat16", "bfloat16")}
    for result, expected in zip(
        *(jax.tree.leaves(jax.jit(f)(W, X)) for f in (narrow, outputs(fn))), strict=True
    ):
        assert relative_error(result, expected) < 0.03


def test_python_values_pass_through():
    def fn(params, x, mode, *, times):
        return {"y": x @ params * times if mode == "scale" else x, "mode": mode, "none": None}

    result = BF16.transform(fn)(W, X, "scale", times=2)
    assert (result["mode"], result["none"], result["y"].dtype) == ("scale", None, jnp.bfloat16)


def test_targets_and_the_whole_loss_stay_float32():
    def loss(w, x, y):
        logits = x @ w
        return jnp.mean((logits - y) ** 2), jnp.log(1 - jax.nn.sigmoid(logits * 8)).mean()

    squared, saturating = BF16.transform(loss)(
        jnp.ones((1, 1)), jnp.ones((1, 1)), jnp.float32(1.001)
    )
    assert float(squared) == pytest.approx(1e-6, rel=1e-3)
    assert float(saturating) == pytest.approx(-8, rel=1e-3)


@pytest.mark.parametrize("name", ["bf16", "mixed_fp16"])
def test_a_fully_masked_row_gives_no_nan(name):
    def attend(w, x):
        return jax.nn.softmax(jnp.where(jnp.zeros((8, 8), bool), x @ w, jnp.finfo("f").min)) @ x

    assert relative_error(policies.get(name).transform(attend)(W, X), attend(W, X)) < 0.02


@pytest.mark.parametrize(
    "total",
    [
        lambda w: w[jnp.zeros(4096, int)],
        lambda w: jnp.ones((4096, 1)) @ jnp.ones((1, 1)) + w,
        lambda w: lax.scan(lambda _, x: (None, x @ w), None, jnp.ones((4096, 1)))[1],
    ],
    ids=["embedding", "bias", "recurrence"],
)
def test_a_shared_weights_gradient_is_summed_in_float32(total):
    gradient = jax.grad(lambda w: BF16.transform(total)(w).astype(jnp.float32).sum())
    weight = jnp.ones((1, 1), jnp.bfloat16)
    assert gradient(weight) == 4096
    sums = operand_dtypes(jax.make_jaxpr(gradient)(weight), ["reduce_sum", "scatter-add"])
    assert {dtypes[0] for dtypes in sums} == {"float32"}


def test_fp32_asks_accelerators_for_real_float32():
    jaxpr = jax.make_jaxpr(jax.grad(lambda w: policies.get("fp32").transform(jnp.dot)(w, X).sum()))(
        W
    )
    precisions = [e.params["precision"] for e in equations(jaxpr) if "precision" in e.params]
    assert precisions == [(lax.Precision.HIGHEST,) * 2] * 2


def test_a_matmul_out_of_reach_warns_and_is_reported():
    def loss(w, x):
        return lax.custom_linear_solve(
            lambda v: w @ v, x, lambda _, b: w.T @ b, symmetric=True
        ).sum()

    with pytest.warns(EscapedMatmulWarning, match=r"custom_linear_solve at .*test_transform\.py"):
        BF16.transform(loss)(W, X)
    report = policies.report(loss, BF16.cast(W), BF16.wrap(optax.sgd(1.0)).init(W), X)
    assert report.escaped and all("test_transform.py" in m.source for m in report.escaped)
    assert f"Escaped matmuls: {len(report.escaped)}" in str(report)


@pytest.mark.parametrize("name", ["mixed_bf16", "scalify_fp8"])
@pytest.mark.parametrize(
    "product", [lambda p, f: jnp.einsum("i,j->ij", p, f), lambda p, f: p[:, None] @ f[None]]
)
def test_rotary_angles_written_as_a_matmul_stay_float32(name, product):
    positions, frequencies = np.array([256, 257, 4095], "f"), np.array([1, 0.3], "f")
    sines = policies.get(name).transform(lambda _, p, f: jnp.sin(product(p, f)))(
        (), positions, frequencies
    )
    np.testing.assert_allclose(sines, np.sin(np.outer(positions, frequencies)), atol=1e-4)


def test_a_slow_average_in_a_collection_keeps_moving():
    @jax.checkpoint
    def apply(variables, x):
        y = x @ variables["params"]["w"]
        return y, {"batch_stats": {"mean": 0.999 * variables["batch_stats"]["mean"] + 0.001 * y}}

    y, changed = BF16.transform(apply)(
        {"params": {"w": 0 * W}, "batch_stats": {"mean": 0 * X + 1}}, X
    )
    assert y.dtype == jnp.bfloat16
    np.testing.assert_array_equal(changed["batch_stats"]["mean"], np.full((8, 8), 0.999, "f"))


def test_a_custom_derivative_is_never_dropped_in_silence():
    forward = policies.get("scalify_fp16").transform(DIFFERENTIABLE["custom_vjp"])
    with pytest.raises(policies.PolicyError, match="from outside scalify"):
        jax.grad(lambda w: forward(w, X).sum())(W)
