import json
import math
import shutil

import jax
import ml_dtypes
import numpy as np
import pytest
from flax import nnx
from safetensors.numpy import load_file, save_file

import zoo
from tests.helpers import mostly_slow
from tests.zoo import publishing
from tests.zoo.models.make_reference import FOLDER, MODELS, at_text, inputs, settings
from zoo.commands import main
from zoo.errors import UserError
from zoo.models import ModelConfig, options, weights
from zoo.pretrained import generation, huggingface
from zoo.pretrained.huggingface import configs, names

SLOW = ("gpt_neox", "llama", "roberta_classifier", "xlm_roberta", "modernbert_classifier")
SLOW += ("granite", "qwen3_5", "gemma4_moe")
EXPERT = "model.layers.2.mlp.experts.3.up_proj.weight"


def changed(name, tmp_path, tensors=lambda found: found, **keys):
    folder = shutil.copytree(FOLDER / name, tmp_path / "my model")
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps({**config, **keys}))
    save_file(tensors(load_file(folder / "model.safetensors")), folder / "model.safetensors")
    return str(folder)


def assert_same_weights(folder, name):
    found, expected = (huggingface.Published(str(f)).weights() for f in (folder, FOLDER / name))
    np.testing.assert_equal(found, expected)


@pytest.mark.parametrize("name", mostly_slow(MODELS, *set(MODELS) - set(SLOW)))
def test_logits_are_those_of_transformers(name):
    model = zoo.from_pretrained(FOLDER / name)
    expected = load_file(FOLDER / name / "expected.safetensors")
    extra = {"next_sentence": True} if name == "bert" else {}
    given = inputs("bert" in name)
    found = nnx.jit(lambda model, given: model(**given, **extra))(model, given)
    for ours, key in zip(jax.tree.leaves(found), sorted(expected), strict=True):
        np.testing.assert_allclose(at_text(ours, given), at_text(expected[key], given), atol=5e-5)
        assert np.isfinite(ours).all()


@pytest.mark.parametrize("name", MODELS)
def test_both_versions_spellings_give_one_config(name):
    newer = json.loads((FOLDER / name / "config.json").read_text())
    older = {key: newer[key] for key in ("model_type", "architectures")} | settings(name)
    assert configs.read(older) == configs.read(newer)


def test_a_model_that_loaded_before_the_optional_keys_has_none_set():
    """Otherwise a run that began from it would no longer resume."""
    for name in ("gpt2", "gpt_neox", "llama", "bert", "roberta_classifier"):
        assert options.changed(huggingface.Published(str(FOLDER / name)).config) == []


@pytest.mark.parametrize("name", MODELS)
def test_import_then_export_gives_the_same_bits(name, tmp_path):
    assert main(["export", f"--model={FOLDER / name}", f"--output={tmp_path}/out"]) == 0
    before, after = (load_file(f / "model.safetensors") for f in (FOLDER / name, tmp_path / "out"))
    if name == "xlm_roberta":  # untied, so transformers saved a second bias that it never uses
        before["lm_head.bias"] = before["lm_head.decoder.bias"]
    assert {k: (v.shape, v.tobytes()) for k, v in before.items()} == {
        k: (v.shape, v.tobytes()) for k, v in after.items()
    }
    ours, again = (huggingface.Published(str(f)).config for f in (FOLDER / name, tmp_path / "out"))
    assert ours == again


def test_sharded_bfloat16_loads(tmp_path):
    source = huggingface.Published(str(FOLDER / "llama"))
    publishing.write(tmp_path, source.config, source.weights(), "bfloat16", {}, shard_bytes=2000)
    assert len(list(tmp_path.glob("model-*.safetensors"))) > 2
    rounded = {k: v.astype(ml_dtypes.bfloat16).astype("f4") for k, v in source.weights().items()}
    np.testing.assert_equal(huggingface.Published(str(tmp_path)).weights(), rounded)
    next(tmp_path.glob("model-00002-*")).unlink()
    with pytest.raises(UserError, match="has no model-00002"):
        zoo.from_pretrained(tmp_path)


def test_older_spellings_of_bert_load(tmp_path):
    def older(found):
        found["bert.embeddings.position_ids"] = np.arange(12)
        found["cls.predictions.decoder.bias"] = found["cls.predictions.bias"]
        found["cls.predictions.decoder.weight"] = found["bert.embeddings.word_embeddings.weight"]
        return {
            name.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta"): value
            for name, value in found.items()
        }

    assert_same_weights(changed("bert", tmp_path, older), "bert")


def test_gpt2_loads_with_no_prefix_and_only_the_heads_copy_of_the_embedding(tmp_path):
    def older(found):
        found["lm_head.weight"] = found.pop("transformer.wte.weight")
        found["h.0.attn.bias"] = np.ones((1, 1, 12, 12), np.uint8)
        return {name.removeprefix("transformer."): value for name, value in found.items()}

    assert_same_weights(changed("gpt2", tmp_path, older), "gpt2")


