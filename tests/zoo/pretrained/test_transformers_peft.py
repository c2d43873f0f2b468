"""Adapters against PEFT itself. Needs the `reference` extra."""

import dataclasses

import jax
import numpy as np
import pytest
from flax import nnx

import zoo
from policies.extend import paths
from tests.zoo import runs
from tests.zoo.models import make_reference
from tests.zoo.models.make_reference import FOLDER, at_text, inputs, their_logits
from tests.zoo.runs.test_untrained_tokens import train, write_base
from zoo.commands import main
from zoo.models import lazy, lora, weights
from zoo.pretrained import huggingface
from zoo.pretrained.huggingface import adapter

REASON = "needs the reference extra: PyTorch, transformers and PEFT"
transformers = pytest.importorskip("transformers", reason=REASON)
peft = pytest.importorskip("peft", reason=REASON)

CASES = [
    "llama blocks",
    "gpt2 query,value,up",
    "pythia blocks",
    "roberta_classifier blocks",
    "bert_classifier out,down",
    "modernbert_classifier blocks",
    "gemma3 blocks",
    "qwen2 k_proj",
    "qwen3_5 q_proj,value,in_proj_a,out_proj",
    "llama blocks/-1/mlp",
    "qwen3_moe blocks,experts",
    "granite_moe experts/up",
    "gpt_oss blocks,experts",
    "gemma4 per_layer,v_proj",
]


@pytest.mark.parametrize("case", CASES)
def test_peft_gives_the_logits_of_the_adapted_model(case, tmp_path):
    name, targets = case.split()
    source, rng = huggingface.Published(str(FOLDER / name)), np.random.default_rng(0)
    config, settings = source.config, lora.LoraConfig(rank=2, alpha=3, targets=targets)
    config = dataclasses.replace(config, depths=paths.depths_below("blocks", settings.targets))
    model = nnx.eval_shape(
        lambda m: lora.adapt(m, settings, jax.random.key(0)), weights.abstract(config)
    )
    trained = {
        key: rng.normal(0, 0.3, x.shape).astype("f4")
        for key, x in weights.parameters(model).items()
        if lora.is_adapter(key) or (config.labels and key.startswith(lora.NEW_HEADS))
    }
    adapter.write(tmp_path, config, settings, trained, "float32", str(FOLDER / name))

    kind = transformers.AutoConfig.from_pretrained(FOLDER / name).architectures[0]
    base = getattr(transformers, kind).from_pretrained(FOLDER / name)
    theirs, given = peft.PeftModel.from_pretrained(base, tmp_path), inputs(config.is_encoder)
    held = lazy.read_all(weights.regrouped(source.weights(), config)) | trained
    ours = nnx.jit(lambda m: m(**given))(weights.filled(model, held))
    expected = their_logits(theirs, given)["logits"]
    np.testing.assert_allclose(at_text(ours, given), at_text(expected, given), atol=2e-4)


def assert_peft_takes_adapters_and_rows(base, targets, output):
    source, rng = huggingface.Published(str(base)), np.random.default_rng(0)
    config, given = source.config, inputs(False)
    tokens = np.asarray(given["tokens"])[0, 1:3].tolist()
    settings = lora.LoraConfig(rank=2, targets=targets, tokens=tokens)
    model = nnx.eval_shape(
        lambda m: lora.adapt(m, settings, jax.random.key(0)), weights.abstract(config)
    )
    shapes = {key: x.shape for key, x in weights.parameters(model).items() if lora.is_adapter(key)}
    trained = {key: rng.normal(0, 0.1, shape).astype("f4") for key, shape in shapes.items()}
    held = source.lazy_weights() | jax.tree.map(lazy.as_lazy, trained)
    merged = lazy.read_all(lora.merged(held, settings))
    tables = {key: merged[key] for key in lora.token_tables(config)}
    adapter.write(output, config, settings, trained | tables, "float32", "", source.model_type)

    theirs = transformers.AutoModelForCausalLM.from_pretrained(base)
    expected = their_logits(peft.PeftModel.from_pretrained(theirs, output), given)["logits"]
    apart = weights.filled(model, source.weights() | trained)
    for ours in (apart, weights.into_model(config, merged)):
        np.testing.assert_allclose(nnx.jit(lambda m: m(**given))(ours), expected, atol=2e-4)


@pytest.mark.parametrize("name", ["gemma3", "pythia"])
def test_peft_takes_trained_rows_in_tied_and_untied_heads(name, tmp_path):
    assert_peft_takes_adapters_and_rows(FOLDER / name, "up", tmp_path)


TOWER = {"depth": 1, "hidden_size": 8, "intermediate_size": 8, "num_heads": 2}
NESTED = {
    "qwen3_5_moe": ("Qwen3_5MoeForConditionalGeneration", {"vision_config": TOWER}),
    "gemma4_moe": ("Gemma4ForConditionalGeneration", {}),
}


@pytest.mark.parametrize("name", NESTED)
def test_peft_adapts_experts_that_are_nested_in_a_multimodal_model(name, tmp_path):
    kind, towers = getattr(transformers, NESTED[name][0]), NESTED[name][1]
    text = make_reference.settings(name)
    whole = kind(kind.config_class(text_config=text, tie_word_embeddings=True, **towers))
    make_reference.randomize(whole).save_pretrained(tmp_path / "base")
    assert_peft_takes_adapters_and_rows(tmp_path / "base", "blocks,experts", tmp_path)


def assert_peft_gives_the_runs_logits(base, run, output):
    assert main(["export", f"--model={run}", f"--output={output}", "--adapter"]) == 0
    model, given = transformers.AutoModelForCausalLM.from_pretrained(base).float(), inputs(False)
    untuned = their_logits(model, given)["logits"]
    found = their_logits(peft.PeftModel.from_pretrained(model, output), given)["logits"]
    expected = nnx.jit(lambda m: m(**given))(zoo.from_pretrained(run))
    np.testing.assert_allclose(found, expected, atol=2e-4)
    assert np.abs(found - untuned).max() > 0.02


@pytest.mark.slow
def test_peft_loads_an_adapter_on_a_gemma_3_with_a_vision_tower(tmp_path):
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 8}
    theirs = transformers.Gemma3Config(
        text_config={**sizes, **heads, "vocab_size": 256},
        vision_config={**sizes, "num_attention_heads": 2, "image_size": 8, "patch_size": 4},
        mm_tokens_per_image=4,
    )
    transformers.Gemma3ForConditionalGeneration(theirs).save_pretrained(base := tmp_path / "base")
    keys = {"init_from": base, "lora__rank": 2, "policy": "collage_qlora", "log_edq": False}
    keys |= {"model__width": 16, "model__layers": 1, "optimizer__learning_rate": 0.03}
    assert runs.train(tmp_path / "run", runs.write_text(tmp_path / "text.txt"), **keys) == 0
    assert_peft_gives_the_runs_logits(base, tmp_path / "run", tmp_path / "adapter")


@pytest.mark.slow
def test_an_exported_adapter_carries_the_rows_of_untrained_tokens(tmp_path):
    write_base(tmp_path, tied_head=False)
    assert train(tmp_path, "run", steps=2, policy="collage_qlora") == 0
    assert_peft_gives_the_runs_logits(tmp_path / "base", tmp_path / "run", tmp_path / "adapter")
    assert "trainable_token_indices" in (tmp_path / "adapter" / adapter.CONFIG).read_text()
