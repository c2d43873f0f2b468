"""Chat against `transformers`: a template's ids, the draws, and a fine-tune's way back."""

import json
import os

import jax
import numpy as np
import pytest
from flax import nnx

from tests.zoo import downloads, publishing
from tests.zoo.data.chats import TEMPLATES, turns, write_chats, write_tokenizer
from zoo import models
from zoo.commands import main
from zoo.data import tokenizers
from zoo.data.chat.encoding import Encoder
from zoo.data.readers.records import Conversation, Record
from zoo.models import weights
from zoo.models.sampling import Sampling

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

CHATS = [
    turns("Is the sky blue?", "Yes."),
    turns(" größer\n\n", "the\n\n🙂 ", "Yes", "<think>so</think> Yes"),
    [{"role": "system", "content": "Rhyme."}, *turns("a", "b")],
]


def assert_same_ids(name, chats=CHATS):
    ours, theirs = Encoder(tokenizers.load(name)), transformers.AutoTokenizer.from_pretrained(name)
    found = ours.encode_all([Record("", "", conversation=Conversation(chat)) for chat in chats])
    for chat, (*_, encoded) in zip(chats, found, strict=True):
        assert encoded.ids.tolist() == theirs.apply_chat_template(chat)["input_ids"]
        prompt = theirs.apply_chat_template(chat[:-1], add_generation_prompt=True)["input_ids"]
        assert ours.encode_prompt(Conversation(chat[:-1])) == prompt


@pytest.mark.parametrize("template", TEMPLATES)
def test_a_template_gives_the_same_ids(template, tmp_path):
    chats = CHATS[:-1] if template == "brackets" else CHATS  # it has no place for a system prompt
    assert_same_ids(write_tokenizer(tmp_path, template), chats)


@pytest.mark.download
def test_a_published_template_gives_the_same_ids():
    downloads.require(name := "HuggingFaceTB/SmolLM2-135M-Instruct")
    assert_same_ids(name)


@pytest.mark.parametrize(("top_k", "top_p", "min_p"), [(0, 0.8, 0), (6, 0.9, 0), (0, 1, 0.2)])
def test_the_same_tokens_can_be_drawn(top_k, top_p, min_p):
    logits = np.random.default_rng(0).normal(size=(1, 20)).astype(np.float32)
    steps = [
        transformers.TemperatureLogitsWarper(0.7),
        transformers.TopKLogitsWarper(top_k or 20),
        transformers.TopPLogitsWarper(top_p),
        transformers.MinPLogitsWarper(min_p),
    ]
    kept = transformers.LogitsProcessorList(steps)(None, torch.tensor(logits))[0].softmax(-1)
    draws = jax.vmap(lambda key: Sampling(0.7, top_k, top_p, min_p).token(logits[0], key))
    shares = np.bincount(draws(jax.random.split(jax.random.key(0), 8000)), minlength=20) / 8000
    assert (shares > 0).tolist() == (kept > 0).tolist()
    np.testing.assert_allclose(shares, kept, atol=0.02)


@pytest.mark.parametrize("template", ["headers", None])
def test_a_fine_tune_goes_back_and_gives_the_same_answer(template, tmp_path, capsys):
    base, run, out = (tmp_path / name for name in ("base", "run", "out"))
    write_tokenizer(base, template)
    config = models.ModelConfig(family="llama", layers=1, width=32, heads=2).completed(272, 128)
    ids = {"bos_token_id": 0, "eos_token_id": 1, "pad_token_id": 4}
    publishing.write(
        base, config, weights.parameters(models.build(config, nnx.Rngs(0))), "float32", ids
    )
    stated = {**ids, "do_sample": False, "repetition_penalty": 1.05, "max_new_tokens": 12}
    (base / "generation_config.json").write_text(json.dumps(stated))
    chats = write_chats(tmp_path / "a.jsonl", [turns(f"q{n}", "Yes, ok") for n in range(40)])
    keys = {"init_from": base, "data.source": chats, "data.task": "", "policy": "fp32"}
    keys |= {"steps": 60, "seq_len": 128, "optimizer.learning_rate": 0.02, "log_edq": False}
    flags = [f"--config.{key}={value}" for key, value in keys.items()]
    assert main(["train", "--config=finetune_chat", f"--workdir={run}", *flags]) == 0
    base.rename(tmp_path / "gone")
    assert main(["export", f"--model={run}", f"--output={out}"]) == 0
    capsys.readouterr()
    assert main(["sample", f"--model={run}", "--chat", "--prompt=q7"]) == 0
    assert capsys.readouterr().out == "Yes, ok\n"

    tokenizer = transformers.AutoTokenizer.from_pretrained(out)
    model = transformers.AutoModelForCausalLM.from_pretrained(out)
    prompt = tokenizer.apply_chat_template(
        turns("q7"), add_generation_prompt=True, return_tensors="pt"
    )
    answer = tokenizer.decode(model.generate(**prompt)[0, prompt["input_ids"].shape[1] :])
    assert answer == "Yes, ok" + ("<|end|>" if template else "</s>")
    assert {key: getattr(model.config, key) for key in ids} == ids
    assert model.generation_config.repetition_penalty == 1.05
    os.umask(mask := os.umask(0))
    assert {path.stat().st_mode & 0o777 for path in out.iterdir()} == {0o666 & ~mask}
