"""Qwen3.5 as it is published: beside a vision tower, with fused experts and a further layer."""

import numpy as np
import pytest
import safetensors.numpy
from flax import nnx

import zoo
from tests.zoo.models.make_reference import randomize, settings, their_logits
from zoo.pretrained import generation

REASON = "needs the reference extra: PyTorch and transformers"
pytest.importorskip("torch", reason=REASON)
transformers = pytest.importorskip("transformers", reason=REASON)


def write_published(folder):
    text = settings("qwen3_5_moe") | {"max_position_embeddings": 256}
    text["rope_parameters"] = {"mrope_section": [1, 1, 0], "mrope_interleaved": True}
    vision = {"depth": 1, "hidden_size": 8, "intermediate_size": 4, "num_heads": 1}
    vision |= {"patch_size": 1, "out_hidden_size": 16, "num_position_embeddings": 4}
    config = transformers.Qwen3_5MoeConfig(
        text_config=text, vision_config=vision, tie_word_embeddings=True
    )
    model = randomize(transformers.Qwen3_5MoeForConditionalGeneration(config))
    model.save_pretrained(folder, save_original_format=False)
    (folder / "generation_config.json").unlink()
    tensors = safetensors.numpy.load_file(folder / "model.safetensors")
    assert "model.language_model.layers.0.mlp.experts.gate_up_proj" in tensors
    tensors["mtp.fc.weight"] = np.zeros((16, 32), "f4")
    safetensors.numpy.save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return model


def test_the_text_model_gives_their_logits_over_several_chunks(tmp_path):
    theirs = write_published(tmp_path)
    assert generation.read(str(tmp_path)).stops == [2]
    given = {"tokens": np.random.default_rng(0).integers(3, 32, (2, 150), np.int32)}
    ours = nnx.jit(lambda model: model(**given))(zoo.from_pretrained(tmp_path))
    np.testing.assert_allclose(ours, their_logits(theirs, given)["logits"], atol=5e-4)
