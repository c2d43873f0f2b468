"""Tiny random models of each family, in which every setting shows, and their GGUF files."""

import numpy as np

from zoo.config import Run
from zoo.data import tokenizers
from zoo.models import ModelConfig, lazy, weights
from zoo.pretrained import gguf, origins, served
from zoo.pretrained.generation import Generation

_SHAPE = {"width": 64, "mlp_width": 128, "vocabulary": 264, "max_length": 256, "norm_eps": 0.1}
_ROTARY = {"rotary_base": 50.0}
_GROUPED = {**_ROTARY, "kv_heads": 2, "head_dim": 32}
_LINEAR = {"rotary_scaling": "linear", "rotary_factor": 3.0}
_YARN = {"rotary_scaling": "yarn", "rotary_factor": 4.0, "rotary_original_length": 64}
_LLAMA3 = {**_YARN, "rotary_scaling": "llama3", "rotary_low_turns": 2.0}
_OWN_YARN = {**_YARN, "yarn_beta_fast": 4.0, "yarn_truncate": False, "yarn_attention_factor": 1.3}
_EXPERTS = {"experts": 4, "active_experts": 3}
_GRANITE = {
    **_GROUPED,
    "attention_multiplier": 0.3,
    "embedding_multiplier": 3.0,
    "residual_multiplier": 0.6,
    "logits_scaling": 1.5,
}
_WINDOWS = {**_GROUPED, "window": 5, "layer_pattern": "LG", "local_rotary_base": 5.0}
_GEMMA4 = {**_WINDOWS, "global_head_dim": 64}
_QWEN3_5 = {
    **_GROUPED,
    "layer_pattern": "RG",
    "rotary_fraction": 0.5,
    "linear_heads": 6,
    "linear_key_heads": 2,
    "linear_key_dim": 64,
    "linear_value_dim": 64,
    "linear_taps": 3,
}
MODELS = {
    "gpt2": ("gpt", {"positions": "learned"}),
    "pythia": ("gpt", {**_ROTARY, "parallel_residual": True, "rotary_fraction": 0.5}),
    "neox": ("gpt", {**_ROTARY, **_LINEAR, "activation": "gelu", "tied_head": False}),
    "llama3": ("llama", {**_GROUPED, **_LLAMA3, "tied_head": False}),
    "llama_yarn": ("llama", {**_GROUPED, **_OWN_YARN}),
    "mistral": ("mistral", {**_GROUPED, **_LINEAR, "window": 256}),
    "qwen2": ("qwen2", {**_ROTARY, **_YARN, "kv_heads": 2}),
    "qwen3": ("qwen3", {**_GROUPED, "tied_head": False}),
    "qwen3_moe": ("qwen3_moe", {**_GROUPED, **_EXPERTS, "expert_width": 64}),
    "qwen3_5": ("qwen3_5", {**_QWEN3_5, **_YARN, "tied_head": False}),
    "qwen3_5_moe": (
        "qwen3_5_moe",
        {**_QWEN3_5, **_EXPERTS, "expert_width": 64, "shared_expert_width": 192},
    ),
    "granite": ("granite", {**_GRANITE, **_LLAMA3, "tied_head": False}),
    "granite_moe": ("granite_moe", {**_GRANITE, **_EXPERTS}),
    "gemma3": ("gemma3", {**_WINDOWS, **_LINEAR, "layers": 4, "layer_pattern": "LLG"}),
    "gemma4": (  # as E2B
        "gemma4",
        {
            **_GEMMA4,
            "layers": 4,
            "rotary_scaling": "proportional",
            "rotary_fraction": 0.25,
            "kv_shared_layers": 2,
            "double_wide_mlp": True,
            "per_layer_width": 32,
            "logit_softcap": 4.0,
        },
    ),
    "gemma4_moe": (  # as 26B-A4B
        "gemma4",
        {**_GEMMA4, **_EXPERTS, "expert_width": 32, "global_kv_heads": 1, "keys_as_values": True},
    ),
    "gpt_oss": ("gpt_oss", {**_GROUPED, **_YARN, **_EXPERTS, "window": 5}),
}


def config_of(name, **changes):
    family, settings = MODELS[name]
    return ModelConfig(**{"family": family, **_SHAPE, **settings, **changes})


def random_weights(config):
    """No bias is 0 and no scale is 1, and each matrix keeps its inputs' size."""
    rng, found = np.random.default_rng(0), {}
    for name, shape in weights.shapes(config).items():
        values = rng.normal(size=shape)
        if name.endswith("/kernel"):
            values /= shape[-2] ** 0.5
        else:
            values = 0.3 * values + name.endswith("scale")
        found[name] = values.astype(np.float32)
    return found


def served_model(config, quantize=served.NONE, dtype="float32"):
    run = Run(policy="fp32", model=config)
    given = {name: lazy.as_lazy(x) for name, x in random_weights(config).items()}
    held = origins.Held(run, given, {}, is_published=True)
    return served.from_held(held, served.rounding(run, quantize), dtype)


def write(path, model, tensors=None, **changes):
    """Writes a result of `served_model`, by default with our tokenizer of bytes."""
    text = {"tokenizer": tokenizers.load(tokenizers.BYTES), "template": "", "stated": Generation()}
    given = {**text, "name": "tiny", **changes}
    gguf.write(path, model.rounding.config, tensors or model.tensors(), **given)
    return path
