"""Qwen3.5 as it is published: beside a vision tower, with fused experts and a further layer."""

import jax
import numpy as np
import pytest
import safetensors.numpy
from flax import nnx

from tests.zoo.models.make_reference import settings, their_logits
from zoo.models import lora, weights
from zoo.pretrained import generation, huggingface
from zoo.pretrained.huggingface import adapter

REASON = "needs the reference extra: PyTorch, transformers and PEFT"
torch = pytest.importorskip("torch", reason=REASON)
transformers = pytest.importorskip("transformers", reason=REASON)
peft = pytest.importorskip("peft", reason=REASON)


def write_published(folder):
    text = settings("qwen3_5_moe") | {"max_position_embeddings": 256}
    text["rope_parameters"] = {"mrope_section": [1, 1, 0], "mrope_interleaved": True}
    vision = {"depth": 1, "hidden_size": 8, "intermediate_size": 4, "num_heads": 1}
    vision |= {"patch_size": 1, "out_hidden_size": 16, "num_position_embeddings": 4}
    config = transformers.Qwen3_5MoeConfig(
        text_config=text, vision_config=vision, tie_word_embeddings=True
    )
    model = transformers.Qwen3_5MoeForConditionalGeneration(config)
    torch.manual_seed(0)
    for parameter in model.parameters():
        parameter.data.normal_(0, 0.5)
    model.save_pretrained(folder, save_original_format=False)
    (folder / "generation_config.json").unlink()
    tensors = safetensors.numpy.load_file(folder / "model.safetensors")
    assert "model.language_model.layers.0.mlp.experts.gate_up_proj" in tensors
    tensors["mtp.fc.weight"] = np.zeros((16, 32), "f4")
    safetensors.numpy.save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return model


def test_the_text_model_and_its_adapter_give_their_logits_over_several_chunks(tmp_path):
    theirs, rng = write_published(base := tmp_path / "base"), np.random.default_rng(0)
    assert generation.read(str(base)).stops == [2]
    source, chosen = huggingface.Published(str(base)), lora.LoraConfig(rank=2, alpha=1)
    model = nnx.eval_shape(
        lambda m: lora.adapt(m, chosen, jax.random.key(0)), weights.abstract(source.config)
    )
    shapes = {key: x.shape for key, x in weights.parameters(model).items() if lora.is_adapter(key)}
    trained = {key: rng.normal(0, 0.3, shape).astype("f4") for key, shape in shapes.items()}
    adapter.write(tmp_path, source.config, chosen, trained, "float32", str(base), "qwen3_5_moe")
    adapted = peft.AutoPeftModelForCausalLM.from_pretrained(tmp_path)

    given = {"tokens": rng.integers(3, 32, (2, 150), np.int32)}
    call = nnx.jit(lambda model: model(**given))
    for reference, adapters in [(theirs, jax.tree.map(np.zeros_like, trained)), (adapted, trained)]:
        ours = call(weights.filled(model, source.weights() | adapters))
        np.testing.assert_allclose(ours, their_logits(reference, given)["logits"], atol=5e-4)
