"""Models that compressed-tensors and transformers quantize. Needs the `reference` extra."""

import json
import types

import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import zoo
from policies.extend import is_published
from tests.zoo import publishing
from tests.zoo.models import make_reference
from tests.zoo.models.make_reference import inputs, their_logits
from zoo.pretrained import huggingface

REASON = "needs the reference extra: PyTorch, transformers and compressed-tensors"
torch = pytest.importorskip("torch", reason=REASON)
transformers = pytest.importorskip("transformers", reason=REASON)
compressed = pytest.importorskip("compressed_tensors", reason=REASON)
tensor_files = pytest.importorskip("safetensors.torch", reason=REASON)
quantization = compressed.quantization

SIZES = {"hidden_size": 64, "intermediate_size": 96, "head_dim": 16, "num_hidden_layers": 2}


def new_model(name, dtype, **changes):
    settings = make_reference.settings(name) | SIZES | changes
    config = transformers.AutoConfig.for_model(**{"model_type": name} | settings)
    torch.manual_seed(0)
    return transformers.AutoModelForCausalLM.from_config(config, dtype=dtype)


def group(target, preset, **changes):
    scheme = quantization.preset_name_to_scheme(preset, [target])
    scheme.weights = quantization.QuantizationArgs(**scheme.weights.model_dump() | changes)
    return scheme


def compress(model, groups, ignore, folder):
    """Saves `model` with scales for random ranges. Gives it as the package then decodes it."""
    groups = {f"group_{index}": each for index, each in enumerate(groups)}
    config = quantization.QuantizationConfig(config_groups=groups, ignore=ignore)
    quantization.apply_quantization_config(model, config, show_progress=False)
    for module in filter(quantization.utils.is_module_quantized, model.modules()):
        peak, args = module.weight.abs().max().detach(), module.quantization_scheme.weights
        for name, param in module.named_parameters():
            if name.startswith("input_"):
                param.data = torch.full_like(param, name.endswith("scale"))
        if (whole := getattr(module, "weight_global_scale", None)) is not None:
            whole.data = quantization.utils.generate_gparam(-peak, peak)
        low, high = peak * (0.3 + 0.7 * torch.rand(2, *module.weight_scale.shape)).to(peak.dtype)
        scale, zero = quantization.utils.calculate_qparams(-low, high, args, whole)
        module.weight_scale.data, module.weight_zero_point.data = scale, zero
    compressor = compressed.ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(folder)
    compressor.update_config(folder)
    compressor.decompress_model(model)
    return model


def assert_same_model(folder, theirs, count):
    """`count` of our weights stay quantized, and all equal those of the decoded model `theirs`."""
    published, dtype = huggingface.Published(str(folder)), theirs.dtype
    found = published.lazy_weights()
    assert sum(is_published(weight.like) for weight in found.values()) == count
    wide = transformers.AutoModelForCausalLM.from_config(
        transformers.AutoConfig.from_pretrained(folder), dtype=dtype
    )
    del wide.config.quantization_config
    assert not wide.load_state_dict(theirs.state_dict(), strict=False).missing_keys
    wide.save_pretrained(folder / "wide")
    expected = publishing.tensors(*held(huggingface.Published(str(folder / "wide"))))
    for name, tensor in publishing.tensors(*held(published)).items():
        rounded = tensor.astype(jnp.dtype(str(dtype).removeprefix("torch.")))
        np.testing.assert_array_equal(rounded.astype("f4"), expected[name].astype("f4"), name)
    return published, wide


def held(published):
    return published.config, published.lazy_weights()


ATTENTION, UP, DOWN = "re:.*self_attn", "re:.*(gate|up)_proj", "re:.*down_proj"
CASES = {
    "fp8": lambda: [
        group(ATTENTION, "FP8"),
        group(UP, "FP8_DYNAMIC"),
        group(DOWN, "FP8_BLOCK", block_structure=[24, 40]),
    ],
    "integers": lambda: [
        group(ATTENTION, "W8A8"),
        group(UP, "W4A16", group_size=16),
        group(DOWN, "W8A16", strategy="group", group_size=32),
    ],
    "zero points": lambda: [
        group(ATTENTION, "W4A16", strategy="channel", group_size=None),
        group(UP, "W4A16_ASYM", group_size=32),
        group(DOWN, "W8A8", symmetric=False),
    ],
    "fp4": lambda: [group(ATTENTION, "NVFP4"), group(UP, "MXFP4A16"), group(DOWN, "MXFP8A16")],
}