@pytest.mark.parametrize("before", ["language_model.model.", "model.language_model."])
def test_gemmas_text_model_loads_from_beside_its_vision_tower(before, tmp_path):
    def whole(found):
        vision = before.partition("language")[0] + "vision_tower.vision_model.post_layernorm.bias"
        return {k.replace("model.", before): v for k, v in found.items()} | {vision: np.ones(4)}

    folder = changed("gemma3", tmp_path, whole)
    theirs = {"model_type": "gemma3", "text_config": settings("gemma3"), "eos_token_id": None}
    (tmp_path / folder / "config.json").write_text(json.dumps(theirs))
    assert_same_weights(folder, "gemma3")
    assert configs.read(theirs) == huggingface.Published(str(FOLDER / "gemma3")).config
    assert generation.read(folder).stops == [2]


def test_gemma_4b_has_the_sizes_that_its_config_leaves_to_defaults():
    text = {"hidden_size": 2560, "intermediate_size": 10_240, "num_hidden_layers": 34}
    shapes = weights.shapes(configs.read({"model_type": "gemma3", "text_config": text}))
    assert sum(map(math.prod, shapes.values())) == 3_880_263_168  # as transformers counts


def test_qwen3_30b_has_the_published_tensors():
    sizes = {"hidden_size": 2048, "intermediate_size": 6144, "num_hidden_layers": 48}
    sizes |= {"vocab_size": 151_936, "num_attention_heads": 32, "head_dim": 128}
    tensors = names.tensors(configs.read({"model_type": "qwen3_moe", **sizes}))
    shapes = {piece: tensor.shape for tensor in tensors for piece in tensor.pieces}
    assert (len(shapes), sum(map(math.prod, shapes.values()))) == (18_867, 30_532_122_624)
    assert shapes["model.layers.47.mlp.experts.127.down_proj.weight"] == (2048, 768)


@pytest.mark.parametrize(
    ("value", "named"),
    [
        ({}, f"has no tensor {EXPERT};"),
        ({EXPERT: np.ones((16, 8), "f4")}, rf"{EXPERT} has shape \(16, 8\)"),
        ({EXPERT: np.ones((8, 16), "u1")}, f"{EXPERT} is U8"),
    ],
)
def test_a_missing_or_wrong_expert_is_named(value, named, tmp_path):
    def replaced(found):
        return {name: tensor for name, tensor in found.items() if name != EXPERT} | value

    with pytest.raises(UserError, match=named):
        zoo.from_pretrained(changed("qwen3_moe", tmp_path, replaced))


def test_a_file_that_shrinks_after_it_was_opened_is_refused(tmp_path):
    unread = huggingface.Published(folder := changed("llama", tmp_path)).lazy_weights()
    (tmp_path / folder / "model.safetensors").write_bytes(b"")
    with pytest.raises(UserError, match="was cut short"):
        unread["embed/embedding"].whole()


def test_an_export_states_no_token_id_outside_its_vocabulary(tmp_path):
    source = huggingface.Published(str(FOLDER / "modernbert"))
    publishing.write(tmp_path, source.config, source.weights(), "float32", {"eos_token_id": 2})
    theirs = json.loads((tmp_path / "config.json").read_text())
    assert (theirs["pad_token_id"], theirs["eos_token_id"]) == (None, 2)


