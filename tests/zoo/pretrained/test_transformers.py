"""Against transformers itself. Needs the `reference` extra."""

import copy
import dataclasses
import itertools
import json

import jax
import numpy as np
import pytest
from flax import nnx

import zoo
from tests.zoo import downloads, publishing
from tests.zoo.models.make_reference import FOLDER, MODELS, at_text, inputs, settings, their_logits
from zoo import models
from zoo.commands import main
from zoo.data import tokenizers
from zoo.errors import UserError
from zoo.models import weights
from zoo.pretrained import huggingface
from zoo.pretrained.huggingface import configs

REASON = "needs the reference extra: PyTorch and transformers"
torch = pytest.importorskip("torch", reason=REASON)
transformers = pytest.importorskip("transformers", reason=REASON)

PUBLISHED = {
    "distilbert/distilgpt2": "GPT2LMHeadModel",
    "google-bert/bert-base-uncased": "BertForPreTraining",
    "FacebookAI/roberta-base": "RobertaForMaskedLM",
    "HuggingFaceTB/SmolLM2-135M-Instruct": "LlamaForCausalLM",
    "EleutherAI/pythia-70m": "GPTNeoXForCausalLM",
    "answerdotai/ModernBERT-base": "ModernBertForMaskedLM",
}
TEXTS = [
    "A narrow float drops small updates, so a second word keeps what the first one lost. " * 3,
    "Déjà vu: 1,024 steps later the weight hadn't moved.",
]


WINDOW = {"layers": 3, "window": 3, "rotary_base": 50.0}
LLAMA3 = {"rotary_scaling": "llama3", "rotary_factor": 4.0, "rotary_original_length": 16}
LINEAR = {"rotary_scaling": "linear", "rotary_factor": 4.0}
SHAPES = [
    {"family": "gpt", "positions": "learned"},
    {"family": "gpt", "rotary_base": 50.0},
    {"family": "llama", "kv_heads": 1, "rotary_base": 50.0},
    {"family": "bert", "positions": "learned"},
    {"family": "bert", "positions": "learned", "labels": ("a", "b")},
    {"family": "roberta", "positions": "learned", "segments": 2},
    {"family": "gpt", "parallel_residual": True, "rotary_fraction": 0.5, **LINEAR},
    {"family": "llama", "head_dim": 12, "rotary_base": 50.0, **LLAMA3},
    {"family": "mistral", **WINDOW},
    {"family": "qwen2", "layer_pattern": "LG", **WINDOW},
    {"family": "qwen3", "heads": 3, "head_dim": 6, "kv_heads": 1},
    {"family": "gemma3", "layer_pattern": "GL", "query_scalar": 3, **WINDOW, **LINEAR},
    {"family": "modernbert", "local_rotary_base": 5.0, **WINDOW},
    {"family": "modernbert", "labels": ("a", "b")},
    {"family": "xlm_roberta", "positions": "learned", "segments": 2},
    {"family": "gemma3"},
    {"family": "gemma4", "layer_pattern": "LG", "window": 3, "global_kv_heads": 1},
    {"family": "gpt_oss", "experts": 3},
    {"family": "qwen3_moe", "experts": 3, "expert_width": 8, "mlp_pattern": "ED", **WINDOW},
    {"family": "granite_moe", "experts": 3, "head_dim": 6},
    {"family": "qwen3_5", "layer_pattern": "GR", "rotary_fraction": 0.5, **LINEAR},
    {"family": "qwen3_5_moe", "experts": 4, "expert_width": 8, "shared_expert_width": 4},
]
# Each shape runs once, and untied and tied heads take turns.
EXPORTS = list(zip(SHAPES, itertools.cycle([False, True])))


@pytest.mark.parametrize(("shape", "tied"), EXPORTS, ids=str)
def test_transformers_loads_our_models(shape, tied, tmp_path):
    config = models.ModelConfig(**{"width": 16, "heads": 2, **shape}).completed(32, 8)
    config, rng = dataclasses.replace(config, tied_head=tied), np.random.default_rng(0)
    drawn = {k: rng.normal(0, 0.5, s).astype("f4") for k, s in weights.shapes(config).items()}
    publishing.write(tmp_path, config, drawn, "float32", {}, shard_bytes=10_000)
    kind = getattr(transformers, transformers.AutoConfig.from_pretrained(tmp_path).architectures[0])
    theirs, report = kind.from_pretrained(tmp_path, output_loading_info=True)
    assert not any(report.values())
    given = inputs(config.is_encoder)
    ours = nnx.jit(lambda model: model(**given))(weights.into_model(config, drawn))
    expected = their_logits(theirs, given)["logits"]
    np.testing.assert_allclose(at_text(ours, given), at_text(expected, given), atol=1e-4)


