"""Each lean form of attention and of the loss gives the plain form's values and gradients."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import policies
from tests.helpers import relative_error
from zoo.data import Text
from zoo.models import ModelConfig, losses, placement, weights
from zoo.models.layers import attention, fused_attention
from zoo.runtime import meshes


def split_over(**mesh):
    return placement.Placement(meshes.make_mesh(meshes.MeshConfig(**mesh), 2))


def both_passes(attend, length, key_heads, padded, dtype="float32"):
    rng = np.random.default_rng(0)
    query, key, value, gradient = (
        rng.normal(0, 0.4, (2, length, heads, 64)).astype("bfloat16").astype(dtype)
        for heads in (2, key_heads, key_heads, 2)
    )
    mask = rng.random((2, length)) < 0.7 if padded else None

    @jax.jit
    def run(*inputs):
        result, pullback = jax.vjp(lambda *inputs: attend(*inputs, mask), *inputs)
        return result, *pullback(gradient)

    return [np.float32(x) for x in run(query, key, value)]


def plain(length, causal, form=attention.plain):
    return functools.partial(form, positions=jnp.arange(length) if causal else None)


@pytest.mark.parametrize(
    ("causal", "key_heads", "mesh"),
    [
        (True, 1, {"data": 1, "tensor": 2}),
        pytest.param(False, 2, {"data": 2}, marks=pytest.mark.slow),
    ],
)
def test_the_tpu_kernel_in_interpret_mode(causal, key_heads, mesh):
    splash = functools.partial(fused_attention.splash, causal=causal, interpret=True)
    case = (384, key_heads, not causal)
    found = both_passes(
        fused_attention.on_each_device(split_over(**mesh), splash), *case, "bfloat16"
    )
    assert max(map(relative_error, found, both_passes(plain(384, causal), *case))) < 0.01


def test_the_gpu_kernels_call_in_its_xla_form():
    call = functools.partial(fused_attention.cudnn, causal=True, implementation="xla")
    found = both_passes(fused_attention.on_each_device(split_over(data=2), call), 24, 1, False)
    assert max(map(relative_error, found, both_passes(plain(24, True), 24, 1, False))) < 1e-5


@pytest.mark.parametrize("causal", [True, False])
def test_blockwise_attention_with_a_last_short_block(causal):
    found, expected = (
        both_passes(plain(300, causal, form), 300, 1, not causal)
        for form in (attention.blockwise, attention.plain)
    )
    assert max(map(relative_error, found, expected)) < 1e-5


def test_each_block_of_queries_has_its_own_dropout():
    ones = jnp.ones((1, 2 * attention.QUERY_BLOCK, 1, 1))
    options = {"positions": None, "dropout": 0.5, "dropout_key": jax.random.key(0)}
    kept = jax.jit(lambda x: attention.blockwise(x, x, x, None, **options))(ones).reshape(2, -1)
    assert np.mean(kept[0] == kept[1]) < 0.2 and np.mean(kept) == pytest.approx(1, abs=0.02)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("preset", "remat", "tolerance"),
    [("fp32", "matmuls", 1e-5), ("collage_plus", "full", 0.02), ("scalify_fp16", "none", 0.005)],
)
def test_a_loss_in_blocks_has_the_whole_losss_gradient(preset, remat, tolerance, monkeypatch):
    shape = {"family": "llama", "layers": 1, "width": 16, "heads": 2}
    rng, policy = np.random.default_rng(0), policies.get(preset)
    config = ModelConfig(**shape).completed(200, 10)
    drawn = {
        name: (rng.normal(0, 0.1, size) + name.endswith("scale")).astype("f4")
        for name, size in weights.shapes(config).items()
    }
    tokens = rng.integers(0, 200, (2, 11))
    batch = {"inputs": tokens[:, :-1], "targets": tokens[:, 1:], "weights": np.ones((2, 10), "f")}

    def whole(model):
        logits = model(batch["inputs"])
        return optax.softmax_cross_entropy_with_integer_labels(logits, batch["targets"]).mean()

    def in_blocks(model):
        with placement.current(split_over(data=2)):
            prepared = policy.prepare(model, optax.sgd(1))
            loss, grads = policy.value_and_grad(Text().loss)(*prepared, batch)
        return loss, policies.gradient_tree(grads)

    monkeypatch.setattr(losses, "MOST_LOGITS", 4 * 200)
    monkeypatch.setattr(attention, "QUERY_BLOCK", 4)
    lean = ModelConfig(**shape, attention="blockwise", remat=remat).completed(200, 10)
    lowered = jax.jit(in_blocks).lower(weights.into_model(lean, drawn))
    assert "2x4x200x" in lowered.as_text() and "2x10x200x" not in lowered.as_text()
    loss, grads = lowered.compile()(weights.into_model(lean, drawn))
    expected_loss, expected = nnx.jit(nnx.value_and_grad(whole))(weights.into_model(config, drawn))
    assert float(loss) == pytest.approx(float(expected_loss), rel=tolerance)
    assert relative_error(jax.tree.leaves(grads), jax.tree.leaves(expected)) < tolerance