@pytest.mark.parametrize(
    ("name", "keys", "named"),
    [
        ("gpt2", {"model_type": "t5"}, "model_type='t5'"),
        ("gpt2", {"scale_attn_by_inverse_layer_idx": True}, "scale_attn_by_inverse_layer_idx"),
        ("gpt2", {"activation_function": "mish"}, "activation_function='mish'"),
        ("gpt2", {"quantization_config": {"quant_method": "gptq"}}, "quant_method='gptq'"),
        ("gpt2", {"n_layer": 1}, r"tensor transformer\.h\.1\."),
        ("gpt2", {"n_layer": 3}, r"no tensor transformer\.h\.2\."),
        ("gpt2", {"n_inner": 16}, "c_fc.weight has shape"),
        ("gpt2", {"num_hidden_layers": 3}, r"no tensor transformer\.h\.2\."),
        ("gpt_neox", {"head_dim": 8}, "head_dim"),
        ("gpt_neox", {"rope_theta": 7.0}, "rope_theta=7.0"),
        ("llama", {"rope_scaling": {"type": "dynamic", "factor": 2}}, "dynamic"),
        ("llama", {"rope_scaling": {"type": "yarn", "attention_factor": 0}}, "attention_factor=0"),
        ("qwen3_5", {"rope_scaling": {"type": "yarn", "factor": 2}}, "hides its rope_theta=50"),
        ("gemma3", {"rope_scaling": {"rope_type": "yarn", "truncate": False}}, "truncate"),
        ("llama", {"rope_parameters": {"rope_type": "llama3"}}, "llama3' without its factor"),
        ("llama", {"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ("llama", {"is_causal": False}, "is_causal"),
        ("llama", {"sliding_window": 4}, "sliding_window"),
        ("llama", {"layer_types": ["sliding_attention"] * 2}, "layer_types"),
        ("llama", {"per_layer_config": {"0": {"head_dim": 2}}}, "per_layer_config"),
        ("mistral", {"layer_types": ["sliding_attention", "full_attention"]}, "layer_types"),
        ("qwen2", {"use_sliding_window": False}, "layer_types"),
        ("qwen2", {"num_hidden_layers": 10**12}, "num_hidden_layers"),
        ("qwen3", {"attention_bias": True}, "attention_bias"),
        ("qwen3_moe", {"attention_bias": True}, "attention_bias"),
        ("qwen3_moe", {"num_local_experts": 10**9}, r"no tensor .*experts\.4\.gate_proj"),
        ("qwen3_moe", {"decoder_sparse_step": 0}, "decoder_sparse_step=0"),
        ("qwen3_moe", {"num_local_experts": 0}, "num_experts=0"),
        ("qwen3_moe", {"decoder_sparse_step": 2}, r"no tensor model\.layers\.2\.mlp\.gate_proj"),
        ("granite_moe", {"attention_multiplier": 0}, "attention_multiplier=0"),
        ("granite_moe", {"num_local_experts": 5}, "router.layer.weight has shape"),
        ("gemma3", {"final_logit_softcapping": 30.0}, "final_logit_softcapping"),
        ("gemma3", {"use_bidirectional_attention": True}, "use_bidirectional_attention"),
        ("gemma3", {"rope_parameters": None, "rope_scaling": {"type": "linear"}}, "rope_type"),
        ("modernbert", {"rope_scaling": {"rope_type": "linear", "factor": 2}}, "linear"),
        ("modernbert", {"classifier_activation": "silu"}, "classifier_activation"),
        ("roberta", {"hidden_act": "relu"}, "hidden_act"),
        ("bert", {"is_causal": True}, "is_causal"),
        ("bert_classifier", {"num_labels": 1}, "num_labels=1"),
        ("bert_classifier", {"id2label": {"0": "score"}}, "num_labels=1"),
        ("llama", {"mlp_bias": True}, "mlp_bias"),
        ("llama", {"tie_word_embeddings": True}, "lm_head.weight differs"),
        ("bert", {"position_embedding_type": "relative_key"}, "position_embedding_type"),
        ("bert", {"architectures": ["BertForTokenClassification"]}, "BertForTokenClassification"),
        ("bert_classifier", {"problem_type": "regression"}, "regression"),
    ],
)
def test_what_is_unsupported_is_refused_by_name(name, keys, named, tmp_path):
    with pytest.raises(UserError, match=named):
        zoo.from_pretrained(changed(name, tmp_path, **keys))


@pytest.mark.parametrize(
    ("keys", "named"),
    [
        ({"positions": "learned", "parallel_residual": True}, "parallel_residual"),
        ({"family": "llama", "heads": 3, "head_dim": 8}, "multiple of num_attention_heads"),
        ({"family": "roberta", "positions": "learned", "activation": "relu"}, "hidden_act"),
    ],
)
def test_what_transformers_would_misread_is_not_exported(keys, named):
    with pytest.raises(UserError, match=named):
        configs.write(ModelConfig(**keys).completed(32, 8))


def test_an_untied_bert_takes_the_bias_that_transformers_uses(tmp_path):
    def untied(found):
        found["cls.predictions.decoder.weight"] = np.ones((32, 16), "f4")
        return found | {"cls.predictions.decoder.bias": np.arange(32, dtype="f4")}

    folder = changed("bert", tmp_path, untied, tie_word_embeddings=False)
    assert huggingface.Published(folder).weights()["head/bias"].tolist() == list(range(32))


def test_pickled_and_truncated_weights_are_refused(tmp_path):
    path = tmp_path / changed("gpt2", tmp_path) / "model.safetensors"
    path.write_bytes(path.read_bytes()[:-10])
    with pytest.raises(UserError, match="no whole safetensors file"):
        zoo.from_pretrained(path.parent)
    path.rename(path.with_name("pytorch_model.bin"))
    with pytest.raises(UserError, match="pickled weights"):
        zoo.from_pretrained(path.parent)


def test_an_encoder_without_heads_only_becomes_a_classifier(tmp_path):
    def bare(found):
        return {k.removeprefix("bert."): v for k, v in found.items() if not k.startswith("cls.")}

    folder = changed("bert", tmp_path, bare, architectures=["BertModel"])
    with pytest.raises(UserError, match="no weights for its head"):
        zoo.from_pretrained(folder)
    found = weights.parameters(zoo.from_pretrained(folder, labels=["a", "b", "c"]))
    saved = load_file(FOLDER / "bert" / "model.safetensors")
    np.testing.assert_array_equal(found["pooler/kernel"], saved["bert.pooler.dense.weight"].T)
    assert found["classifier/kernel"].shape == (16, 3)


def test_a_file_is_byte_for_byte_what_the_library_writes(tmp_path):
    source = huggingface.Published(str(FOLDER / "gpt2"))
    publishing.write(tmp_path, source.config, source.lazy_weights(), "float32", {})
    theirs = load_file(FOLDER / "gpt2/model.safetensors")
    save_file(theirs, tmp_path / "theirs", metadata={"format": "pt"})
    assert (tmp_path / "model.safetensors").read_bytes() == (tmp_path / "theirs").read_bytes()