@pytest.mark.parametrize("name", [name for name in MODELS if "moe" in name])
def test_experts_load_in_each_form_that_transformers_saves(name, tmp_path):
    theirs = getattr(transformers, MODELS[name][0]).from_pretrained(FOLDER / name)
    expected = huggingface.Published(str(FOLDER / name)).weights()
    for is_original in (False, True):
        folder = tmp_path / str(is_original)
        theirs.save_pretrained(folder, save_original_format=is_original, max_shard_size=5000)
        np.testing.assert_equal(huggingface.Published(str(folder)).weights(), expected)


YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 300}


@pytest.mark.parametrize(
    ("name", "rope"),
    [
        ("llama3", YARN),
        ("llama3", {**YARN, "beta_fast": 8, "beta_slow": 2, "truncate": False}),
        ("llama3", {**YARN, "factor": None, "original_max_position_embeddings": 5, "mscale": 3}),
        ("llama3", {**YARN, "mscale": 3.0, "mscale_all_dim": 0.5, "beta_slow": 32}),
        ("pythia", {**YARN, "attention_factor": 1.5, "partial_rotary_factor": 0.5}),
        ("pythia", {"rope_type": "proportional", "partial_rotary_factor": 0.5, "factor": 2.0}),
        ("qwen2", {"type": "yarn", "factor": 4.0}),
        ("gemma3", YARN),
    ],
    ids=str,
)
def test_scaled_rotary_positions_load_and_export(name, rope):
    values = both_spellings(name)[1] | {"rope_scaling": rope}
    config, given = configs.read(values), inputs(False)
    expected = logits_under(name, values)
    assert np.abs(expected - logits_under(name, values | {"rope_scaling": None})).max() > 2e-3
    model = weights.into_model(config, huggingface.Published(str(FOLDER / name)).weights())
    np.testing.assert_allclose(nnx.jit(lambda model: model(**given))(model), expected, atol=1e-4)
    np.testing.assert_allclose(logits_under(name, configs.write(config)), expected, atol=1e-6)


def test_gemmas_text_model_gives_the_logits_that_it_gives_beside_its_vision_tower(tmp_path):
    vision = {"hidden_size": 4, "num_attention_heads": 1, "num_hidden_layers": 1}
    config = transformers.Gemma3Config(text_config=settings("gemma3"), vision_config=vision)
    theirs, given = transformers.Gemma3ForConditionalGeneration(config), inputs(False)
    torch.manual_seed(0)
    for parameter in theirs.parameters():
        parameter.data.normal_(0, 0.5)
    theirs.save_pretrained(tmp_path)
    ours = nnx.jit(lambda model: model(**given))(zoo.from_pretrained(tmp_path))
    np.testing.assert_allclose(ours, their_logits(theirs, given)["logits"], atol=1e-4)


# Keys that `transformers` reads for some model, though a config's class may not declare them.
UNDECLARED = [
    {"is_causal": False},
    {"is_causal": True},
    {"sliding_window": 1},
    {"sliding_window": None},
    {"head_dim": 2},
    {"hidden_act": "relu"},
    {"num_attention_heads": 1},
    {"num_labels": 1},
    {"rope_theta": 7.0},
    {"partial_rotary_factor": 0.5},
    {"original_max_position_embeddings": 5},
    {"rope_scaling": {"type": "linear", "factor": 4.0}},
    {"rope_scaling": {"rope_type": "linear", "factor": 4.0}},
    {"rope_scaling": None, "rope_parameters": {"type": "linear", "factor": 4.0}},
]
# These don't change a short text's logits, and tensors that differ are never tied.
UNSEEN = ("_token_id", "max_position_embeddings", "n_positions", "id2label", "tie_word_embeddings")


def altered(values):
    """Copies of a nested dict, each with one value changed, and that value's key."""
    for key, value in values.items():
        if isinstance(value, dict):
            yield from ((key, {**values, key: inner}) for _, inner in altered(value))
        elif isinstance(value, bool):
            yield key, {**values, key: not value}
        elif isinstance(value, int) and key not in ("rotary_emb_base", "local_attention"):
            yield key, {**values, key: value - 1 if value else 1}
        elif isinstance(value, int | float):
            yield key, {**values, key: type(value)(value * 2) if value > 1e-3 else 0.1}
        elif value is None and "softcapping" in key:
            yield key, {**values, key: 1.0}
        elif isinstance(value, str) and ("act" in str(key) or "pooling" in str(key)):
            yield key, {**values, key: {"mean": "cls", "cls": "mean"}.get(value, "relu")}
        elif key == "layer_types":
            yield key, {**values, key: [*value[1:], value[0]]}


def logits_under(name, values):
    """What `transformers` computes from a reference model's weights; None if they don't fit."""
    kind, given = getattr(transformers, MODELS[name][0]), inputs("bert" in name)
    try:
        config = kind.config_class.from_dict(copy.deepcopy(values))
        model, report = kind.from_pretrained(FOLDER / name, config=config, output_loading_info=True)
        found = their_logits(model, given)["logits"]
    except Exception:  # each of its checks raises another kind
        return None
    return None if any(report.values()) else at_text(found, given)


