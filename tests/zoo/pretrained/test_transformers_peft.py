"""Adapters against PEFT itself. Needs the `reference` extra."""

import jax
import numpy as np
import pytest
from flax import nnx

from tests.helpers import sampled
from tests.zoo.models.make_reference import FOLDER, at_text, inputs, their_logits
from zoo.models import lora, weights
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
    "bert blocks",
]


@pytest.mark.parametrize("case", sampled(CASES, *CASES[:4]))
def test_peft_gives_the_logits_of_the_adapted_model(case, tmp_path):
    name, targets = case.split()
    source, rng = huggingface.Published(str(FOLDER / name)), np.random.default_rng(0)
    config, settings = source.config, lora.LoraConfig(rank=2, alpha=3, targets=targets)
    model = nnx.eval_shape(
        lambda m: lora.adapt(m, settings, jax.random.key(0)), weights.abstract(config)
    )
    trained = {
        key: rng.normal(0, 0.3, x.shape).astype("f4")
        for key, x in weights.of(model).items()
        if lora.is_adapter(key) or (config.labels and key.startswith(lora.NEW_HEADS))
    }
    adapter.write(tmp_path, config, settings, trained, "float32", str(FOLDER / name))

    kind = transformers.AutoConfig.from_pretrained(FOLDER / name).architectures[0]
    base = getattr(transformers, kind).from_pretrained(FOLDER / name)
    theirs, given = peft.PeftModel.from_pretrained(base, tmp_path), inputs(config.is_encoder)
    ours = nnx.jit(lambda m: m(**given))(weights.filled(model, source.weights() | trained))
    expected = their_logits(theirs, given)["logits"]
    np.testing.assert_allclose(at_text(ours, given), at_text(expected, given), atol=2e-4)
