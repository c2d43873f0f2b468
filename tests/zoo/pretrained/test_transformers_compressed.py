"""Exports in compressed-tensors, against transformers and that package."""

import json

import numpy as np
import pytest
from flax import nnx

from tests.zoo.pretrained import served_models
from tests.zoo.pretrained.served_models import TOKENS
from zoo.commands import main
from zoo.models import lazy, weights
from zoo.pretrained import huggingface, origins, served

REASON = "needs the reference extra: PyTorch, transformers and compressed-tensors"
torch = pytest.importorskip("torch", reason=REASON)
transformers = pytest.importorskip("transformers", reason=REASON)
compressed_tensors = pytest.importorskip("compressed_tensors", reason=REASON)

MIXED = {
    "serving": "int4",
    "overrides": {
        "blocks/0/mlp": {"serving": "nvfp4"},
        "blocks/-1/attention": {"serving": None},
        "head": {"serving": "fp8"},
    },
}
DENSE_ONLY = {"serving": "nvfp4", "overrides": {"experts": {"serving": None}}}
LOADED = [
    ("llama", json.dumps(MIXED)),
    ("pythia", json.dumps({"serving": "nvfp4", "overrides": {"head": {"serving": "int4"}}})),
    ("qwen2", "fp8"),
    ("gemma4", "fp8"),
    ("qwen3_5", "nvfp4"),
    ("qwen3_moe", "int4"),
    ("qwen3_5_moe", "fp8"),
    ("gpt_oss", json.dumps(DENSE_ONLY)),
    ("bert", "int4"),
]
# The others only compare weights, since test_transformers.py has every family's logits. A family
# that has no row lays out its matrices as Llama does.
RUN = ("llama", "pythia", "qwen2", "qwen3_moe")
FOR_VLLM = [("gpt2", "fp8"), ("granite_moe", "int4"), ("gemma4_moe", "nvfp4")]


def exported(name, quantize, folder):
    """Exports a published model to `folder/out`. Gives its config and its served values."""
    base = str(served_models.publish(folder / "base", name))
    flags = [f"--model={base}", f"--output={folder}/out", f"--quantize={quantize}"]
    assert main(["export", *flags]) == 0
    rounding = served.rounding(origins.read(base).run, quantize)
    values = lazy.read_all(served.read(base, rounding).values())
    loaded = origins.merged_weights(f"{folder}/out", None, rounding.config)
    for key, value in lazy.read_all(loaded).items():  # We load our own export, exactly.
        np.testing.assert_array_equal(value, values[key], key)
    return rounding.config, values


def loss(logits):
    logits = torch.tensor(np.asarray(logits))[:, :-1].flatten(0, 1)
    return torch.nn.functional.cross_entropy(logits, torch.tensor(TOKENS[:, 1:]).flatten()).item()


@pytest.mark.parametrize(("name", "quantize"), LOADED, ids=[name for name, _ in LOADED])
def test_transformers_loads_the_served_weights_and_gives_their_loss(
    name, quantize, tmp_path, capsys
):
    config, values = exported(name, quantize, tmp_path)
    assert "Serve it with vLLM" not in capsys.readouterr().out
    architecture = transformers.AutoConfig.from_pretrained(tmp_path / "out").architectures[0]
    theirs, report = getattr(transformers, architecture).from_pretrained(
        tmp_path / "out", output_loading_info=True
    )
    assert not any(report.values())
    with torch.no_grad():
        logits = theirs(torch.tensor(TOKENS))[0].float()
    if name in RUN:
        ours = nnx.jit(lambda model: model(TOKENS))(weights.into_model(config, values))
        assert loss(logits) == pytest.approx(loss(ours), abs=0.01)

    forms = huggingface.configs.architecture_of(config).forms
    held, compared = theirs.state_dict(), 0
    form = forms[-1] if name == "qwen3_moe" else forms[0]  # It holds experts fused.
    for key, tensor in huggingface.writing.unread(config, values, form).items():
        if key in held:  # transformers holds the served values in bfloat16.
            expected = tensor.read().astype("bfloat16").astype("float32")
            np.testing.assert_array_equal(held[key].bfloat16().float(), expected, key)
            compared += 1
    assert compared >= 0.9 * len(huggingface.writing.exported(config, form))


@pytest.mark.parametrize(("name", "quantize"), FOR_VLLM)
def test_what_only_vllm_loads_is_decoded_by_the_package(name, quantize, tmp_path, capsys):
    from safetensors.torch import load_file  # noqa: PLC0415 (it imports PyTorch)

    config, values = exported(name, quantize, tmp_path)
    assert "Serve it with vLLM" in capsys.readouterr().out
    with pytest.raises(ValueError, match="Serve it with vLLM"):
        transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out")
    stored = load_file(tmp_path / "out/model.safetensors")
    stated = json.loads((tmp_path / "out/config.json").read_text())["quantization_config"]
    groups = compressed_tensors.QuantizationConfig.model_validate(stated).config_groups.values()
    form, decoded = huggingface.configs.architecture_of(config).forms[-1], 0
    for key, tensor in huggingface.writing.unread(config, values, form).items():
        module, expected = key.removesuffix(".weight"), tensor.read()
        is_match = compressed_tensors.utils.match.match_name
        for scheme in (x for x in groups if any(is_match(module, each) for each in x.targets)):
            own = {x.rpartition(".")[2]: stored[x] for x in stored if x.startswith(f"{key}")}
            if name == "gpt2":  # vLLM transposes the tensor called `weight`, and no other.
                own["weight"], expected = own["weight"].T, expected.T
            codec = compressed_tensors.BaseCompressor.get_value_from_registry(scheme.format)
            found = codec.decompress(own, scheme)["weight"].float()
            np.testing.assert_array_equal(found, expected.astype("bfloat16").astype("f4"), key)
            decoded += 1
    assert decoded == sum(key.endswith(".weight_scale") for key in stored) > 0
