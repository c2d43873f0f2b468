"""`Policy.serving` in users' models, against plain ones whose weights were rounded by hand."""

import json

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen, nnx
from jax import P, lax
from jax.sharding import AxisType

import policies
from policies import Fp8, Policy, PolicyError
from policies.extend import paths, serving
from tests.excess_precision import with_excess_precision
from tests.helpers import bits, equations, mostly_slow, relative_error

PRESETS = {name: policies.get(name) for name in policies.names()}
PRESETS["delayed"] = PRESETS["collage_plus"].replace(fp8=Fp8(scaling="delayed"))
PRESETS["saved_in_fp8"] = PRESETS["bf16"].replace(saved_activations="float8")


def normal(*shape, seed=0):
    return np.float32(np.random.default_rng(seed).normal(size=shape) / 4)


X, IDS = normal(4, 32, seed=1), np.array([3, 0, 3, 7])


def by_hand(w, format, inputs, stacks=()):
    """The served value of `w`, by way of the exporter's matrices."""
    order = [*stacks, *(a for a in range(w.ndim) if a not in (*stacks, *inputs)), *inputs]
    moved = np.transpose(np.float32(w), order)
    length = np.prod(moved.shape[-len(inputs) :])
    matrices = moved.reshape(*moved.shape[: len(stacks)], -1, length)
    value = np.asarray(serving.quantize(matrices, format).dequantize())
    return value.reshape(moved.shape).transpose(np.argsort(order))


def layers(w, x, wrap=lambda f: f):
    return lax.scan(wrap(lambda x, w: (jnp.tanh(x @ w), None)), x, w)[0]


def in_tiles(w, x):
    return lax.map(jax.checkpoint(lambda x: x @ w), x.reshape(2, 2, -1))


def roundings(jaxpr):
    """The shape of each rounding in a program."""
    found = (e for e in equations(jaxpr) if e.primitive.name == "round_to_served")
    return [eqn.outvars[0].aval.shape for eqn in found]


# Each program with its weight's shape, the axes of its inputs and of its stacks, and the shape
# that is rounded at a time.
PROGRAMS = {
    "transposed": (lambda w: X @ w.T, (8, 32), [1], [], (8, 32)),
    "two_axes": (
        lambda w: jnp.einsum("bhk,hok->bo", X.reshape(4, 2, 16), w),
        (2, 8, 16),
        [0, 2],
        [],
        (2, 8, 16),
    ),
    "reshaped": (lambda w: X @ (2 * w).reshape(32, 8), (2, 16, 8), [0, 1], [], (2, 16, 8)),
    "split": (lambda w: sum(X @ part for part in jnp.split(w, 2, 1)), (32, 8), [0], [], (32, 8)),
    "lookup": (lambda w: jnp.take(w, IDS, axis=0), (8, 32), [1], [], (4, 32)),
    "tiles": (lambda w: in_tiles(w, X), (32, 8), [0], [], (32, 8)),
    "scan": (lambda w: layers(w, X, jax.checkpoint), (2, 32, 32), [1], [0], (32, 32)),
    "moved_stack": (lambda w: layers(w.swapaxes(0, 1)[1:], X), (32, 3, 32), [0], [1], (32, 32)),
    "nested_scans": (
        lambda w: lax.scan(lambda x, w: (layers(w, x), None), X, w.reshape(2, 2, 32, 32))[0],
        (4, 32, 32),
        [1],
        [0],
        (32, 32),
    ),
    "indexed": (lambda w: X @ w[0] @ w[1], (2, 32, 32), [1], [0], (2, 32, 32)),
    "branch": (
        lambda w: lax.cond(X[0, 0] > 0, lambda: X @ w, lambda: -X @ w),
        (32, 8),
        [0],
        [],
        (32, 8),
    ),
    "experts": (
        lambda w: policies.grouped_matmul(X, w, np.array([1, 3])),
        (2, 32, 8),
        [1],
        [0],
        (2, 32, 8),
    ),
}


# These must also carry NVFP4's scale for each matrix. The rest use a format that compiles sooner.
IN_NVFP4 = ("two_axes", "lookup", "moved_stack", "nested_scans", "experts")


