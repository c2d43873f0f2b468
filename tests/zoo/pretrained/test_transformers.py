"""Against transformers itself. Needs the `reference` extra."""

import dataclasses

import jax
import numpy as np
import pytest
from flax import nnx

import zoo
from tests.zoo import downloads
from tests.zoo.models.make_reference import inputs, their_logits
from zoo import models
from zoo.commands import main
from zoo.data import tokenizers
from zoo.models import weights
from zoo.pretrained import huggingface

REASON = "needs the reference extra: PyTorch and transformers"
torch = pytest.importorskip("torch", reason=REASON)
transformers = pytest.importorskip("transformers", reason=REASON)

PUBLISHED = {
    "distilbert/distilgpt2": "GPT2LMHeadModel",
    "openai-community/gpt2": "GPT2LMHeadModel",
    "google-bert/bert-base-uncased": "BertForPreTraining",
    "FacebookAI/roberta-base": "RobertaForMaskedLM",
    "HuggingFaceTB/SmolLM2-135M-Instruct": "LlamaForCausalLM",
}
TEXTS = [
    "A narrow float drops small updates, so a second word keeps what the first one lost. " * 3,
    "Déjà vu: 1,024 steps later the weight hadn't moved.",
]


@pytest.mark.parametrize("tied", [True, False])
@pytest.mark.parametrize(
    "shape",
    [
        {"family": "gpt", "positions": "learned"},
        {"family": "gpt", "rotary_base": 50.0},
        {"family": "llama", "kv_heads": 1, "rotary_base": 50.0},
        {"family": "bert", "positions": "learned"},
        {"family": "bert", "positions": "learned", "labels": ("a", "b")},
        {"family": "roberta", "positions": "learned", "segments": 2},
    ],
    ids=str,
)
def test_transformers_loads_our_models(shape, tied, tmp_path):
    config = models.ModelConfig(width=16, heads=2, **shape).completed(32, 8)
    config, rng = dataclasses.replace(config, tied_head=tied), np.random.default_rng(0)
    drawn = {k: rng.normal(0, 0.5, s).astype("f4") for k, s in weights.shapes(config).items()}
    huggingface.write(tmp_path, config, drawn, "float32", {}, shard_bytes=10_000)
    kind = getattr(transformers, transformers.AutoConfig.from_pretrained(tmp_path).architectures[0])
    theirs, report = kind.from_pretrained(tmp_path, output_loading_info=True)
    assert not any(report.values())
    given = inputs(config.is_encoder)
    ours = nnx.jit(lambda model: model(**given))(zoo.from_pretrained(tmp_path))
    np.testing.assert_allclose(ours, their_logits(theirs, given)["logits"], atol=1e-4)


def test_transformers_loads_the_byte_tokenizer(tmp_path):
    tokenizers.ByteTokenizer().save(tmp_path, models.ModelConfig(family="bert").traits)
    theirs = transformers.AutoTokenizer.from_pretrained(tmp_path)
    encoded = theirs("é <mask>", "b")
    assert encoded["input_ids"] == [254, 195, 169, 32, 253, 255, 98, 255]
    assert encoded["token_type_ids"] == [0] * 6 + [1] * 2
    assert theirs.decode(list("é b".encode())) == "é b"


@pytest.mark.download
@pytest.mark.parametrize("name", PUBLISHED)
def test_published_models(name, tmp_path):
    downloads.require(name)
    kind = getattr(transformers, PUBLISHED[name])
    theirs = kind.from_pretrained(name, dtype=torch.float32)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    if tokenizer.mask_token:
        encoded = tokenizer(TEXTS, padding=True, return_tensors="np")
        given = {"tokens": encoded["input_ids"], "mask": encoded["attention_mask"]}
    else:
        given = {"tokens": tokenizer(["".join(TEXTS)], return_tensors="np")["input_ids"]}
    ours = nnx.jit(lambda model, given: model(**given))(zoo.from_pretrained(name), given)
    expected = jax.nn.log_softmax(their_logits(theirs, given)["logits"])
    error = np.abs(jax.nn.log_softmax(ours) - expected).max()
    print(f"\n{name}: log-probabilities differ by at most {error:.1e}")
    assert error < 1e-3

    dtype = "bfloat16" if "SmolLM2" in name else "float32"  # as it is published
    assert main(["export", f"--model={name}", f"--output={tmp_path}", f"--dtype={dtype}"]) == 0
    again = kind.from_pretrained(tmp_path, dtype=torch.float32).state_dict()
    for key, value in theirs.state_dict().items():
        assert torch.equal(value.view(torch.int32), again[key].view(torch.int32)), key
    assert transformers.AutoTokenizer.from_pretrained(tmp_path)(TEXTS) == tokenizer(TEXTS)
    plain = tokenizer(TEXTS[1], add_special_tokens=False)["input_ids"]
    assert tokenizers.load(name).encode(TEXTS[1]).tolist() == plain
    (tmp_path / "model.safetensors").unlink()
