"""`generate`, against a loop that runs the model on one whole text at a time, with no cache."""

import dataclasses
import functools
import gc

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import policies
import zoo
from benchmarks.compiled.token_traffic import model_shapes, size
from tests.helpers import equations, mostly_slow
from tests.zoo.models.make_reference import FOLDER
from zoo import models
from zoo.errors import UserError
from zoo.models import Cache, decoding, generation, layers, lora, sampling, weights
from zoo.models.layers import online_softmax
from zoo.runs.planning.topology import Topology

PROMPTS = [[5, 9, 4], [7], [*range(3, 19)], [11, 3, 30, 8, 8, 21, 6]]


@functools.cache
def loaded(name, policy="fp32"):
    return zoo.from_pretrained(FOLDER / name, policy)


@nnx.jit
def logits_of(model, tokens):
    return model(tokens)


def without_cache(model, prompt, count, temperature, seed=0, stop=None, penalty=1):
    most, text = model.config.max_length, list(prompt)
    start = max(len(text) - most, 0)
    own_key = jax.random.wrap_key_data(np.uint32(sampling.key_data(prompt, seed)))
    for index in range(count):
        if len(text) - start > most:
            start = len(text) - most // 2
        window = np.array([text[start:] + [0] * (most - len(text) + start)])
        last = np.array(logits_of(model, window))[0, len(text) - start - 1]
        seen = sorted(set(text))
        last[seen] = np.where(last[seen] < 0, last[seen] * penalty, last[seen] / penalty)
        key = jax.random.fold_in(own_key, index)
        token = jax.random.categorical(key, last / temperature) if temperature else last.argmax()
        if token == stop:
            break
        text.append(int(token))
    return text[len(prompt) :]


def with_max_length(model, length):
    config = dataclasses.replace(model.config, max_length=length)
    return weights.into_model(config, weights.by_name(nnx.state(model)))


@pytest.mark.parametrize("name", mostly_slow(["gpt2", "gemma3"], "gpt2"))
def test_each_prompt_gets_its_own_tokens_even_past_max_length(name):
    """GPT-2 has learned positions, and Gemma 3 sliding windows. One prompt is too long already."""
    model = with_max_length(loaded(name), 12)
    greedy = zoo.generate(model, PROMPTS, 20, temperature=0, repetition_penalty=1.5)
    assert greedy == [without_cache(model, prompt, 20, 0, penalty=1.5) for prompt in PROMPTS]

    whole = zoo.generate(model, PROMPTS, 20, 1.5, 7)
    assert whole == [without_cache(model, prompt, 20, 1.5, 7) for prompt in PROMPTS]
    assert len({token for answer in whole for token in answer}) > 8

    stop, seeds = whole[0][5], [7, 1, 2, 3]
    stopped = zoo.generate(model, PROMPTS, 20, 1.5, seeds, stop=[stop])
    cases = zip(PROMPTS, seeds, strict=True)
    assert stopped == [without_cache(model, prompt, 20, 1.5, seed, stop) for prompt, seed in cases]
    assert len(set(map(len, stopped))) > 1


class RunningSum(nnx.Module):
    """A mixer whose cache is one vector for each row, as that of linear attention is one matrix."""

    def __init__(self, config, rngs, *, out_std):
        self.width = config.width
        self.out = layers.linear({"hidden": config.width, "embed": config.width}, rngs)

    def __call__(self, x, key, context, cache):
        sums = jnp.cumsum(jnp.where(context.is_token[..., None], x, 0), axis=1)
        if cache is None:
            return self.out(sums), None
        sums += cache[:, None]
        return self.out(sums), sums[:, -1]

    def empty_cache(self, batch, capacity):
        return jnp.zeros((batch, self.width))


@pytest.mark.slow
def test_a_repeating_pattern_of_mixers_is_one_scan_with_a_cache_for_each(monkeypatch):
    monkeypatch.setattr(generation, "_LEAST_CAPACITY", 4)  # The cache grows, and then fills up.
    config = models.ModelConfig(layers=4, width=16, heads=2).completed(32, 12)
    usual = models.Parts(layers.rms_norm, layers.MLP, attention_bias=False)
    pattern = [usual._replace(mixer=RunningSum), usual] * 2
    model, rng = (
        nnx.eval_shape(lambda: models.Decoder(config, pattern, nnx.Rngs(0))),
        np.random.default_rng(0),
    )
    model = jax.tree.map(lambda x: jnp.asarray(rng.normal(0, 0.5, x.shape), "f4"), model)
    traced = jax.make_jaxpr(lambda model: model(np.zeros((1, 4), int)))(model)
    assert [e.params["length"] for e in equations(traced) if e.primitive.name == "scan"] == [2]
    expected = [without_cache(model, prompt, 14, 1.0) for prompt in PROMPTS[:2]]
    assert zoo.generate(model, PROMPTS[:2], 14, 1.0) == expected