@pytest.mark.parametrize("program", mostly_slow(list(PROGRAMS), "transposed", "scan", "tiles"))
def test_blocks_run_along_the_inputs_and_the_gradient_passes_through(program):
    run, shape, inputs, stacks, at_a_time = PROGRAMS[program]
    format = "nvfp4" if program in IN_NVFP4 else "q8_0"
    policy, params = Policy(serving=format), {"w": normal(*shape)}

    def loss(params):
        return jnp.sum(jnp.sin(run(params["w"])))

    expected = {"w": by_hand(params["w"], format, inputs, stacks)}
    found = jax.jit(jax.value_and_grad(policy.transform(loss)))(params)
    assert relative_error(found, jax.jit(jax.value_and_grad(loss))(expected)) < 1e-6
    served = policy.served_weights(loss, params)["w"]
    np.testing.assert_array_equal(served.value(), expected["w"])
    if program in ("two_axes", "moved_stack"):
        codes = served.quantized()
        assert sorted(codes.dequantize().ravel().tolist()) == sorted(expected["w"].flat)
    assert set(roundings(jax.make_jaxpr(policy.transform(loss))(params))) == {at_a_time}


class Attending(linen.Module):
    @linen.compact
    def __call__(self, ids):
        embed = linen.Embed(8, 32)
        x = linen.Conv(32, [2])(linen.LayerNorm()(embed(ids)))
        return embed.attend(linen.MultiHeadDotProductAttention(2, name="mix")(x))


@pytest.mark.slow
def test_a_linen_model_with_attention_a_convolution_and_a_tied_table():
    model, policy = Attending(), Policy(serving="q4_0")
    shapes = jax.eval_shape(model.init, jax.random.key(0), IDS)
    params = jax.tree.map(lambda x: normal(*x.shape), shapes)
    hows = {f"params/mix/{name}/kernel": ("q4_0", [0]) for name in ("query", "key", "value")}
    hows |= {"params/mix/out/kernel": ("q4_0", [0, 1]), "params/Embed_0/embedding": ("q8_0", [1])}
    plain = paths.map_weights(lambda n, w: by_hand(w, *hows[n]) if n in hows else w, params)
    found = jax.jit(policy.transform(model.apply))(params, IDS)
    assert relative_error(found, jax.jit(model.apply)(plain, IDS)) < 1e-6


class Scanned(nnx.Module):
    def __init__(self, make):
        self.blocks = nnx.vmap(lambda key: make(nnx.Rngs(key)))(jax.random.split(jax.random.key(0)))

    def __call__(self, x):
        run = nnx.remat(lambda block, x: jnp.tanh(block(x)))
        return nnx.scan(run, in_axes=(0, nnx.Carry), out_axes=nnx.Carry)(self.blocks, x)


def filled(make):
    model = nnx.eval_shape(make)
    nnx.update(
        model, jax.tree.map(lambda x: jnp.array(normal(*x.shape, seed=x.size)), nnx.state(model))
    )
    return model


ADAPTED = {
    "kernel": lambda rngs: nnx.LoRALinear(32, 32, lora_rank=2, use_bias=False, rngs=rngs),
    "base_module/kernel": lambda rngs: nnx.LoRA(
        32, 2, 32, base_module=nnx.Linear(32, 32, use_bias=False, rngs=rngs), rngs=rngs
    ),
}


@pytest.mark.parametrize("kernel", mostly_slow(list(ADAPTED), "kernel"))
def test_flaxs_adapters_are_rounded_with_their_base(kernel):
    policy = Policy(serving="q8_0", frozen="int8")
    model = filled(lambda: Scanned(ADAPTED[kernel]))
    model, optimizer = policy.prepare(model, optax.sgd(1), wrt=nnx.LoRAParam)
    held = paths.by_name(nnx.state(model))
    base, (a, b) = held.pop(f"blocks/{kernel}")[...], held.values()
    served = by_hand(base + a @ b, "q8_0", [1], [0])
    value, whole = jax.jit(jax.value_and_grad(lambda w: layers(w, X).sum()))(served)

    def loss(model):
        return model(X).sum()

    found = nnx.jit(policy.value_and_grad(loss))(model, optimizer)
    assert relative_error(found, (value, whole @ b.mT, a.mT @ whole)) < 1e-5
    (weight,) = policy.served_weights(model, X).values()
    assert weight.merged == tuple(held)
    np.testing.assert_array_equal(weight.value(), served)


