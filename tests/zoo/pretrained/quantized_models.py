"""Tiny quantized models with random codes, and their values by plain arithmetic."""

import json

import ml_dtypes
import numpy as np
import safetensors.numpy

from tests.zoo import publishing
from zoo.models import ModelConfig, weights
from zoo.pretrained import huggingface
from zoo.pretrained.huggingface import files

_E2M1 = np.float32([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])
_FP8 = ml_dtypes.float8_e4m3fn
LLAMA = ModelConfig(family="llama", layers=2, width=32, heads=2, mlp_width=240).completed(256, 16)
GPT_OSS = ModelConfig(family="gpt_oss", layers=1, width=32, heads=2, mlp_width=64, experts=4)
GPT_OSS = GPT_OSS.completed(256, 16)


def _spread(scale, block, shape):
    return scale.astype("f4").repeat(block[0], -2).repeat(block[1], -1)[: shape[0], : shape[1]]


def _two_a_byte(codes):
    return (codes[..., ::2] + 16 * codes[..., 1::2]).astype("u1")


def fp8(rng, shape):
    codes = rng.normal(0, 50, shape).astype(_FP8)
    scale = rng.uniform(1e-3, 2e-3, [-(-size // 128) for size in shape]).astype("f4")
    return {"": codes, "_scale_inv": scale}, codes.astype("f4") * _spread(scale, (128, 128), shape)


def int4(rng, shape):
    codes = rng.integers(-8, 8, shape)
    scale = rng.uniform(0.01, 0.03, (shape[0], shape[1] // 16)).astype(ml_dtypes.bfloat16)
    found = {"_packed": _two_a_byte(codes + 8).view("i4"), "_shape": np.int64(shape)}
    return found | {"_scale": scale}, codes.astype("f4") * _spread(scale, (1, 16), shape)


def nvfp4(rng, shape):
    codes = rng.integers(0, 16, shape)
    scale = rng.uniform(10, 40, (shape[0], shape[1] // 16)).astype(_FP8)
    found = {"_packed": _two_a_byte(codes), "_scale": scale, "_global_scale": np.float32([1024])}
    return found, _E2M1[codes] * _spread(scale, (1, 16), shape) / 1024


def mxfp4(rng, shape):
    experts, inputs, outputs = shape
    codes = rng.integers(0, 16, (experts, outputs, inputs // 32, 32))
    scale = rng.integers(120, 123, codes.shape[:-1])
    value = np.ldexp(_E2M1[codes], scale[..., None] - 127).reshape(experts, outputs, inputs)
    return {"_blocks": _two_a_byte(codes), "_scales": scale.astype("u1")}, value.swapaxes(1, 2)


def _group(target, **weights):
    return {"targets": [target], "weights": {"num_bits": 4, "group_size": 16, **weights}}


# Each has a shape, a `quantization_config`, and the format of the tensors whose names have a word.
MODELS = {
    "fp8": (LLAMA, {"quant_method": "fp8", "weight_block_size": [128, 128]}, {"_proj": fp8}),
    "mixed": (
        LLAMA,
        {
            "quant_method": "compressed-tensors",
            "format": "mixed-precision",
            "ignore": [r"re:.*\.0\.mlp"],
            "config_groups": {
                "a": _group("Linear"),
                "b": _group("re:.*mlp", type="float", strategy="tensor_group"),
            },
        },
        {"self_attn": int4, "1.mlp": nvfp4},
    ),
    "gpt_oss": (GPT_OSS, {"quant_method": "mxfp4"}, {"experts": mxfp4}),
    "gpt_oss_nvfp4": (
        GPT_OSS,
        {
            "quant_method": "compressed-tensors",
            "config_groups": {
                "a": _group("re:.*experts", type="float", group_size=32, scale_dtype="torch.uint8"),
                "b": _group("re:.*q_proj", type="float", strategy="tensor_group"),
            },
        },
        {"experts": mxfp4, "q_proj": nvfp4},
    ),
}


def publish(folder, kind):
    """Writes a model of `MODELS`, and in `folder/wide` the same values in float32."""
    (shape, settings, formats), rng = MODELS[kind], np.random.default_rng(0)
    drawn = {
        name: rng.normal(name.endswith("scale"), 0.1, its).astype(ml_dtypes.bfloat16)
        for name, its in weights.shapes(shape).items()
    }
    content, wide = {}, publishing.tensors(shape, drawn)
    for name, tensor in wide.items():
        parts = {"": np.ascontiguousarray(tensor)}
        for word, draw in formats.items():
            if word in name and not name.endswith("bias"):
                parts, wide[name] = draw(rng, tensor.shape)
        content |= {name + suffix: array for suffix, array in parts.items()}
    (folder / "wide").mkdir(parents=True)
    config = huggingface.configs.write(shape)
    (folder / "wide/config.json").write_text(json.dumps(config))
    save(folder / "wide", {name: np.ascontiguousarray(x, "f4") for name, x in wide.items()})
    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": settings}))
    save(folder, content)
    return folder


def save(folder, content):
    safetensors.numpy.save_file(content, folder / "model.safetensors")


def load(folder):
    return {place.key: place.load() for place in files.places_in(folder / "model.safetensors")}
