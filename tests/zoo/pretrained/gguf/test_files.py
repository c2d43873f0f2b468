"""What a GGUF file holds, as the `gguf` package reads it, and what is refused."""

import dataclasses
import errno
import json
import weakref

import gguf
import numpy as np
import pytest
from tokenizers import Regex, Tokenizer, models, normalizers, pre_tokenizers

import policies
from tests.helpers import mostly_slow
from tests.zoo import publishing
from tests.zoo.data import chats
from tests.zoo.pretrained.gguf import tiny
from tests.zoo.runs import ROOT
from zoo.commands import main
from zoo.config import resolve
from zoo.data import tokenizers
from zoo.errors import UserError
from zoo.models import ModelConfig, lazy
from zoo.pretrained import served
from zoo.pretrained.generation import Generation
from zoo.pretrained.gguf import check, check_model, vocabulary
from zoo.runs import setup

MIXED = policies.Policy(
    serving="q4_0",
    overrides=[
        policies.Override("attention/key", serving="q8_0"),
        policies.Override("mlp/down", serving="nvfp4"),
        policies.Override("mlp/up", serving=None),
    ],
)


def values_in(path):
    """Each tensor's values, and the types that the file has."""
    tensors = gguf.GGUFReader(path).tensors
    found = {x.name: gguf.dequantize(x.data, x.tensor_type) for x in tensors}
    for tensor in (x for x in tensors if x.tensor_type.name == "NVFP4"):
        scale = found.pop(tensor.name.replace(".weight", ".scale"))
        found[tensor.name] *= scale[:, None, None] if len(tensor.shape) == 3 else scale
    return found, {x.tensor_type.name for x in tensors}


def settings_in(path):
    return {key: field.contents() for key, field in gguf.GGUFReader(path).fields.items()}


ROWS = {
    "llama3": (MIXED, {"Q4_0", "Q8_0", "NVFP4", "BF16"}),
    "gpt2": ("q8_0", {"Q8_0"}),
    "qwen3_moe": ("nvfp4", {"NVFP4", "BF16"}),
    "qwen3_5": ("q4_0", {"Q4_0", "Q8_0", "BF16"}),
    "gpt_oss": ("q4_0", {"Q4_0", "Q8_0"}),
}


@pytest.mark.parametrize("name", mostly_slow(ROWS, "llama3"))
def test_a_file_holds_the_served_values_bit_for_bit(name, tmp_path):
    """llama.cpp's tests vouch for the layout of a float32 file, so that is the reference."""
    quantize, types = ROWS[name]
    model = tiny.served_model(tiny.config_of(name), quantize, "bfloat16")
    values = {k: lazy.as_lazy(np.float32(x)) for k, x in lazy.read_all(model.values()).items()}
    wide = served.Served(dataclasses.replace(model.rounding, formats={}), values)
    found, used = values_in(tiny.write(tmp_path / "narrow.gguf", model))
    assert used == {*types, "F32"}
    np.testing.assert_equal(found, values_in(tiny.write(tmp_path / "wide.gguf", wide))[0])


def test_each_tensor_is_read_once_and_dropped_before_the_next(tmp_path):
    model, alive = tiny.served_model(tiny.config_of("granite_moe")), []

    def watched(tensor):
        def read():
            assert not any(earlier() is not None for earlier in alive)
            alive.append(weakref.ref(value := np.array(tensor.read())))
            return value

        return tensor._replace(read=read)

    tensors = {name: watched(tensor) for name, tensor in model.tensors().items()}
    tiny.write(tmp_path / "model.gguf", model, tensors)
    assert len(alive) == len(tensors)


def test_a_full_disk_raises_its_own_error(tmp_path):
    resource = pytest.importorskip("resource")
    model = tiny.served_model(tiny.config_of("llama3"))
    size = tiny.write(tmp_path / "whole.gguf", model).stat().st_size
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size - 1, limits[1]))
    try:
        with pytest.raises(OSError, match="too large") as raised:
            tiny.write(tmp_path / "cut.gguf", model)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert raised.value.errno == errno.EFBIG


