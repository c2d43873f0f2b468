"""Tiny published models whose matrices hold whole blocks of every served format."""

import numpy as np

from tests.zoo import publishing
from zoo.models import ModelConfig, weights

TOKENS = np.random.default_rng(0).integers(3, 256, (8, 16))
_SHAPE = {"layers": 2, "width": 32, "heads": 2, "mlp_width": 64}
_EXPERTS = {"experts": 2, "active_experts": 2}
_GEMMA = {"layer_pattern": "LG", "window": 3}
_LINEAR = {
    "layer_pattern": "RG",
    **{"linear_heads": 2, "linear_key_heads": 1, "linear_key_dim": 8, "linear_value_dim": 16},
}
MODELS = {
    "gpt2": {"family": "gpt", "positions": "learned"},
    "pythia": {"family": "gpt", "tied_head": False},
    "llama": {"family": "llama", "kv_heads": 1, "tied_head": False},
    "qwen2": {"family": "qwen2"},
    "gemma4": {"family": "gemma4", **_GEMMA, "per_layer_width": 32},
    "gemma4_moe": {"family": "gemma4", **_GEMMA, **_EXPERTS, "expert_width": 32},
    "qwen3_5": {"family": "qwen3_5", **_LINEAR},
    "qwen3_5_moe": {"family": "qwen3_5_moe", **_LINEAR, **_EXPERTS, "shared_expert_width": 32},
    "qwen3_moe": {"family": "qwen3_moe", **_EXPERTS, "expert_width": 64, "mlp_pattern": "ED"},
    "granite_moe": {"family": "granite_moe", **_EXPERTS},
    "gpt_oss": {"family": "gpt_oss", **_EXPERTS},
    "bert": {"family": "bert", "positions": "learned"},
}


def config_of(name, **changes):
    return ModelConfig(**_SHAPE | MODELS[name] | changes).completed(256, 16)


def publish(folder, name="llama", **changes):
    """Each matrix has a size of its own, so that those which share a scale don't by chance."""
    config, rng, drawn = config_of(name, **changes), np.random.default_rng(0), {}
    for key, shape in weights.shapes(config).items():
        drawn[key] = rng.normal(key.endswith("scale"), rng.choice([0.02, 0.05, 0.15]), shape)
    folder.mkdir(parents=True)
    publishing.write(folder, config, drawn, "bfloat16", {})
    return folder
