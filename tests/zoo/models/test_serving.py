"""Under `serving`, a model computes what a plain one does whose weights are the file's."""

import dataclasses

import jax
import numpy as np
import optax
import pytest
from flax import nnx

import policies
import zoo
from policies.extend import serving
from tests.helpers import bits, relative_error
from tests.zoo.models.make_reference import FOLDER
from tests.zoo.pretrained import quantized_models
from zoo import data, tasks
from zoo.models import lazy, lora, placement, sharding, weights
from zoo.pretrained import huggingface, origins, served
from zoo.runtime import meshes

ADAPTERS = lora.LoraConfig(rank=2, alpha=3.0, tokens=(3, 7))
IS_ADAPTER = nnx.PathContains("lora")


def shape_of(name, **changes):
    shape = huggingface.Published(str(FOLDER / name)).config
    sizes = {"width": 32, "mlp_width": 32, "layers": 2, "heads": 2, "kv_heads": 2, "head_dim": 16}
    return dataclasses.replace(shape, **sizes, **changes)


def drawn(model):
    """`model` with random bfloat16 values, held in float32."""
    rng = np.random.default_rng(0)
    for name, param in params_of(model).items():
        value = rng.normal(0, 0.1, param.shape) + name.endswith("scale")
        param.set_value(jax.numpy.asarray(value.astype("bfloat16").astype("f4")))
    return model


def params_of(model):
    flat = nnx.to_flat_state(nnx.state(model, nnx.Param))
    return {"/".join(map(str, path)): param for path, param in flat}


def loss_and_batch(shape):
    inputs, targets = np.random.default_rng(1).integers(3, 16, (2, 4, 8), np.int32)
    task = tasks.task_for(data.DataConfig(), shape)
    batch = {"inputs": inputs, "targets": targets, "weights": np.ones((4, 8), "f4")}
    return lambda model, batch: task.loss(model, batch)[0], batch


def as_in_the_file(policy, shape, values):
    """A plain model, whose weights have been through the exporter's quantizer."""
    formats = serving.formats(policy, params_of(weights.abstract(shape)))
    rows = {n: values[n].swapaxes(-1, -2) if "kernel" in n else values[n] for n in formats}
    values = dict(values)
    for group in serving.fused(formats):
        peak = np.max([np.abs(rows[name]).max((-2, -1)) for name in group], axis=0)
        for name in group:
            served = serving.quantize(rows[name], formats[name], peak).dequantize()
            values[name] = served.swapaxes(-1, -2) if "kernel" in name else served
    return weights.into_model(shape, values)


def loss_and_gradient(policy, model, loss, batch, wrt=nnx.Param):
    def run(model, batch):
        prepared = policy.prepare(model, optax.sgd(1), wrt=wrt, dither=False)
        value, grads = policy.value_and_grad(loss)(*prepared, batch)
        return value, weights.by_name(policies.gradient_tree(grads))

    return jax.jit(run)(model, batch)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::policies.OffloadWarning")
@pytest.mark.parametrize(("axis", "format"), [("expert", "nvfp4"), ("tensor", "q8_0")])
def test_a_released_step_on_a_mesh_follows_the_files_gradient(axis, format):
    """Under `tensor`, each device has half of a block of the experts' `down`."""
    shape = shape_of("granite_moe", remat="full")
    model, (loss, batch) = drawn(weights.abstract(shape)), loss_and_batch(shape)
    policy = policies.Policy(serving=format)
    before = jax.device_get(weights.parameters(model))
    expected, grads = jax.jit(nnx.value_and_grad(loss))(
        as_in_the_file(policy, shape, before), batch
    )
    mesh = meshes.make_mesh(meshes.MeshConfig(data=1, **{axis: 2}), 2)
    nnx.update(model, jax.device_put(nnx.state(model), sharding.param_shardings(mesh, model)))

    @jax.jit
    def step(model):
        model, optimizer = policy.prepare(model, optax.sgd(1), offload="activations")
        with placement.current(placement.Placement(mesh)):
            return policy.release(loss)(model, optimizer, batch), weights.parameters(model)

    value, after = jax.device_get(step(model))
    np.testing.assert_allclose(value, expected, rtol=1e-6)
    assert relative_error(jax.tree.map(np.subtract, before, after), weights.by_name(grads)) < 1e-4