def test_a_file_has_the_templates_the_stop_tokens_and_the_sampling(tmp_path):
    named = [{"name": "default", "template": "A"}, {"name": "tool_use", "template": "B"}]
    tokenizer = tokenizers.load(chats.write_tokenizer(tmp_path, chat_template=named))
    stated = {"eos_token_id": [1, 4, 3], "do_sample": True, "top_p": 0.5}
    model = tiny.served_model(tiny.config_of("qwen3", vocabulary=tokenizer.vocabulary + 1))
    text = {"tokenizer": tokenizer, "template": "unused", "stated": Generation(config=stated)}
    found = settings_in(tiny.write(tmp_path / "model.gguf", model, name="Delphi3", **text))
    expected = {
        "tokenizer.chat_template": "A",
        "tokenizer.chat_template.tool_use": "B",
        "tokenizer.ggml.add_bos_token": True,
        "tokenizer.ggml.bos_token_id": 0,
        "tokenizer.ggml.eos_token_id": 1,
        "tokenizer.ggml.eot_token_id": 3,
        "tokenizer.ggml.eom_token_id": 4,
        "general.sampling.temp": 1,
        "general.sampling.top_k": 50,
        "general.sampling.top_p": 0.5,
        "general.sampling.min_p": 0,
        "general.name": None,  # llama.cpp would take it for Phi-3, and strip spaces.
    }
    assert {key: found.get(key) for key in expected} == expected
    assert found["tokenizer.ggml.token_type"][-1] == gguf.TokenType.UNUSED


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("gpt2", {"activation": "relu"}),
        ("gpt2", {"parallel_residual": True}),
        ("mistral", {"window": 255}),
        ("qwen2", {"rotary_scaling": "llama3"}),
        ("qwen2", {"yarn_truncate": False}),
        ("qwen3", {"window": 8, "layer_pattern": "GL"}),
        ("qwen3_moe", {"renormalize_experts": False}),
        ("qwen3_moe", {"mlp_pattern": "DE"}),
        ("qwen3_5", {"linear_value_dim": 16}),
        ("qwen3_5", {"layers": 1}),
        ("gemma3", {"layer_pattern": "GL"}),
        ("gemma3", {"query_scalar": 16}),
        ("gemma3", {"query_scalar": 32, "layers": 62}),
        ("gemma4", {"kv_shared_layers": 1}),
        ("gemma4_moe", {"rotary_fraction": 0.5}),
        ("gemma4_moe", {"rotary_scaling": "yarn"}),
        ("gpt_oss", {"window": 0}),
    ],
)
def test_a_setting_that_llama_cpp_would_ignore_is_refused(name, changes):
    key, value = next(iter(changes.items()))
    with pytest.raises(UserError, match=f"model.{key}={value!r} can't be exported to GGUF"):
        check_model(tiny.config_of(name, **changes))


def test_an_encoder_is_refused():
    with pytest.raises(UserError, match="'bert' is an encoder"):
        check_model(ModelConfig(family="bert", positions="learned"))


def test_an_unrounded_ramp_is_written_for_gpt_oss_with_a_warning(tmp_path, capsys):
    model = tiny.served_model(tiny.config_of("gpt_oss", yarn_truncate=False))
    tiny.write(tmp_path / "model.gguf", model)
    assert "yarn_truncate" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("name", "changes", "format", "message"),
    [
        ("llama3", {}, "int4", "q_proj.weight in int4"),
        ("llama3", {"mlp_width": 96}, "nvfp4", "down_proj.weight in nvfp4, since its 96 inputs"),
        ("granite", {}, "nvfp4", "leave out the scale of granite's model.layers.0.self_attn"),
        ("qwen3_5", {"linear_key_dim": 16, "linear_value_dim": 16}, "q4_0", "16 inputs for each"),
    ],
)
def test_a_tensor_that_a_file_cannot_hold_is_refused(name, changes, format, message, tmp_path):
    model = tiny.served_model(tiny.config_of(name, **changes), format)
    with pytest.raises(UserError, match=message):
        tiny.write(tmp_path / "model.gguf", model)
    assert not list(tmp_path.iterdir())


