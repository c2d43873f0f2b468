"""Parts of a program that don't follow its policy: other prepared models, and `in_float32`."""

import operator

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import policies
from tests.helpers import bits, mostly_slow, operand_dtypes, relative_error
from tests.policies.programs import ROWS, Program, dense, normal
from zoo.models.losses import cross_entropy

FP32, FP8 = policies.get("fp32"), policies.get("collage_fp8")
# Each kind of outer policy, with the teacher's own.
NESTINGS = [
    ("collage_fp8", "fp32"),
    ("collage_scalify", "fp32"),
    ("mixed_bf16", "fp32"),
    ("mixed_fp16", "bf16"),
]


def mlp(seed):
    rngs = nnx.Rngs(seed)
    return nnx.Sequential(dense(rngs), nnx.gelu, nnx.LayerNorm(8, rngs=rngs), dense(rngs))


def distil(student, teacher, x):
    target = teacher(x)
    return jnp.mean((student(x) - target) ** 2), target


@pytest.mark.parametrize("nesting", mostly_slow(NESTINGS, NESTINGS[0]), ids="-".join)
def test_a_teacher_keeps_its_policy_however_it_is_reached(nesting):
    name, own = nesting
    policy, teacher = policies.get(name), policies.get(own).apply(mlp(1))
    expected = teacher(ROWS)
    student, optimizer = policy.prepare(mlp(0), optax.sgd(0.1))
    both = Program(None, student=mlp(0), teacher=teacher)
    both, its_optimizer = policy.prepare(both, optax.sgd(0.1), wrt=nnx.PathContains("student"))
    for loss_fn, *args in (
        (distil, student, optimizer, teacher, ROWS),
        (lambda model, x: distil(model, teacher, x), student, optimizer, ROWS),
        (lambda model, x: distil(model.student, model.teacher, x), both, its_optimizer, ROWS),
    ):
        (_, target), _ = nnx.jit(policy.value_and_grad(loss_fn, has_aux=True))(*args)
        assert relative_error(target, expected) < (1e-6 if own == "fp32" else 0.01)


def test_a_teacher_keeps_its_policy_in_its_other_methods():
    class Encoder(Program):
        def encode(self, x):
            return x @ self.w

    teacher = FP32.apply(Encoder(None, w=nnx.Param(normal(8, 8))))
    found = FP8.transform(lambda _, teacher, x: teacher.encode(x))({}, teacher, ROWS)
    assert bits(found) == bits(ROWS @ normal(8, 8))


@pytest.mark.parametrize(
    "own", mostly_slow(["collage_scalify", "collage_fp8", "fp32"], "collage_scalify")
)
def test_a_gradient_passes_through_a_critic_under_another_policy(own):
    def loss_fn(model, critic):
        return jnp.mean(critic(model(ROWS)) ** 2) * 2.0**-30

    policy, critic = policies.get("mixed_bf16"), policies.get(own).apply(mlp(1))
    _, grads = nnx.jit(policy.value_and_grad(loss_fn))(
        *policy.prepare(mlp(0), optax.sgd(0.1)), critic
    )
    assert relative_error(grads, nnx.grad(loss_fn)(mlp(0), mlp(1))) < 0.25


def test_the_report_names_both_models():
    student, optimizer = FP8.prepare(mlp(0), optax.sgd(0.1))
    report = policies.report(distil, student, optimizer, FP32.apply(mlp(1)), ROWS, has_aux=True)
    forward = {
        (m.path, m.policy, m.operands[0]) for m in report.matmuls if m.direction == "forward"
    }
    assert forward == {
        *((f"teacher/layers/{i}/kernel", "fp32", "float32") for i in (0, 3)),
        *((f"layers/{i}/kernel", "collage_fp8", "float8_e4m3fn") for i in (0, 3)),
    }
    assert "teacher/layers/0/kernel" in str(report) and not report.escaped


def test_a_prepared_part_that_is_trained_takes_the_new_policy():
    whole = nnx.Sequential(FP32.apply(mlp(0)), dense(nnx.Rngs(1)))
    for model in (
        policies.get("bf16").prepare(whole, optax.sgd(0.1))[0],
        policies.get("bf16").apply(whole),
    ):
        assert set(operand_dtypes(jax.make_jaxpr(model)(ROWS))) == {("bfloat16",) * 2}


