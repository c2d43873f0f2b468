"""The families with the most parts, under policies, on a mesh and with gradient release."""

import dataclasses
import itertools

import jax
import numpy as np
import optax
import pytest
from flax import nnx

import policies
from policies.tracing import stacks
from tests.helpers import relative_error
from tests.zoo.models.make_reference import FOLDER
from zoo import data, tasks
from zoo.models import placement, sharding, weights
from zoo.pretrained import huggingface
from zoo.runtime import meshes

NAMES = "llama3 qwen2 qwen3 mistral gemma3 pythia modernbert modernbert_classifier".split()
NAMES += ["qwen3_moe", "granite_moe"]
# The most that the gradient may differ from float32's, by the narrowest type that computes it.
ERRORS = {"collage_6byte": 0.05, "scalify_fp16": 0.01, "collage_fp8": 0.4, "collage_scalify": 0.4}


def case(name, **changes):
    """A reference model's shape with weights of a usual size, its loss, and a batch."""
    shape = dataclasses.replace(huggingface.Published(str(FOLDER / name)).config, **changes)
    rng, offset = np.random.default_rng(0), shape.family != "gemma3"
    drawn = {
        name: (rng.normal(0, 0.1, size) + offset * name.endswith("scale")).astype("bfloat16")
        for name, size in weights.shapes(shape).items()
    }
    model = weights.into_model(shape, {name: x.astype("f4") for name, x in drawn.items()})
    segments = np.int32([np.repeat([1, 2, 0], [3, 4, 5]), np.repeat([1, 2], [5, 7])])
    inputs, targets = rng.integers(3, 32, (2, 2, 12), np.int32)
    batch = {"inputs": inputs, "targets": targets, "weights": np.float32(segments > 0)}
    batch |= {"mask": np.int32(segments > 0)} if shape.is_encoder else {"segments": segments}
    if shape.labels:
        batch |= {"targets": np.int32([0, 2]), "weights": np.ones(2, "f4")}
    task = tasks.task_for(data.DataConfig(), shape)
    return model, lambda model, batch: task.loss(model, batch)[0], batch


def gradient(policy, model, loss, batch):
    prepared = policy.prepare(model, optax.sgd(1))
    return policies.gradient_tree(policy.value_and_grad(loss)(*prepared, batch)[1])


def in_float32(model, loss, batch):
    return jax.jit(nnx.grad(loss))(model, batch)


# Each preset once, while the models take turns. These meet the presets that rewrite them most.
MODEL_FOR = dict(zip(policies.names(), itertools.cycle(NAMES))) | {
    "collage_int8": "gpt_oss",
    "scalify_fp16": "gemma4_moe",
    "scalify_fp16_master": "qwen3_5_moe",
}
TRACED = [
    pytest.param(name, preset, marks=() if preset == "collage_fp8" else pytest.mark.slow)
    for preset, name in MODEL_FOR.items()
]


@pytest.mark.parametrize(("name", "preset"), TRACED)
def test_gradients_trace(name, preset):
    model, loss, batch = case(name)
    found = jax.eval_shape(lambda: gradient(policies.get(preset), model, loss, batch))
    cut = stacks.cut(model, policies.get(preset).patterns)
    assert [x.shape for x in jax.tree.leaves(found)] == [x.shape for x in jax.tree.leaves(cut)]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "preset"),
    [
        ("qwen3", "scalify_fp16"),
        ("gemma3", "collage_scalify"),
        ("pythia", "collage_fp8"),
        ("granite_moe", "collage_6byte"),
        ("modernbert", "collage_6byte"),
    ],
)
def test_gradients_are_near_those_in_float32(name, preset):
    model, loss, batch = case(name)
    found = jax.jit(lambda model: gradient(policies.get(preset), model, loss, batch))(model)
    assert relative_error(found, in_float32(model, loss, batch)) < ERRORS[preset]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "axis"), [("gemma3", "tensor"), ("modernbert_classifier", "fsdp")]
)
def test_a_released_step_on_a_mesh_follows_the_plain_gradient(name, axis):
    model, loss, batch = case(name, remat="full")
    expected, before = in_float32(model, loss, batch), jax.tree.leaves(model)
    mesh = meshes.make_mesh(meshes.MeshConfig(data=1, **{axis: 2}), 2)
    nnx.update(model, jax.device_put(nnx.state(model), sharding.param_shardings(mesh, model)))

    @jax.jit
    def step(model):
        policy = policies.get("fp32")
        model, optimizer = policy.prepare(model, optax.sgd(1))
        with placement.current(placement.Placement(mesh)):
            policy.release(loss)(model, optimizer, batch)
        return jax.tree.leaves(nnx.state(model, nnx.Param))

    moved = [
        np.asarray(old) - np.asarray(new) for old, new in zip(before, step(model), strict=True)
    ]
    assert relative_error(moved, expected) < 1e-4


def test_a_small_scale_in_gemmas_norm_survives_bfloat16():
    """1 + 2⁻⁹ is 1 in bfloat16, so adding there would hide such a weight from the model."""
    norm = case("gemma3")[0].final_norm
    norm.scale[...] = np.full(16, 2.0**-9, "f4")
    x = np.random.default_rng(0).normal(size=(500, 16)).astype("f4")
    found = np.float32(nnx.jit(lambda norm: norm(x))(policies.get("bf16").apply(norm)))
    unscaled = x / np.sqrt(np.square(x).mean(-1, keepdims=True) + norm.epsilon)
    assert np.mean(found / unscaled) - 1 == pytest.approx(2.0**-9, rel=0.1)