@pytest.mark.parametrize(
    ("name", "wide"),
    [
        ("qwen3_5_moe", "router shared_gate step strength"),
        ("gemma4", "projection"),
        ("bert_classifier", "classifier pooler position_embed segment_embed"),
    ],
)
def test_the_forward_pass_rounds_what_formats_names(name, wide):
    """Under fp8, a row of any length is one block, so the reference models' shapes will do."""
    shape = huggingface.Published(str(FOLDER / name)).config
    model, tokens = weights.abstract(shape), np.ones((1, 4), "i4")
    params = params_of(model)
    formats = serving.formats(policies.Policy(serving="q4_0"), params)
    matrices = [name for name in params if name.endswith(("kernel", "embedding"))]
    assert {name.split("/")[-2] for name in matrices if name not in formats} == set(wide.split())
    assert [name for name, format in formats.items() if format != "q4_0"] == ["embed/embedding"]

    policy = policies.Policy(serving="fp8", overrides={"embedding": {"serving": "fp8"}})
    found = jax.eval_shape(lambda model: policy.served_weights(lambda m: m(tokens), model), model)
    assert found.keys() == serving.formats(policy, params).keys() >= formats.keys()
    for name, weight in found.items():
        *stacks, first, last = params[name].shape
        rows = (first, last) if name.endswith("embedding") else (last, first)
        assert jax.eval_shape(type(weight).quantized, weight).shape == (*stacks, *rows), name


def test_an_override_reaches_a_depth_and_leaves_its_router_wide():
    policy = policies.Policy(serving="q4_0", overrides={"blocks/-1": {"serving": "q8_0"}})
    model = nnx.eval_shape(policy.apply, weights.abstract(shape_of("granite_moe")))
    formats = serving.formats(policy, params_of(model))
    assert [formats[f"blocks/{at}_of_2/mlp/experts/up/kernel"] for at in ("0:1", "1:2")] == [
        "q4_0",
        "q8_0",
    ]
    assert not any("router" in name for name in formats)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "targets", "tied", "format", "frozen"),
    [
        ("llama", "blocks", True, "q8_0", "nf4"),
        ("granite_moe", "experts", False, "nvfp4", "bfloat16"),
    ],
)
def test_an_adapter_is_rounded_with_its_base(family, targets, tied, format, frozen):
    shape, config = shape_of(family, tied_head=tied), dataclasses.replace(ADAPTERS, targets=targets)
    model = drawn(lora.adapt(drawn(weights.abstract(shape)), config, jax.random.key(0)))
    loss, batch = loss_and_batch(shape)
    policy = policies.Policy(serving=format, frozen=frozen, overrides={"head": {"serving": "q8_0"}})
    held = params_of(policy.prepare(model, optax.sgd(1), wrt=IS_ADAPTER)[0])
    held = {name: np.asarray(weight[...], "f4") for name, weight in held.items()}
    merged = lora.merged({name: lazy.as_lazy(x) for name, x in held.items()}, ADAPTERS)
    plain = as_in_the_file(policy, shape, {name: x.whole() for name, x in merged.items()})
    expected, grads = jax.jit(nnx.value_and_grad(loss))(plain, batch)
    value, found = loss_and_gradient(policy, model, loss, batch, IS_ADAPTER)
    np.testing.assert_allclose(value, expected, rtol=1e-6)

    # The chain rule gives each factor's gradient from that of the merged weight.
    grads = weights.by_name(grads)
    for name, gradient in found.items():
        layer, _, factor = name.rpartition("/lora/")
        whole = np.asarray(grads.get(f"{layer}/kernel", grads["embed/embedding"]))
        if factor == "rows":
            by_hand = (whole if layer == "embed" else whole.T)[list(ADAPTERS.tokens)]
        elif factor == "a":
            by_hand = ADAPTERS.scale * whole @ held[f"{layer}/lora/b"].swapaxes(-1, -2)
        else:
            by_hand = ADAPTERS.scale * held[f"{layer}/lora/a"].swapaxes(-1, -2) @ whole
        assert relative_error(gradient, by_hand) < 1e-4, name


@pytest.mark.slow
def test_a_weight_that_was_published_in_the_format_is_left_alone_by_both_sides(tmp_path):
    """The last layer's MLP is in NVFP4, with scales that our quantizer wouldn't choose."""
    name = str(quantized_models.publish(tmp_path, "mixed"))
    policy, model = policies.Policy(serving="nvfp4"), zoo.from_pretrained(name)
    seen = policy.served_weights(lambda model: model(np.ones((1, 4), "i4")), model)
    chosen = served.rounding(origins.read(name).run, "nvfp4")
    exported, held = served.read(name, chosen).values(), params_of(model)
    kept = chosen.formats.keys() - seen.keys()
    assert kept == {f"blocks/1:2_of_2/mlp/{part}/kernel" for part in ("gate", "up", "down")}
    assert bits([exported[n].whole() for n in kept]) == bits([held[n][...] for n in kept])
    other = "blocks/1:2_of_2/attention/key/kernel"
    np.testing.assert_array_equal(exported[other].whole(), seen[other].value())