@pytest.mark.parametrize("case", CASES)
def test_compressed_tensors_load_as_the_package_decodes_them(case, tmp_path):
    ignore = ["lm_head", r"re:model\.layers\.0\..*o_proj"] if case == "integers" else ["lm_head"]
    theirs = compress(new_model("llama", torch.bfloat16), CASES[case](), ignore, tmp_path)
    count = 13 if case == "integers" else 7  # Layers that differ are stacks of their own.
    published, _ = assert_same_model(tmp_path, theirs, count)
    assert published.declared == published.config
    assert bool(published.note)


def test_a_quantized_embedding_head_and_fused_attention_give_the_same_logits(tmp_path):
    config = transformers.GPTNeoXConfig(
        vocab_size=32, num_attention_heads=2, tie_word_embeddings=False, **SIZES
    )
    del config.head_dim
    model = make_reference.randomize(transformers.GPTNeoXForCausalLM(config))
    groups = [group(kind, "W4A16", group_size=16) for kind in ("Linear", "Embedding")]
    theirs, given = compress(model, groups, [], tmp_path), inputs(False)
    ours = zoo.from_pretrained(tmp_path)
    assert is_published(ours.embed.embedding.get_value())
    logits = nnx.jit(lambda model: model(**given))(ours)
    np.testing.assert_allclose(logits, their_logits(theirs, given)["logits"], atol=2e-4)


def rewrite(folder, settings, convert):
    """Replaces each tensor of a saved model with those that `convert(name, tensor)` gives."""
    path, content = folder / "model.safetensors", {}
    for name, tensor in tensor_files.load_file(path).items():
        content |= {key: x.contiguous().clone() for key, x in convert(name, tensor).items()}
    tensor_files.save_file(content, path, metadata={"format": "pt"})
    config = json.loads((folder / "config.json").read_text()) | {"quantization_config": settings}
    (folder / "config.json").write_text(json.dumps(config))


@pytest.mark.parametrize("scales", ["float", "ue8m0"])
def test_fine_grained_fp8_loads_with_its_experts(scales, tmp_path):
    changes = {"moe_intermediate_size": 32, "mlp_only_layers": []}
    new_model("qwen3_moe", torch.float32, **changes).save_pretrained(tmp_path)
    settings = transformers.FineGrainedFP8Config(
        weight_block_size=(16, 32), scale_fmt=scales, modules_to_not_convert=["k_proj", "mlp.gate"]
    )
    owner = types.SimpleNamespace(quantization_config=settings)
    quantize = transformers.integrations.finegrained_fp8.Fp8Quantize(owner).convert

    def convert(name, tensor):
        is_wide = "_proj" not in name or "k_proj" in name
        return {name: tensor} if is_wide else quantize({name: tensor})

    rewrite(tmp_path, settings.to_dict(), convert)
    theirs = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, dtype=torch.float32)
    published, _ = assert_same_model(tmp_path, theirs, 6)
    assert published.declared == published.config


def test_gpt_oss_loads_from_mxfp4(tmp_path):
    new_model("gpt_oss", torch.bfloat16).save_pretrained(tmp_path)
    scheme = group("Linear", "MXFP4A16")

    def convert(name, tensor):
        if not name.endswith(("experts.gate_up_proj", "experts.down_proj")):
            return {name: tensor}
        blocks = tensor.mT.unflatten(-1, (-1, 32))
        low, high = blocks.flatten(0, 1).aminmax(dim=-1)
        scale, _ = quantization.utils.calculate_qparams(low, high, scheme.weights)
        state = {"weight": tensor.mT.flatten(0, 1), "weight_scale": scale}
        state = compressed.MXFP4PackedCompressor.compress(state, scheme)
        return {
            f"{name}_blocks": state["weight_packed"].reshape(*blocks.shape[:-1], 16),
            f"{name}_scales": state["weight_scale"].reshape(blocks.shape[:-1]),
        }

    wide = [
        "model.layers.*.self_attn",
        "model.layers.*.mlp.router",
        "model.embed_tokens",
        "lm_head",
    ]
    rewrite(tmp_path, {"quant_method": "mxfp4", "modules_to_not_convert": wide}, convert)
    options = {"quantization_config": transformers.Mxfp4Config(dequantize=True)}
    theirs = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, **options)
    published, theirs = assert_same_model(tmp_path, theirs, 3)
    assert published.declared == published.config and not published.note
    given = inputs(False)
    logits = nnx.jit(lambda model: model(**given))(zoo.from_pretrained(tmp_path))
    np.testing.assert_allclose(logits, their_logits(theirs.float(), given)["logits"], atol=2e-4)