def test_variables_among_the_arguments_are_written():
    count, caches, gain = (
        nnx.Variable(jnp.int32(0)),
        [nnx.Cache(jnp.zeros(2))],
        nnx.Param(jnp.ones(2)),
    )

    def write(params, count, caches, gain):
        count[...] += 1
        caches["layers"][0][...] += jnp.array([5, -jnp.inf])
        gain[...] *= 257
        return params["w"].sum()

    params = {"w": jnp.ones(1)}
    state = FP8.wrap(optax.sgd(0.1)).init(params)
    FP8.value_and_grad(write)(FP8.cast(params), state, count, {"layers": caches}, gain=gain)
    assert (count[...], caches[0][...].tolist(), gain[0]) == (1, [5, -np.inf], 257)


def test_a_function_needs_no_signature():
    assert FP8.transform(operator.methodcaller("__call__", ROWS))(mlp(0)).dtype == jnp.bfloat16


@pytest.mark.parametrize("name", mostly_slow(policies.names(), "mixed_bf16", "collage_scalify"))
def test_an_expression_in_float32_is_exact_in_both_passes(name):
    policy = policies.get(name).replace(overrides={"scorer": {"param_dtype": "float32"}})
    params = {"scorer": normal(2, 8, 8), "other": normal(8, 8)}

    def loss_fn(params, x):
        def layer(x, scorer):
            scorer = jnp.flip(scorer)
            with policies.in_float32():
                return x, jnp.tanh(x @ scorer.T) * 3

        scores = jax.lax.scan(layer, x, params["scorer"])[1]
        return jnp.mean(scores**2) + jnp.mean(x @ params["other"])

    state = policy.wrap(optax.sgd(0.1)).init(params)
    step = jax.jit(policy.value_and_grad(loss_fn))
    grads = policies.gradient_tree(step(policy.cast(params), state, ROWS)[1])
    expected = jax.grad(loss_fn)(params, ROWS)
    # Where scales propagate, a gradient is stored in `gradient_dtype` at last.
    stored = float(jnp.finfo(policy.gradient_dtype or "float32").eps)
    assert relative_error(grads["scorer"], expected["scorer"]) < 1e-5 + stored / 2
    report = policies.report(loss_fn, policy.cast(params), state, ROWS)
    assert {m.operands for m in report.matmuls if m.path == "scorer"} == {("float32",) * 2}
    narrow = {m.operands for m in report.matmuls if m.path == "other"}
    assert (narrow == {("float32",) * 2}) == (name == "fp32")


def test_in_float32_is_a_decorator_and_does_nothing_without_a_policy():
    product = policies.in_float32()(lambda w, x: x @ w)
    w = normal(8, 8)
    assert bits(product(w, ROWS)) == bits(ROWS @ w)
    assert bits(policies.get("mixed_fp16").transform(product)(w, ROWS)) == bits(ROWS @ w)


@pytest.mark.parametrize("name", ["collage_plus", "mixed_fp16", "collage_scalify"])
def test_the_zoos_cross_entropy_is_not_rounded(name):
    policy, targets = policies.get(name), jnp.array([3, 0, 7, 1])
    weights = {"w": jnp.round(normal(4, 8) * 16) / 8}  # exact in any dtype, as logits

    def loss_fn(params):
        losses = cross_entropy(jnp.eye(4) @ params["w"], targets)
        return losses.mean(), losses

    policy = policy.replace(fp8=None, gradient_dtype=None)
    state, params = policy.wrap(optax.sgd(0.1)).init(weights), policy.cast(weights)
    expected = optax.softmax_cross_entropy_with_integer_labels(weights["w"], targets)
    np.testing.assert_allclose(policy.transform(loss_fn)(params)[1], expected, rtol=1e-6)
    (loss, _), _ = policy.value_and_grad(loss_fn, has_aux=True)(params, state)
    np.testing.assert_allclose(loss, expected.mean(), rtol=1e-6)