def _bytes_after(step):
    last = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    return pre_tokenizers.Sequence([step, last])


@pytest.mark.parametrize(
    ("part", "value", "message"),
    [
        ("normalizer", normalizers.Lowercase(), "Lowercase"),
        ("pre_tokenizer", pre_tokenizers.ByteLevel(add_prefix_space=True), "add_prefix_space"),
        ("pre_tokenizer", _bytes_after(pre_tokenizers.Split(Regex("ab+"), "isolated")), r"ab\+"),
        ("pre_tokenizer", None, "neither ByteLevel nor byte_fallback"),
        ("model", models.WordLevel({"</s>": 0}, "</s>"), "WordLevel"),
    ],
)
def test_a_tokenizer_that_llama_cpp_lacks_is_refused(part, value, message, tmp_path):
    inner = tokenizers.load(chats.write_tokenizer(tmp_path)).backend()
    setattr(inner, part, value)
    with pytest.raises(UserError, match=f"no equal of its .*{message}"):
        check(tiny.config_of("llama3", vocabulary=300), tokenizers.Tokenizer("mine", inner, {}))


def test_a_model_that_lacks_only_its_tokenizers_image_token_is_exported_and_tuned(tmp_path):
    inner, path = tokenizers.load(chats.write_tokenizer(tmp_path)).backend(), tmp_path / "a.gguf"
    config = tiny.config_of("llama3", layers=1, vocabulary=inner.get_vocab_size())
    publishing.write(tmp_path, config, tiny.random_weights(config), "bfloat16", {})
    inner.add_special_tokens(["<image>"])
    inner.save(str(tmp_path / "tokenizer.json"))
    assert main(["export", f"--model={tmp_path}", f"--output={path}"]) != 0
    settings = json.loads((file := tmp_path / "tokenizer_config.json").read_text())
    file.write_text(json.dumps(settings | {"extra_special_tokens": {"image_token": "<image>"}}))
    assert main(["export", f"--model={tmp_path}", f"--output={path}"]) == 0
    assert settings_in(path)["tokenizer.ggml.tokens"][-1] == "es"
    keys = {"init_from": str(tmp_path), "data.source": str(ROOT / "README.md"), "seq_len": "8"}
    run, dataset = setup.read_data(resolve("finetune", keys))
    assert dataset.complete(run.model).vocabulary == config.vocabulary


def test_runs_of_spaces_stay_ordinary_tokens_in_sentencepiece():
    """Gemma adds them as tokens. llama.cpp would print those as they are spelled."""
    words = [*(f"<0x{byte:02X}>" for byte in range(256)), "</s>", "▁", "▁▁"]
    model = models.BPE({x: n for n, x in enumerate(words)}, [("▁", "▁")], byte_fallback=True)
    inner = Tokenizer(model)
    inner.normalizer = normalizers.Replace(" ", "▁")
    inner.add_tokens(["▁▁", "<table>"])
    found = vocabulary.Vocabulary(tokenizers.Tokenizer("mine", inner, {}), 260).settings
    assert found["token_types"][-2:] == [gguf.TokenType.NORMAL, gguf.TokenType.USER_DEFINED]


def test_more_stop_tokens_than_a_file_holds_are_refused():
    stated = Generation(config={"eos_token_id": [1, 2, 3]})
    with pytest.raises(UserError, match=r"has \[1, 2, 3\]"):
        vocabulary.chat(tokenizers.load(tokenizers.BYTES), "", stated)


def test_a_model_needs_a_tokenizer_that_fits_it():
    with pytest.raises(UserError, match="needs a tokenizer"):
        check(tiny.config_of("llama3"), None)
    with pytest.raises(UserError, match="256 ids, and the model only 100"):
        check(tiny.config_of("llama3", vocabulary=100), tokenizers.load(tokenizers.BYTES))