def step(policy, params, loss, **options):
    state = policy.wrap(optax.sgd(1)).init(params)
    value, grads = policy.value_and_grad(loss, **options)(policy.cast(params), state, X)
    return value, policies.scaling.unscale(policies.gradient_tree(grads))


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", ["mixed_fp16", "collage_6byte", "delayed", "saved_in_fp8", "scalify_fp16"]
)
def test_a_policy_computes_what_it_would_on_the_served_weights(name):
    """NVFP4's values are exact in 16 bits, so the two runs have the same operands."""
    policy, params = PRESETS[name].replace(strict=True), {"w": normal(2, 32, 32)}
    read = policies.scaling.unscale(policy.cast(params))["w"]

    def run(policy, params):
        def loss(params, x):
            return jnp.mean(layers(params["w"], x) ** 2)

        return jax.jit(lambda params: step(policy, params, loss, microbatches=2))(params)

    found = run(policy.replace(serving="nvfp4"), params)
    assert relative_error(found, run(policy, {"w": by_hand(read, "nvfp4", [1], [0])})) < 5e-3


@pytest.mark.parametrize("unroll", [False, True])
def test_the_backward_pass_keeps_no_rounded_weight(unroll):
    params = {"w": normal(2, 32, 32), "out": normal(32, 64)}

    def loss(params, x):
        w = params["w"]
        hidden = jnp.tanh(jnp.tanh(x @ w[0]) @ w[1]) if unroll else layers(w, x)
        return jnp.sum(in_tiles(params["out"], hidden) ** 2)

    def report(policy):
        state = jax.eval_shape(policy.wrap(optax.sgd(1)).init, params)
        return policies.report(loss, policy.cast(params), state, X)

    found = report(PRESETS["bf16"].replace(serving="q4_0"))
    assert found.saved_bytes <= report(PRESETS["bf16"]).saved_bytes
    assert found.served == (("out", "q4_0"), ("w", "q4_0"))
    assert "served in" in str(found)


def test_small_updates_add_up_until_a_code_flips():
    """Each step is a 64th of bfloat16's spacing, and only the low word can hold it."""
    policy = PRESETS["collage_plus"].replace(serving="q8_0")
    start, tx = np.full((32, 1), 0.5, "f4"), policy.wrap(optax.sgd(2.0**-14))
    start[0] = 1

    def one(carry, _):
        value, grads = policy.value_and_grad(lambda p: -(jnp.eye(32)[1] @ p["w"])[0])(*carry)
        return policy.update(tx, grads, carry[1], carry[0]), -value

    def run(params):
        (params, _), seen = lax.scan(one, (policy.cast(params), tx.init(params)), length=4096)
        return params["w"], seen

    end, seen = with_excess_precision(run)({"w": start})
    assert end[1, 0] == 0.75
    first, last = (by_hand(w, "q8_0", [0])[1, 0] for w in (start, end))
    assert first < last
    np.testing.assert_allclose([*seen[:8], seen[-1]], [*[first] * 8, last], rtol=2**-8)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("format", "kind"), [("q4_0", AxisType.Explicit), ("nvfp4", AxisType.Auto)]
)
def test_shards_that_cut_a_block_change_no_value(format, kind):
    mesh, w = jax.make_mesh((2,), ("d",), axis_types=(kind,)), normal(32, 8)
    product = jax.shard_map(
        lambda x, w: lax.psum(x @ w, "d"), in_specs=(P(None, "d"), P("d")), out_specs=P()
    )
    run = Policy(serving=format).transform(lambda params, x: product(x, params["w"]))
    with jax.set_mesh(mesh):
        placed = jax.device_put(({"w": w}, np.eye(32, dtype="f4")), (P("d"), P(None, "d")))
        found = jax.jit(run)(*placed)
    np.testing.assert_array_equal(found, by_hand(w, format, [0]))


