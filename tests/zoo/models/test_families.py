import json
import math
import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import safetensors.numpy
from flax import nnx

import policies
import zoo
from tests.helpers import mostly_slow
from tests.zoo.models.make_reference import FOLDER, MODELS, inputs
from zoo import config, data, tasks
from zoo.errors import UserError
from zoo.models import Cache, ModelConfig, options, weights
from zoo.models.layers import rotary
from zoo.pretrained import huggingface
from zoo.runs import inherited, utilization

FAMILIES = ["gpt", "llama", "bert", "roberta"]
# Granite has no attention of its own, and the Qwen3.5 with experts stands for the dense one.
DECODERS = [name for name in MODELS if not re.search("bert|granite|qwen3_5$", name)]
TINY = {"model.layers": "1", "model.width": "16", "seq_len": "8"}
# The preset that each family is trained under.
COMPILED = {
    "gpt": "bf16",
    "llama": "collage_fp8",
    "bert": "mixed_fp16",
    "roberta": "scalify_fp16",
}


@pytest.fixture(scope="module", params=FAMILIES)
def tiny(request, tmp_path_factory):
    """A family's model from its bundled config, and a batch."""
    path = tmp_path_factory.mktemp("text") / "text.txt"
    path.write_text("abc" * 200)
    run = config.resolve(f"{request.param}_collage", {**TINY, "data.source": str(path)})
    dataset = data.load(run.data, run.seq_len, run.model)
    shape, rng = dataset.complete(run.model), np.random.default_rng(0)
    drawn = {  # by NumPy, since JAX's generator is slow to compile
        name: (rng.normal(0, 0.02, size) + name.endswith("scale")).astype("f4")
        for name, size in weights.shapes(shape).items()
    }
    return weights.into_model(shape, drawn), next(dataset.train_batches(4, 0, 0))


def own_loss(model, batch):
    return tasks.task_for(data.DataConfig(), model.config).loss(model, batch)[0]


# test_policies.py traces every preset, on the other families.
@pytest.mark.parametrize(
    ("tiny", "preset"),
    [
        ("gpt", "collage_scalify"),
        ("llama", "collage_6byte"),
        ("bert", "collage_fp8"),
        ("roberta", "collage_int8"),
    ],
    indirect=["tiny"],
)
def test_every_family_has_gradients(tiny, preset):
    (model, batch), policy = tiny, policies.get(preset)

    def gradients():
        prepared = policy.prepare(model, optax.sgd(0.1))
        return policy.value_and_grad(own_loss)(*prepared, batch)

    loss, grads = jax.eval_shape(gradients)
    assert (loss.shape, loss.dtype) == ((), jnp.float32)
    assert sorted(leaf.shape for leaf in jax.tree.leaves(grads) if leaf.ndim) == sorted(
        leaf.shape for leaf in weights.parameters(model).values()
    )


@pytest.mark.slow
def test_every_family_learns(tiny):
    model, batch = tiny
    policy = policies.get(COMPILED[model.config.family])
    model, optimizer = nnx.jit(lambda model: policy.prepare(model, optax.sgd(0.2)))(model)

    @nnx.jit
    def step(model, optimizer):
        loss, grads = policy.value_and_grad(own_loss)(model, optimizer, batch)
        optimizer.update(model, grads)
        return loss

    history = [float(step(model, optimizer)) for _ in range(30)]
    assert history[0] > 5 and history[-1] < 2.5


def gpt_count(layers, width):
    return layers * (12 * width**2 + 13 * width) + 2 * 50_304 * width + 2 * width


@pytest.mark.parametrize(
    ("name", "count"),
    [
        ("gpt_125m", gpt_count(12, 768)),
        ("gpt_1b3", gpt_count(24, 2048)),
        ("gpt_2b7", gpt_count(32, 2560)),
        ("gpt_6b7", gpt_count(32, 4096)),
        # The counts that transformers gives for these architectures.
        ("openllama_7b", 6_738_415_616),
        ("llama3_8b", 8_030_261_248),
        ("qwen3_30b_a3b", 30_532_122_624),
        ("bert_base", 110_106_428),
        ("bert_base_phase2", 110_106_428),
        ("bert_large", 336_226_108),
        ("roberta_base", 124_697_433),
    ],
)
def test_parameter_counts(name, count):
    run = config.resolve(name, {})
    model = run.model.completed(run.model.vocabulary, run.seq_len)
    assert sum(map(math.prod, weights.shapes(model).values())) == count


def test_flops_count_the_heads_own_width_and_a_local_layers_window():
    shape = {"width": 16, "heads": 2, "kv_heads": 1, "head_dim": 32, "mlp_width": 10, "window": 8}
    model = ModelConfig(family="gemma3", layer_pattern="LG", **shape).completed(50, 100)
    matrices = 2 * (16 * (64 + 32 + 32) + 64 * 16 + 3 * 16 * 10) + 16 * 50
    assert utilization.flops_per_token(model, 100) == 6 * matrices + 12 * 64 * (8 + 100)


