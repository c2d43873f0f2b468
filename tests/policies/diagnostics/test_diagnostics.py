import collections

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import policies
from tests.excess_precision import COMPILERS
from tests.policies.models import TOKENS, Transformer, token_loss

# Steps of 2^-10 are lost on bfloat16 weights of 1, and exact on weights of 2^-4.
PARAMS = {
    "big": {"w": jnp.ones(3)},
    "small": {"w": jnp.full(1, 2.0**-4)},
    "idle": {"w": jnp.ones(9)},
}
GRADS = {"big": {"w": jnp.ones(3)}, "small": {"w": jnp.ones(1)}, "idle": {"w": jnp.zeros(9)}}


def measure(name, tx, compile=jax.jit):
    policy = policies.get(name)
    tx = policy.wrap(tx)
    fn = compile(lambda params, state, grads: policies.descent(params, state, grads, tx=tx))
    return fn(policy.cast(PARAMS), tx.init(PARAMS), policy.cast(GRADS))


@pytest.mark.parametrize("compile", COMPILERS.values(), ids=COMPILERS)
def test_descent_by_hand(compile):
    plain = measure("bf16", optax.sgd(2.0**-10), compile)
    lossy = {"edq": 2.0**-11, "edq_ratio": 0.25, "lost_updates": 0.75}
    high = {f"{key}_high": value for key, value in lossy.items()}
    assert plain.total() == lossy | high
    lost = {name: figures["lost_updates"] for name, figures in plain.by_layer().items()}
    assert lost == {"big": 1, "small": 0, "idle": 0}
    paired = measure("collage_light", optax.sgd(2.0**-10), compile)
    assert paired.total() == {"edq": 2.0**-9, "edq_ratio": 1, "lost_updates": 0} | high


def test_descent_counts_the_papers_own_low_words():
    figures = measure("bf16", policies.collage_adamw(2.0**-10, weight_decay=0)).total()
    assert figures["edq"] == pytest.approx(2.0**-9, rel=0.02)
    assert (figures["lost_updates"], figures["lost_updates_high"]) == (0, 0.75)


def test_descent_splits_a_stack_into_its_layers():
    policy = policies.get("bf16")
    tx = policy.wrap(optax.sgd(2.0**-10))
    params = {
        "blocks": {"mlp": {"w": jnp.array([[1.0, 1.0], [2.0**-4, 1.0]])}},
        "head": jnp.ones(2),
    }
    grads = jax.tree.map(jnp.ones_like, params)
    layers = policies.descent(
        policy.cast(params), tx.init(params), grads, tx=tx, stacked=["blocks"]
    )
    lost = {name: figures["lost_updates"] for name, figures in layers.by_layer().items()}
    assert lost == {"blocks/0": 1, "blocks/1": 0.5, "head": 1}


BYTES = {
    "fp32": 16,
    "mixed_bf16": 16,
    "mixed_fp16": 16,
    "bf16": 8,
    "bf16_fp32_moments": 12,
    "collage_light": 10,
    "collage_plus": 12,
    "stochastic": 8,
    "collage_8bit": 7.0625,
    "collage_6byte": 6.0625,
    "collage_5byte": 5.09375,
    "collage_qlora": 12,
    "collage_fp8": 12,
    "collage_int8": 12,
    "collage_nvfp4": 12,
    "scalify_fp16": 14,
    "scalify_fp16_master": 12,
    "scalify_fp8": 11,
    "scalify_fp8_state": 7,
    "collage_scalify": 9,
}


@pytest.mark.parametrize("name", policies.names())
def test_bytes_a_parameter(name):
    policy, weights = policies.get(name), np.ones((512, 64), "f")
    params, state = policy.cast(weights), policy.wrap(optax.adamw(1e-3)).init(weights)
    assert policies.memory(params, state).bytes_per_parameter == pytest.approx(
        BYTES[name], abs=1e-3
    )


def test_the_report_lists_each_matmul_of_both_passes():
    model, optimizer = policies.get("collage_plus").prepare(
        nnx.jit(Transformer)(), optax.MultiSteps(optax.adamw(1e-3), 2)
    )
    report = policies.report(token_loss, model, optimizer, TOKENS)
    passes = collections.Counter(matmul.direction for matmul in report.matmuls)
    assert (passes["forward"], passes["backward"]) == (Transformer.MATMULS, 2 * Transformer.MATMULS)
    assert passes["recomputed"] and not report.escaped
    paths = collections.Counter(m.path for m in report.matmuls if m.direction == "backward")
    assert paths["embed/embedding"] == paths["mix"] == paths["blocks/up/kernel"] == 2
    assert {m.operands for m in report.matmuls} == {("bfloat16", "bfloat16")}
    assert report.memory.by_role["other_state"] == 4
    assert "kept in float32:\n  acc_grads/" in str(report)
    assert model.calls[...] == 0


def test_a_gpus_descent_by_layer_is_the_whole_stacks(monkeypatch):
    policy, rng = policies.get("stochastic"), np.random.default_rng(0)
    tx = policy.wrap(optax.chain(optax.clip_by_global_norm(1), optax.sgd(0.01)))
    params = {"blocks": {"w": rng.random((3, 8, 8), "f"), "b": rng.random((3, 8), "f")}}
    inputs = (policy.cast(params), tx.init(params), policy.cast(params))

    def measure():
        return jax.jit(lambda *args: policies.descent(*args, tx=tx, stacked="blocks"))(*inputs)

    whole = measure()
    monkeypatch.setattr("policies.diagnostics.descent._LARGE", 100)
    monkeypatch.setattr(
        jax.lax,
        "platform_dependent",
        lambda *args, **cases: (cases.get("cuda") or cases["default"])(*args),
    )
    by_layer = measure()
    assert by_layer.layers == whole.layers
    np.testing.assert_allclose(by_layer.sums, whole.sums, rtol=1e-5)
