"""Under `serving`, a model computes what a plain one does whose weights are the file's."""

import dataclasses

import jax
import numpy as np
import optax
import pytest
from flax import nnx

import policies
from policies.extend import serving
from tests.helpers import relative_error
from tests.zoo.models.make_reference import FOLDER
from zoo import data, tasks
from zoo.models import lazy, lora, weights
from zoo.pretrained import huggingface

ADAPTERS = lora.LoraConfig(rank=2, alpha=3.0, targets=("blocks", "mlp"), tokens=(3, 7))
IS_ADAPTER = nnx.PathContains("lora")


def shape_of(name, **changes):
    shape = huggingface.Published(str(FOLDER / name)).config
    return dataclasses.replace(shape, **{"width": 32, "mlp_width": 32, "layers": 2, **changes})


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


@pytest.mark.parametrize("format", ["q4_0", "nvfp4"])
def test_the_loss_and_the_gradient_are_those_of_the_file(format):
    shape = shape_of("llama", heads=2, kv_heads=2, head_dim=16, tied_head=True, remat="full")
    model, (loss, batch) = drawn(weights.abstract(shape)), loss_and_batch(shape)
    policy = policies.Policy(serving=format)
    plain = as_in_the_file(policy, shape, weights.parameters(model))
    expected, grads = jax.jit(nnx.value_and_grad(loss))(plain, batch)
    value, found = loss_and_gradient(policy, model, loss, batch)
    np.testing.assert_allclose(value, expected, rtol=1e-6)
    assert relative_error(found, weights.by_name(grads)) < 1e-5


@pytest.mark.parametrize(
    ("format", "frozen", "tied"), [("q4_0", "nf4", True), ("nvfp4", "bfloat16", False)]
)
def test_an_adapter_is_rounded_with_its_base(format, frozen, tied):
    shape = shape_of("llama", heads=2, kv_heads=2, head_dim=16, tied_head=tied)
    model = drawn(lora.adapt(drawn(weights.abstract(shape)), ADAPTERS, jax.random.key(0)))
    loss, batch = loss_and_batch(shape)
    policy = policies.Policy(serving=format, frozen=frozen)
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