def test_flags_set_every_optional_key_and_a_saved_run_keeps_them():
    seen = set()
    for name in MODELS:
        model = huggingface.Published(str(FOLDER / name)).config
        flags = {f"model.{key}": str(value) for key, value in vars(model).items()}
        del flags["model.depths"], flags["model.published_formats"]  # A run derives these.
        run = config.override({"seq_len": 8}, flags | {"model.labels": ",".join(model.labels)})
        assert config.Run.from_saved(json.loads(json.dumps(run.to_dict()))).model == model
        taken = inherited.with_model(config.Run(init_from=str(FOLDER / name), seq_len=8))
        assert taken.model == inherited.with_model(taken).model == model
        seen |= set(options.changed(model))
    assert seen == set(options.ALL)


def test_rotary_angles_stay_exact_under_bfloat16():
    positions = np.array([256, 257, 4095])
    x = np.zeros((1, 3, 1, 128), np.float32)
    x[..., :64] = 1
    frequencies = rotary.geometric(10_000.0, 128).astype(np.float32)
    rotate = policies.get("bf16").transform(lambda w, at: rotary.rotate(w["x"], at, frequencies))
    found = jax.jit(rotate)({"x": x}, positions)
    angles = positions[:, None] * 10_000.0 ** (-np.arange(64) / 64)
    expected = np.concatenate([np.cos(angles), np.sin(angles)], -1)
    np.testing.assert_allclose(np.asarray(found, np.float64)[0, :, 0], expected, atol=0.005)


@pytest.mark.parametrize("name", mostly_slow(DECODERS, "gpt2", "gemma3"))
def test_the_cache_gives_the_logits_of_the_whole_text(name):
    model, tokens = zoo.from_pretrained(FOLDER / name), inputs(False)["tokens"]
    call = nnx.jit(lambda model, tokens, cache: model(tokens, cache=cache))
    first, cache = call(model, tokens[:, :4], Cache.empty(model.config, 2, 10))
    second, _ = call(model, tokens[:, 4:], cache)
    whole = call(model, tokens, None)
    np.testing.assert_allclose(np.concatenate([first, second], 1), whole, atol=5e-5)


@pytest.mark.parametrize("name", mostly_slow(DECODERS, "gpt2", "gemma3"))
def test_each_text_in_a_packed_row_has_the_logits_that_it_has_alone(name):
    model, tokens = zoo.from_pretrained(FOLDER / name), inputs(False)["tokens"]
    alone = safetensors.numpy.load_file(FOLDER / name / "expected.safetensors")["logits"]
    rows = np.stack([np.r_[tokens[0, :3], tokens[1, :7], 0, 0], np.r_[tokens[1, :4], tokens[0]]])
    segments = np.stack([np.repeat([1, 2, 0], [3, 7, 2]), np.repeat([1, 2], [4, 8])])
    found = np.asarray(nnx.jit(lambda model: model(rows, segments=segments))(model))
    expected = np.concatenate([alone[0, :3], alone[1, :7], alone[1, :4], alone[0]])
    np.testing.assert_allclose(found[segments > 0], expected, atol=5e-5)
    assert np.isfinite(found).all()
    with pytest.raises(UserError, match="no segments"):
        model(rows, segments=segments, cache=Cache.empty(model.config, 2, 12))


@pytest.mark.slow
def test_bert_loss_adds_up_over_microbatches_and_is_zero_with_nothing_masked():
    model, given = zoo.from_pretrained(FOLDER / "bert"), inputs(True)
    batch = {"inputs": given["tokens"], "targets": given["tokens"], "mask": given["mask"]}
    batch["next_sentence"] = np.array([0, 1])
    counted = (np.arange(8) < np.array([[1], [3]])).astype("f4")
    measure = nnx.jit(nnx.value_and_grad(own_loss))
    whole, first, second = (
        measure(model, {**batch, "weights": counted * np.array(rows, "f4")})[0]
        for rows in ([[1], [1]], [[1], [0]], [[0], [1]])
    )
    assert float(whole) == pytest.approx(float(first + 3 * second) / 4, rel=1e-5)
    loss, grads = measure(model, {**batch, "weights": 0 * counted, "mask": 0 * given["mask"]})
    assert loss == 0 and not any(np.any(leaf) for leaf in jax.tree.leaves(grads))


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"family": "llama", "kv_heads": 3}, "must divide"),
        ({"kv_heads": 2}, "needs model.family=.*llama"),
        ({"labels": "a,b"}, "needs model.family=bert"),
        ({"family": "bert", "labels": "a,a"}, "different names"),
        ({"family": "llama", "window": 4}, "needs model.family=.*mistral"),
        ({"family": "llama", "head_dim": 5}, "head_dim=5 must be even"),
        ({"family": "llama", "rotary_factor": 2}, "isn't used by model.rotary_scaling=none"),
        ({"family": "llama", "rotary_scaling": "dynamic"}, "yarn"),
        ({"rotary_scaling": "llama3", "yarn_beta_fast": 8}, "yarn_beta_fast=8.* isn't used"),
        ({"family": "gemma3", "layer_pattern": "LG"}, "need model.window"),
        ({"family": "gemma3", "layer_pattern": "5:1", "window": 4}, "L for local"),
        ({"rotary_fraction": 0.1}, "even number of a head's 32"),
        ({"rotary_fraction": 0.5, "positions": "learned"}, "needs model.positions=rotary"),
    ],
)
def test_shapes_that_make_no_sense_are_refused(fields, named):
    with pytest.raises(UserError, match=named):
        ModelConfig(**fields)