@pytest.mark.slow
def test_a_prompt_of_several_chunks_and_an_answer_that_outgrows_the_first_cache(monkeypatch):
    model = with_max_length(loaded("mistral"), 300)
    prompts = [np.random.default_rng(0).integers(0, 32, 120), [4, 5]]
    assert decoding.Decoding(model, 2).chunk_width(120) == 64
    expected = [without_cache(model, prompt, 150, 0.8) for prompt in prompts]
    monkeypatch.setattr(online_softmax, "BLOCK", 32)  # The chunks then take blockwise attention.
    assert zoo.generate(model, prompts, 150) == expected


@pytest.mark.slow
def test_a_recurrent_state_goes_through_chunks_growth_and_a_refill_on_a_mesh(monkeypatch):
    monkeypatch.setattr(generation, "_LEAST_CAPACITY", 4)
    plain = with_max_length(loaded("qwen3_5"), 40)
    settings = {"policy": "fp32", "loss": next_token_loss, "mesh": {"tensor": 2}}
    model = zoo.Trainer(plain, optax.sgd(1), **settings).model
    monkeypatch.setattr(decoding.Decoding, "chunk_width", lambda *_: 16)
    prompts = [[*range(3, 23)], [7]]
    assert zoo.generate(model, prompts, 30) == [without_cache(plain, x, 30, 0.8) for x in prompts]
    for array in jax.tree.leaves(decoding.Decoding(model, 2).resized(None, 8).layers):
        assert 2 * array.sharding.shard_shape(array.shape)[2] == array.shape[2]


def test_memory_follows_the_tokens_that_are_made():
    model = with_max_length(loaded("llama"), 8192)
    (first,) = without_cache(loaded("llama"), PROMPTS[0], 1, 0)

    def held(tokens):
        gc.collect()
        before = sum(array.nbytes for array in jax.live_arrays())
        greedy = sampling.Sampling(temperature=0)
        pieces = generation.stream(model, PROMPTS[:1], tokens, 0, greedy, first)
        assert next(pieces) == [[]]
        during = sum(array.nbytes for array in jax.live_arrays())
        assert list(pieces) == []
        return during - before

    cache = sum(array.nbytes for array in jax.tree.leaves(model.empty_cache(1, 256)))
    assert held(8000) == held(800) == cache


def test_copies_of_a_prompt_get_answers_of_their_own():
    model, (one, other) = loaded("gpt2"), PROMPTS[:2]
    answers = zoo.generate(model, [one, other, one, one], 12, 1.5, seed=3)
    assert answers[:2] == [without_cache(model, prompt, 12, 1.5, 3) for prompt in (one, other)]
    assert len(set(map(tuple, answers))) == 4
    assert zoo.generate(model, [one] * 4, 12, 1.5, seed=[3] * 4) == [answers[0]] * 4
    # At this temperature only the random numbers count, and no two prompts share theirs.
    assert len(set(map(tuple, zoo.generate(model, PROMPTS, 12, 1e6)))) == 4


@pytest.mark.slow
@pytest.mark.parametrize("policy", ["bf16", "collage_fp8", "collage_scalify"])
def test_a_batch_changes_no_token_under_a_narrow_policy(policy):
    model = loaded("gpt2", policy)
    alone = [zoo.generate(model, [prompt], 16)[0] for prompt in PROMPTS]
    assert zoo.generate(model, PROMPTS, 16) == alone


def test_other_values_of_the_same_shapes_compile_nothing(caplog):
    model = loaded("gpt2")
    zoo.generate(model, PROMPTS, 20)
    with jax.log_compiles():
        zoo.generate(model, PROMPTS[::-1], 15, 0.3, 5, top_p=0.9, min_p=0.1, stop=2)
        assert "Compiling" not in caplog.text
        jax.jit(lambda x: x + 1)(1)
    assert "Compiling" in caplog.text


def next_token_loss(model, tokens, key):
    return optax.softmax_cross_entropy_with_integer_labels(model(tokens), tokens).mean()


