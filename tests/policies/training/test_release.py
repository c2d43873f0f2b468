"""Gradient release and the narrow accumulator, on a scanned model that isn't the zoo's."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import policies
from policies import PolicyError
from policies.tracing import parts
from tests.excess_precision import COMPILERS
from tests.helpers import bits, equations, flat, relative_error

LAYERS, WIDTH = 3, 32
TOKENS = np.random.default_rng(0).integers(0, 50, (8, 5))


class Stack(nnx.Module):
    """Its embedding is tied, and each layer has a scalar, whose blocks run across the layers."""

    def __init__(self):
        rng, stacked = np.random.default_rng(0), {"eager_sharding": False}

        def param(*shape, **axes):
            return nnx.Param(jnp.asarray(rng.normal(0, 0.2, shape), jnp.float32), **axes)

        self.table = param(50, WIDTH)
        self.kernel = param(LAYERS, WIDTH, WIDTH, out_sharding=("layers", None, None), **stacked)
        self.bias = param(LAYERS, WIDTH, out_sharding=("layers", None), **stacked)
        self.gain = param(LAYERS, out_sharding=("layers",), **stacked)

    def __call__(self, tokens, poison=0.0):
        @jax.checkpoint
        def layer(x, weights):
            kernel, bias, gain, bad = weights
            # The root of zero is finite, and its gradient isn't.
            bias = bias + 0 * jnp.sqrt(jnp.where(bad, 0 * bias, 1))
            return x + gain * jnp.tanh(x @ kernel + bias), None

        bad = jnp.arange(LAYERS) + 1 == poison
        weights = (self.kernel[...], self.bias[...], self.gain[...], bad)
        return jax.lax.scan(layer, self.table[...][tokens], weights)[0] @ self.table[...].T


def loss_fn(model, tokens, poison=0):
    logits = model(tokens, poison).astype(jnp.float32)
    return optax.softmax_cross_entropy_with_integer_labels(logits, tokens[:, ::-1]).mean()


def make_step(policy, release):
    def step(model, optimizer, poison=0):
        if release:
            return policy.release(loss_fn, measure=True)(model, optimizer, TOKENS, poison)
        loss, grads = policy.value_and_grad(loss_fn)(model, optimizer, TOKENS, poison)
        descent = policies.descent(model, optimizer, grads)
        optimizer.update(model, grads)
        return loss, descent

    return step


@pytest.mark.parametrize(
    ("name", "tx"),
    [
        pytest.param(
            "collage_6byte",
            optax.adamw(optax.linear_schedule(1e-2, 0, 9), weight_decay=0.1),
            marks=pytest.mark.slow,
        ),
        ("collage_plus", optax.adamw(1e-2)),
        pytest.param("collage_5byte", optax.lion(1e-3), marks=pytest.mark.slow),
        pytest.param("mixed_bf16", optax.adamw(1e-2), marks=pytest.mark.slow),
    ],
)
def test_release_gives_the_same_weights(name, tx):
    policy, ends = policies.get(name), []
    for release in (False, True):
        model, optimizer = policy.prepare(Stack(), tx)
        start, step = flat(policies.full_precision(model, optimizer)), make_step(policy, release)
        step = nnx.jit(step)
        for _ in range(4):
            loss, descent = step(model, optimizer)
        moved = flat(policies.full_precision(model, optimizer)) - start
        ends.append((moved, loss, descent.by_layer()))
        assert optimizer.step[...] == 4 == optimizer.opt_state.count[...]
    (moved, loss, figures), (released, released_loss, released_figures) = ends
    assert relative_error(released, moved) < 1e-3
    assert float(released_loss) == pytest.approx(float(loss), rel=1e-4)
    assert released_figures.keys() == figures.keys()
    for layer, values in figures.items():
        assert released_figures[layer] == pytest.approx(values, rel=0.01, abs=0.01)


def stacked_outputs(fn, *args):
    """The shapes that scans write slice by slice, without having had them in their carry."""
    shapes = set()
    for eqn in equations(jax.make_jaxpr(fn)(*args)):
        if eqn.primitive.name == "scan":
            body = getattr(eqn.params["jaxpr"], "jaxpr", eqn.params["jaxpr"])
            pairs = zip(eqn.outvars, body.outvars, strict=True)
            shapes |= {out.aval.shape for out, inner in pairs if out.aval.ndim > inner.aval.ndim}
    return shapes


@pytest.mark.parametrize("way", ["release", "narrow sum", "plain"])
def test_the_whole_gradient_never_exists(way):
    policy = policies.get("collage_6byte")
    graphdef, state = nnx.split(policy.prepare(Stack(), optax.adamw(1e-2)))
    step = {
        "release": policy.release(loss_fn),
        "narrow sum": policy.value_and_grad(loss_fn, microbatches=2),
        "plain": policy.value_and_grad(loss_fn),
    }[way]
    shapes = stacked_outputs(lambda state: step(*nnx.merge(graphdef, state), TOKENS), state)
    assert ((LAYERS, WIDTH, WIDTH) in shapes) == (way == "plain")


def test_a_non_finite_gradient_stops_the_step_at_its_layer():
    policy = policies.get("collage_plus")
    model, optimizer = policy.prepare(Stack(), optax.adamw(1e-2))
    before = jax.device_get(policies.full_precision(model, optimizer))
    nnx.jit(make_step(policy, release=True))(model, optimizer, 2)
    after = policies.full_precision(model, optimizer)
    same = [bits(after["kernel"][i]) == bits(before["kernel"][i]) for i in range(LAYERS)]
    assert same == [True, True, False] and bits(after["table"]) == bits(before["table"])
    assert np.isfinite(flat(policies.optax_state(optimizer))).all()
    assert (optimizer.skipped, optimizer.opt_state.count[...]) == (1, 0)


def test_under_a_loss_scale_it_takes_true_gradients_and_backs_off():
    policy = policies.get("collage_plus").replace(compute_dtype="float16", scaling="loss")

    def faint(model, poison):  # Without the scale, float16 would flush its gradients to zero.
        return 1e-7 * loss_fn(model, TOKENS, poison)

    model, optimizer = policy.prepare(Stack(), optax.sgd(1e7))
    start, step = flat(policies.full_precision(model, optimizer)), policy.release(faint)
    graphdef, state = nnx.split((model, optimizer))
    shapes = stacked_outputs(lambda state: step(*nnx.merge(graphdef, state), 0), state)
    assert (LAYERS, WIDTH, WIDTH) not in shapes

    step = nnx.jit(step)
    step(model, optimizer, 0)
    moved = flat(policies.full_precision(model, optimizer)) - start
    assert relative_error(moved, -flat(jax.jit(nnx.grad(loss_fn))(Stack(), TOKENS))) < 0.02
    step(model, optimizer, 2)
    assert (optimizer.skipped, optimizer.opt_state.loss_scale.scale[...]) == (1, 2**14)


def test_clipping_sees_one_layer_at_a_time():
    policy = policies.get("fp32")
    tx = optax.chain(optax.clip_by_global_norm(1e-3), optax.sgd(1.0))
    model, optimizer = policy.prepare(Stack(), tx)
    nnx.jit(policy.release(loss_fn))(model, optimizer, TOKENS)
    moved = jax.tree.map(jnp.subtract, nnx.state(model), nnx.state(Stack()))
    norms = [
        np.linalg.norm(flat([moved[n][i] for n in ("kernel", "bias", "gain")]))
        for i in range(LAYERS)
    ]
    assert [*norms, np.linalg.norm(flat(moved["table"]))] == pytest.approx([1e-3] * 4, rel=1e-3)


@pytest.mark.parametrize(
    ("name", "tx", "model", "message"),
    [
        ("collage_scalify", optax.adamw(1), Stack, "can't run under collage_scalify"),
        ("bf16", optax.adafactor(1), Stack, "can't update FactoredState"),
        ("bf16", optax.MultiSteps(optax.adamw(1), 2), Stack, "can't update MultiStepsState"),
        ("bf16", optax.adamw(1), lambda: nnx.Linear(5, 2, rngs=nnx.Rngs(0)), "no layers"),
    ],
)
def test_what_release_cannot_do_is_refused(name, tx, model, message):
    policy = policies.get(name)
    with pytest.raises(PolicyError, match=message):
        step = policy.release(lambda model: model(TOKENS).mean())
        nnx.eval_shape(lambda: step(*policy.prepare(model(), tx)))


def test_a_narrow_sum_gives_the_whole_batchs_gradient():
    policy = policies.get("collage_6byte")
    model, optimizer = policy.prepare(Stack(), optax.adamw(1e-2))
    whole, summed = (
        nnx.jit(policy.value_and_grad(loss_fn, microbatches=count))(model, optimizer, TOKENS)
        for count in (1, 8)
    )
    assert {leaf.dtype.name for leaf in jax.tree.leaves(summed[1])} == {"bfloat16"}
    assert relative_error(summed[1], whole[1]) < 0.02
    by_role = policies.memory(model, optimizer, microbatches=8).bytes
    assert by_role["gradients"] == 2 * (50 * WIDTH + WIDTH * WIDTH + WIDTH + 1)
    assert by_role["accumulator"] == by_role["weights"]


@pytest.mark.parametrize(
    ("change", "is_stacked"),
    [({"fp8": policies.Fp8(scaling="delayed")}, False), ({"scaling": "loss"}, True)],
)
def test_memory_counts_a_narrow_sums_whole_gradient_only_if_it_is_scaled(change, is_stacked):
    policy = policies.get("collage_6byte").replace(**change)
    model, optimizer = nnx.eval_shape(lambda: policy.prepare(Stack(), optax.adamw(1e-2)))
    by_role = policies.memory(model, optimizer, microbatches=8).bytes
    assert (by_role["gradients"] == by_role["weights"]) == is_stacked


@pytest.mark.parametrize("compile", COMPILERS.values(), ids=COMPILERS)
def test_a_narrow_sum_of_many_parts_does_not_stall(compile):
    """To nearest, a bfloat16 sum of 1,024 equal parts stops at a quarter."""
    policy, params = policies.get("collage_6byte"), jnp.ones(512, jnp.bfloat16)
    state = policy.wrap(optax.sgd(1.0)).init(params)
    mean = policy.value_and_grad(lambda w, x: jnp.sum(w * x[0]), microbatches=1024)
    grads = compile(mean)(params, state, jnp.full(1024, 0.75))[1].astype(jnp.float32)
    assert float(grads.mean()) == pytest.approx(0.75, rel=0.003)
    assert float(jnp.abs(grads - 0.75).max()) < 0.05


def test_a_layer_is_written_only_after_it_has_been_measured():
    """If nothing ordered the two, a GPU's compiler would keep a second copy of the whole state."""
    policy = policies.get("collage_6byte")
    graphdef, state = nnx.split(nnx.eval_shape(lambda: policy.prepare(Stack(), optax.adamw(1e-2))))

    def step(state, asked):
        return policy.release(loss_fn, measure=asked)(*nnx.merge(graphdef, state), TOKENS)

    scans = [e for e in equations(jax.make_jaxpr(step)(state, True)) if e.primitive.name == "scan"]
    (body,) = (scan.params["jaxpr"] for scan in scans if scan.params["reverse"])
    measured = next(eqn for eqn in body.eqns if eqn.primitive.name == "cond")
    later = parts.downstream(body.eqns, measured.outvars)
    stacks = [var for var in body.outvars if var.aval.shape == (LAYERS, WIDTH, WIDTH)]
    assert len(stacks) == 3 and later.issuperset(stacks)