@pytest.mark.slow
def test_under_vmap_and_inside_shard_map():
    run = Policy(serving="nvfp4").transform(lambda params: jnp.eye(32) @ params["w"])
    mesh, w = jax.make_mesh((2,), ("d",), axis_types=(AxisType.Auto,)), normal(4, 32, 8)
    both = jax.shard_map(jax.vmap(run), mesh=mesh, in_specs=P("d"), out_specs=P("d"))
    np.testing.assert_array_equal(jax.jit(both)({"w": w}), by_hand(w, "nvfp4", [1], [0]))


def test_a_model_under_another_policy_reads_weights_unrounded():
    policy, layer = (
        Policy(serving="q8_0"),
        filled(lambda: nnx.Linear(32, 8, use_bias=False, rngs=nnx.Rngs(0))),
    )
    w, wide = np.asarray(layer.kernel[...]), Policy().transform(lambda params, x: x @ params["w"])

    def all_three(student, teacher, x):
        shared = {"w": student.kernel[...]}
        return lax.map(lambda x: (student(x), teacher(x), wide(shared, x)), x)

    found = nnx.jit(policy.transform(all_three))(
        policy.apply(layer), Policy().apply(layer), np.eye(32, dtype="f4")
    )
    assert bits(found) == bits((by_hand(w, "q8_0", [0]) + 0, w, w))


NAMES = {
    "embed/embedding": (8, 32),
    "position_embed/embedding": (8, 32),
    "layers/0/moe/experts/kernel": (4, 32, 64),
    "layers/0/moe/gate/kernel": (32, 4),
    "layers/1/up/kernel": (32, 64),
    "layers/1/up/bias": (2, 64),
    "lm_head/kernel": (32, 8),
    "classifier/kernel": (32, 2),
}


@pytest.mark.parametrize(
    ("format", "overrides", "expected"),
    [
        ("q4_0", {}, "q8_0 - q4_0 - q4_0 - q8_0 -"),
        ("int4", {}, "- - int4 - int4 - - -"),
        ("q4_0", {"head": "q4_0", "layers/0": "q8_0"}, "q4_0 - q8_0 - q4_0 - q4_0 -"),
        ("q4_0", {"*": "fp8", "layers/1:": None}, "- - fp8 - - - - -"),
        (
            None,
            dict.fromkeys(["gate", "position_embed", "classifier", "up"], "fp8"),
            "- fp8 - fp8 fp8 - - fp8",
        ),
    ],
)
def test_defaults_and_overrides(format, overrides, expected):
    policy = Policy(serving=format, overrides={k: {"serving": v} for k, v in overrides.items()})
    found = serving.formats(policy, {name: np.ones(shape) for name, shape in NAMES.items()})
    assert [found.get(name, "-") for name in NAMES] == expected.split()
    assert policy.serves and policy.without_serving == Policy()


def test_a_dense_layer_is_rounded_though_its_name_has_norm_or_conv():
    dense = {name: np.ones((32, 8)) for name in ("pwconv/kernel", "normal_proj/kernel")}
    others = {"conv/kernel": np.ones((3, 32, 8)), "norm/weight": np.ones((2, 32))}
    assert serving.formats(Policy(serving="q4_0"), dense | others).keys() == dense.keys()


def test_a_policy_that_was_saved_without_the_field_is_the_same_preset():
    fields = json.loads(PRESETS["collage_plus"].to_json())
    del fields["serving"]
    assert Policy.from_dict(fields).name == "collage_plus"


class Doubled(nnx.LoRALinear):
    def __call__(self, x):
        return super().__call__(x) + self.lora(x)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda rngs: nnx.Linear(48, 2, rngs=rngs), "q4_0 can't hold kernel: it has 48 inputs"),
        (lambda rngs: Doubled(48, 2, lora_rank=1, rngs=rngs), "what the Doubled"),
        (lambda rngs: nnx.WeightNorm(nnx.Linear(48, 2, rngs=rngs), rngs=rngs), "assigns"),
    ],
)
def test_what_cannot_be_served_is_refused_by_name(make, message):
    with pytest.raises(PolicyError, match=message):
        Policy(serving="q4_0").transform(make(nnx.Rngs(0)))(np.ones((1, 48)))