@pytest.mark.slow
@pytest.mark.parametrize(("axis", "split"), [("tensor", 2), ("fsdp", 1)])
def test_a_trainers_model_on_a_mesh_has_its_cache_split(axis, split):
    """Under fsdp, the three prompts get an idle row, so that two devices can share them."""
    plain = loaded("llama")
    model = zoo.Trainer(plain, optax.sgd(1), loss=next_token_loss, mesh={axis: 2}).model
    expected = [without_cache(plain, prompt, 5, 0.8) for prompt in PROMPTS[:3]]
    assert zoo.generate(model, PROMPTS[:3], 5) == expected
    for array in jax.tree.leaves(decoding.Decoding(model, 3).resized(None, 8).layers):
        assert 2 * array.sharding.shard_shape(array.shape)[split] == array.shape[split]


@pytest.mark.slow
def test_frozen_weights_with_adapters():
    model = lora.adapt(nnx.clone(loaded("llama")), lora.LoraConfig(rank=2), jax.random.key(0))
    is_adapter = nnx.PathContains("lora")
    nnx.update(model, jax.tree.map(lambda x: x + 0.02, nnx.state(model, is_adapter)))
    policy = policies.get("fp32").replace(frozen="nf4")
    model, _ = policy.prepare(model, optax.sgd(1), wrt=nnx.All(nnx.Param, is_adapter))
    assert model.blocks.mlp.up.kernel.get_raw_value().format == "nf4"
    expected = [without_cache(model, prompt, 8, 0.8) for prompt in PROMPTS[:2]]
    assert zoo.generate(model, PROMPTS[:2], 8) == expected


@pytest.mark.slow
@pytest.mark.parametrize("case", ["cpu bf16", "h100 bf16", "h100 collage_fp8"])
def test_no_program_copies_the_cache_or_all_the_weights(case):
    chip, preset = case.split()
    if chip != "cpu" and Topology.parse("h100:1").missing_extra:
        pytest.skip("needs the cuda extra")
    device = jax.devices()[0] if chip == "cpu" else Topology.parse("h100:1").devices()[0]
    sizes = {"layers": 64, "width": 256, "mlp_width": 768, "heads": 4, "kv_heads": 2}
    config = models.ModelConfig(family="llama", **sizes)
    model = model_shapes(config.completed(32, 4096), policies.get(preset), device)
    cache = nnx.eval_shape(lambda model: model.empty_cache(2, 2048), model)
    for program in decoding.Decoding(model, 2).lower(2048).values():
        temporaries = program.compile().memory_analysis().temp_size_in_bytes
        assert temporaries < min(size(cache), size(model)) / 2


def test_the_cache_has_the_compute_dtype_and_a_length_for_each_row():
    model, tokens = loaded("gpt2", "mixed_bf16"), np.array([[5, 9, 7], [3, 0, 0]])
    call = nnx.jit(lambda model, cache: model(tokens, cache=cache, lengths=np.array([3, 1])))
    _, cache = call(model, Cache.empty(model.config, batch=2, capacity=8))
    assert cache.length.tolist() == [3, 1]
    for array in jax.tree.leaves(cache.layers):
        assert array.dtype == "bfloat16"
        assert np.float32(array).any(axis=(0, 2, 4)).sum(axis=1).tolist() == [3, 1]
    assert {x.dtype.name for x in jax.tree.leaves(model.empty_cache(2, 8).layers)} == {"bfloat16"}


@pytest.mark.parametrize(
    ("name", "prompts", "settings", "message"),
    [
        ("gpt2", [[1], []], {}, "prompt 1 is empty"),
        ("gpt2", [[1, 32]], {}, "the id 32, and the model's ids are 0 to 31"),
        ("gpt2", [[-1]], {}, "the id -1"),
        ("gpt2", [5, 9], {}, "lists of token ids.*prompt 0 is 5"),
        ("gpt2", ["Hello"], {}, "lists of token ids"),
        ("gpt2", [[1]], {"temperature": -1}, "temperature=-1 must be from 0"),
        ("gpt2", [[1]], {"top_p": np.nan}, "top_p=nan"),
        ("gpt2", [[1]], {"seed": [1, 2]}, "for each prompt"),
        ("bert", [[1]], {}, "BERT writes no text"),
    ],
)
def test_bad_input_is_refused(name, prompts, settings, message):
    with pytest.raises(UserError, match=message):
        zoo.generate(loaded(name), prompts, **settings)
