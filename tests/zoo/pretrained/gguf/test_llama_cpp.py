"""llama.cpp computes from our files what our models compute."""

import json

import jax
import numpy as np
import pytest
from flax import nnx

from tests.zoo import downloads
from tests.zoo.pretrained.gguf import llama_cpp, tiny
from tests.zoo.runs import ROOT
from zoo.commands import main
from zoo.data import tokenizers
from zoo.data.chat import templates
from zoo.models import lazy, weights
from zoo.pretrained import origins, served
from zoo.pretrained.generation import Generation

pytestmark = llama_cpp.needed

TEXT = "The quick brown fox, né 1234, jumps over the lazy dog twice."
SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"


def our_logits(model, ids):
    values = lazy.read_all(model.values())
    built = weights.into_model(model.rounding.config, {k: np.float32(x) for k, x in values.items()})
    return np.asarray(nnx.jit(lambda model, ids: model(ids))(built, ids))


def error(model, folder):
    """The median, over the places of a text, of the logits' relative error; and the largest."""
    ids, theirs = llama_cpp.logits(tiny.write(folder / "tiny.gguf", model), TEXT)
    ours = our_logits(model, ids[None])[0]
    errors = np.linalg.norm(theirs - ours, axis=-1) / np.linalg.norm(ours, axis=-1)
    return np.median(errors), errors.max()


@pytest.mark.parametrize("name", tiny.MODELS)
def test_each_family_has_our_logits(name, tmp_path):
    config = tiny.config_of(name)
    # llama.cpp takes GELU from a table in float16.
    bound = 1e-4 if config.activation_name == "silu" else 3e-3
    assert error(tiny.served_model(config), tmp_path)[1] < bound


@pytest.mark.parametrize(
    ("name", "format"),
    [
        ("gpt2", "q4_0"),
        ("gemma4", "q4_0"),
        ("qwen3_5_moe", "q4_0"),
        ("granite_moe", "q8_0"),
        ("gpt_oss", "none"),
        *((x, "nvfp4") for x in ("llama3", "qwen3", "qwen3_moe", "qwen3_5", "qwen3_5_moe")),
    ],
)
def test_narrow_files_have_our_logits(name, format, tmp_path):
    """llama.cpp may round a matrix's inputs too, to 8 or 16 bits, which can change a route."""
    model = tiny.served_model(tiny.config_of(name), format, "bfloat16")
    assert error(model, tmp_path)[0] < 0.04


def test_llama_cpp_makes_k_quants_from_16_bits(tmp_path):
    model = tiny.served_model(tiny.config_of("qwen2", width=256, mlp_width=256), dtype="bfloat16")
    wide, narrow = tiny.write(tmp_path / "wide.gguf", model), tmp_path / "narrow.gguf"
    assert "converting to q4_K" in "".join(llama_cpp.run("quantize", wide, narrow, "Q4_K_M", 1))
    before, after = (llama_cpp.logits(path, TEXT)[1] for path in (wide, narrow))
    assert np.linalg.norm(after - before) < 0.25 * np.linalg.norm(before)


def test_the_default_template_and_every_stop_token_reach_llama_cpp(tmp_path):
    template = templates.default(tokenizers.load(tokenizers.BYTES))
    stated = Generation(config={"eos_token_id": [252, 255, 253], "temperature": 0.25})
    model = tiny.served_model(tiny.config_of("llama3"))
    path = tiny.write(tmp_path / "tiny.gguf", model, template=template, stated=stated)
    flags = ["--jinja", "--single-turn", "--verbose", "-n", 1, "-t", 1, "--fit", "off"]
    output, log = llama_cpp.run("completion", "-m", path, "-p", "Hello", *flags)
    assert output.startswith("User:\nHello\nAssistant:\n")
    assert "Assistant:\nHi there</s>\nUser:" in log  # from llama.cpp's own example of a chat
    assert all(f"EOG token             = {stop} " in log for stop in stated.stops)
    assert "temp = 0.250" in log


@pytest.mark.download
def test_a_published_model_has_our_ids_and_perplexity_and_stops(tmp_path):
    transformers = pytest.importorskip("transformers")
    downloads.require(SMOLLM)
    path, length, rows = tmp_path / "smollm.gguf", 256, 2
    flags = [f"--model={SMOLLM}", f"--output={path}", "--quantize=q4_0", "--nomeasure"]
    assert main(["export", *flags]) == 0

    theirs = transformers.AutoTokenizer.from_pretrained(SMOLLM)
    varied = f"<|im_start|>{llama_cpp.VARIED}<|im_end|>"
    assert llama_cpp.tokenize(path, varied) == theirs.encode(varied)

    chats = map(json.loads, (ROOT / "examples/chats.jsonl").read_text().splitlines())
    text = "\n".join(turn["content"] for chat in chats for turn in chat["messages"])
    ids = np.reshape(theirs.encode(text)[: rows * length], (rows, length))
    model = served.read(SMOLLM, served.rounding(origins.read(SMOLLM).run, "q4_0"))
    scores = jax.nn.log_softmax(our_logits(model, ids)[:, length // 2 : -1])
    loss = -np.take_along_axis(scores, ids[:, length // 2 + 1 :, None], -1).mean()
    assert llama_cpp.perplexity(path, text, length, rows) == pytest.approx(np.exp(loss), rel=0.01)

    flags = ["--jinja", "--single-turn", "--temp", 0, "-n", 64, "-c", 256, "-t", 1]
    answer, _ = llama_cpp.run("completion", "-m", path, "-p", "What is France's capital?", *flags)
    assert "Paris" in answer
    assert answer.rstrip().endswith("[end of text]")
