"""Gemma 4 and gpt-oss in training, and in the forms in which they are published."""

import dataclasses

import numpy as np
import optax
import pytest
from flax import nnx
from safetensors.numpy import load_file, save_file

import policies
import zoo
from tests.zoo.models.make_reference import (
    FOLDER,
    MODELS,
    inputs,
    randomize,
    settings,
    their_logits,
)
from zoo.models import weights
from zoo.pretrained import huggingface

REASON = "needs the reference extra: PyTorch and transformers"
torch = pytest.importorskip("torch", reason=REASON)
transformers = pytest.importorskip("transformers", reason=REASON)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::policies.OffloadWarning")
@pytest.mark.parametrize(
    ("name", "depth", "mesh"), [("gemma4", "-1", "fsdp"), ("gpt_oss", ":", "tensor")]
)
def test_a_released_step_on_a_mesh_follows_the_gradient_of_transformers(
    name, depth, mesh, tmp_path
):
    """Gemma's shared keys and values get gradients from later scans, one of which is cut off."""
    source, tokens = huggingface.Published(str(FOLDER / name)), inputs(False)["tokens"]
    config = dataclasses.replace(source.config, remat="full", balance_loss=0.0)
    cut = policies.Override(f"blocks/{depth}", compute_dtype="float32")
    trainer = zoo.Trainer(
        weights.into_model(config, source.weights()),
        optax.sgd(1),
        policy=policies.get("fp32").replace(overrides=(cut,)),
        mesh={"data": 1, mesh: 2},
        gradient_release=True,
        offload="activations",
    )
    trainer.step({"inputs": tokens[:, :-1], "targets": tokens[:, 1:], "weights": np.ones((2, 7))})
    trainer.export(tmp_path / "stepped")

    theirs = getattr(transformers, MODELS[name][0]).from_pretrained(FOLDER / name)
    theirs(torch.tensor(tokens).long(), labels=torch.tensor(tokens).long()).loss.backward()
    gradients = {key: each.grad.numpy() for key, each in theirs.named_parameters()}
    before, after = (
        load_file(x / "model.safetensors") for x in (FOLDER / name, tmp_path / "stepped")
    )
    for key in before:
        if key.endswith("layer_scalar"):
            assert after[key] == before[key]
        else:
            np.testing.assert_allclose(
                before[key] - after[key], gradients[key], rtol=1e-3, atol=1e-5, err_msg=key
            )


@pytest.mark.parametrize("kind", ["Gemma4", "Gemma4Unified"])
def test_the_text_model_loads_from_a_multimodal_one(kind, tmp_path):
    text = settings("gemma4_moe") | {
        "enable_moe_block": False,
        "use_bidirectional_attention": "vision",
    }
    config = getattr(transformers, f"{kind}Config")(text_config=text)
    theirs = randomize(getattr(transformers, f"{kind}ForConditionalGeneration")(config))
    theirs.save_pretrained(tmp_path)
    towers = ("vision_tower", "audio_tower", "embed_vision", "embed_audio", "vision_embedder")
    saved = load_file(tmp_path / "model.safetensors")
    saved |= {f"model.{tower}.norm.weight": np.ones(3, "f4") for tower in towers}
    save_file(saved, tmp_path / "model.safetensors")
    ours = nnx.jit(lambda model: model(**inputs(False)))(zoo.from_pretrained(tmp_path))
    np.testing.assert_allclose(ours, their_logits(theirs, inputs(False))["logits"], atol=1e-4)