def both_spellings(name):
    newer = json.loads((FOLDER / name / "config.json").read_text())
    return newer, {key: newer[key] for key in ("model_type", "architectures")} | settings(name)


@pytest.mark.parametrize("name", MODELS)
def test_every_setting_of_a_reference_model_shows_in_its_logits(name):
    older = both_spellings(name)[1]
    usual = logits_under(name, older)
    for key, values in altered(older):
        if not key.endswith(UNSEEN) and (found := logits_under(name, values)) is not None:
            assert np.abs(found - usual).max() > 2e-3, values


@pytest.mark.parametrize("name", ["gemma3", "modernbert_classifier"])
def test_a_key_that_transformers_acts_on_is_honoured_or_refused(name, tmp_path):
    (tmp_path / "model.safetensors").symlink_to(FOLDER / name / "model.safetensors")
    bases, given = both_spellings(name), inputs("bert" in name)
    usual, unchanged = logits_under(name, bases[0]), configs.read(bases[0])
    ours, acted_on = {}, 0
    for base in bases:
        for values in [*(v for _, v in altered(base)), *(base | keys for keys in UNDECLARED)]:
            (tmp_path / "config.json").write_text(json.dumps(values))
            try:
                config = configs.read(values)
                huggingface.Published(str(tmp_path)).lazy_weights()
            except UserError:
                continue
            if (expected := logits_under(name, values)) is None:
                continue
            moved = np.abs(expected - usual).max() > 1e-4
            acted_on += moved
            assert not moved or config != unchanged, values
            if config not in ours:
                model = zoo.from_pretrained(tmp_path)
                ours[config] = at_text(nnx.jit(lambda model: model(**given))(model), given)
            np.testing.assert_allclose(ours[config], expected, atol=1e-4, err_msg=str(values))
    assert acted_on >= 3


def test_transformers_loads_the_byte_tokenizer(tmp_path):
    tokenizers.ByteTokenizer().save(tmp_path, models.ModelConfig(family="bert").traits)
    theirs = transformers.AutoTokenizer.from_pretrained(tmp_path)
    encoded = theirs("é <mask>", "b")
    assert encoded["input_ids"] == [254, 195, 169, 32, 253, 255, 98, 255]
    assert encoded["token_type_ids"] == [0] * 6 + [1] * 2
    assert theirs.decode(list("é b".encode())) == "é b"


# These have such large activations that transformers' own float32 result is off by up to 1e-2 and
# 4e-4, and ours by an amount that varies with the processor. So they are compared with float64.
NOISY = {"EleutherAI/pythia-70m": 1e-2, "answerdotai/ModernBERT-base": 2e-3}


@pytest.mark.download
@pytest.mark.parametrize("name", PUBLISHED)
def test_published_models(name, tmp_path):
    downloads.require(name)
    kind = getattr(transformers, PUBLISHED[name])
    theirs = kind.from_pretrained(name, dtype=torch.float32)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    if tokenizer.mask_token:
        texts = [TEXTS[0] * 3, TEXTS[1]] if "Modern" in name else TEXTS  # longer than its window
        encoded = tokenizer(texts, padding=True, return_tensors="np")
        given = {"tokens": encoded["input_ids"], "mask": encoded["attention_mask"]}
    else:
        given = {"tokens": tokenizer(["".join(TEXTS)], return_tensors="np")["input_ids"]}
    ours = nnx.jit(lambda model, given: model(**given))(zoo.from_pretrained(name), given)
    exact = kind.from_pretrained(name, dtype=torch.float64) if name in NOISY else theirs
    expected = jax.nn.log_softmax(their_logits(exact, given)["logits"])
    error = at_text(np.abs(jax.nn.log_softmax(ours) - expected), given).max()
    print(f"\n{name}: log-probabilities differ by at most {error:.1e}")
    assert error < NOISY.get(name, 1e-3)

    dtype = "bfloat16" if "SmolLM2" in name else "float32"  # as it is published
    assert main(["export", f"--model={name}", f"--output={tmp_path}", f"--dtype={dtype}"]) == 0
    again = kind.from_pretrained(tmp_path, dtype=torch.float32).state_dict()
    for key, value in theirs.state_dict().items():
        assert torch.equal(value.view(torch.int32), again[key].view(torch.int32)), key
    assert transformers.AutoTokenizer.from_pretrained(tmp_path)(TEXTS) == tokenizer(TEXTS)
    plain = tokenizer(TEXTS[1], add_special_tokens=False)["input_ids"]
    assert tokenizers.load(name).encode(TEXTS[1]).tolist() == plain
    (tmp_path / "model.safetensors").unlink()
