"""Qwen3.5's text models, dense or with experts. Three of every four layers have linear attention.

They are published beside a vision tower and a layer for multi-token prediction, which are left
behind. Their rotary positions have three axes for images, and for text those are all alike.
"""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any

from flax import nnx

from zoo.models import layer_types, layers, multimodal, options
from zoo.models.config import ModelConfig
from zoo.models.decoder import Decoder, Parts
from zoo.models.families import llama, qwen3
from zoo.models.families.gemma3 import OffsetRMSNorm
from zoo.models.family import (
    Architecture,
    Names,
    Stored,
    fused_experts,
    separate_experts,
    unsupported,
)
from zoo.models.layers.attention import Attention
from zoo.models.layers.linear_attention import LinearAttention

_GATED = functools.partial(Attention, bias=False, norm=OffsetRMSNorm, gated=True)
_MIXER, _MLP = "~layers.#.linear_attn", "~layers.#.mlp"
_LINEAR_NAMES: Names = {
    "blocks/attention/{query,key,value}": f"{_MIXER}.in_proj_qkv",
    "blocks/attention/out_gate": f"{_MIXER}.in_proj_z",
    "blocks/attention/conv/{query,key,value}": Stored(
        f"{_MIXER}.conv1d.weight", transposed=True, unit_axis=1
    ),
    "blocks/attention/gates/strength": f"{_MIXER}.in_proj_b",
    "blocks/attention/gates/step/bias": f"{_MIXER}.dt_bias",
    "blocks/attention/gates/step": f"{_MIXER}.in_proj_a",
    "blocks/attention/gates/log_rate": f"{_MIXER}.A_log",
    "blocks/attention/scale": f"{_MIXER}.norm.weight",
    "blocks/attention/out": f"{_MIXER}.out_proj",
}


def _decoder(mlp: Callable[..., nnx.Module], config: ModelConfig, rngs: nnx.Rngs) -> Decoder:
    if config.experts and not config.shared_expert_width:
        raise config.error("shared_expert_width", f"must be at least 1 for {config.family}")
    full = Parts(OffsetRMSNorm, mlp, attention_bias=False, mixer=_GATED)
    linear = full._replace(mixer=LinearAttention)
    return Decoder(config, [linear if each else full for each in config.linear_layers], rngs)


def _read(theirs: Mapping[str, Any]) -> dict[str, Any]:
    period = theirs.get("full_attention_interval", 4)
    if not theirs.get("layer_types") and not (isinstance(period, int) and period > 0):
        raise unsupported("full_attention_interval", period, "a positive number of layers")
    types = layer_types.listed(theirs, lambda layer: (layer + 1) % period, layer_types.LINEAR)
    return {"layer_types": types}


def _write(config: ModelConfig) -> dict[str, Any]:
    (key_heads, key_width), _, (heads, value_width) = options.linear_shapes(config)
    return {
        "layer_types": layer_types.for_config(config),
        # The cache of `transformers` raises an error unless some layer has full attention.
        "use_cache": not all(config.linear_layers),
        "linear_num_value_heads": heads,
        "linear_num_key_heads": key_heads,
        "linear_key_head_dim": key_width,
        "linear_value_head_dim": value_width,
    }


def _hidden_width(theirs: Mapping[str, Any]) -> dict[str, Any]:
    """No layer has a dense MLP, so `mlp_width` is set to the hidden values that one token gets."""
    ours = {field: theirs.get(key) or default for field, (key, default) in MOE.keys.items()}
    routed = ours["active_experts"] * ours["expert_width"]
    return {"mlp_width": routed + ours["shared_expert_width"]}


DENSE = dataclasses.replace(
    llama.LLAMA,
    model_type="qwen3_5_text",
    classes=("Qwen3_5ForCausalLM",),
    keys={
        **llama.LLAMA.keys,
        "vocabulary": ("vocab_size", 248_320),
        "heads": ("num_attention_heads", 16),
        "kv_heads": ("num_key_value_heads", 4),
        "head_dim": ("head_dim", 256),
        "max_length": ("max_position_embeddings", 32_768),
        "rotary_fraction": ("partial_rotary_factor", 0.25),
        "linear_heads": ("linear_num_value_heads", 32),
        "linear_key_heads": ("linear_num_key_heads", 16),
        "linear_key_dim": ("linear_key_head_dim", 128),
        "linear_value_dim": ("linear_value_head_dim", 128),
        "linear_taps": ("linear_conv_kernel_dim", 4),
    },
    fixed={"attention_bias": (False, False)},
    modules=qwen3.QWEN3.modules,
    in_layer=lambda config, layer: _LINEAR_NAMES if config.linear_layers[layer] else {},
    rope_parameters=True,
    read=_read,
    write=_write,
    rename=multimodal.without("visual", "mtp"),
)
MOE: Architecture = dataclasses.replace(
    DENSE,
    model_type="qwen3_5_moe_text",
    classes=("Qwen3_5MoeForCausalLM",),
    keys={
        **DENSE.keys,
        "kv_heads": ("num_key_value_heads", 2),
        "mlp_width": ("moe_intermediate_size", 512),
        "experts": ("num_experts", 256),
        "active_experts": ("num_experts_per_tok", 8),
        "expert_width": ("moe_intermediate_size", 512),
        "shared_expert_width": ("shared_expert_intermediate_size", 512),
        "balance_loss": ("router_aux_loss_coef", 0.001),
    },
    modules={
        **DENSE.modules,
        "blocks/mlp/router": f"{_MLP}.gate",
        "blocks/mlp/shared_gate": f"{_MLP}.shared_expert_gate",
        "blocks/mlp/shared/gate": f"{_MLP}.shared_expert.gate_proj",
        "blocks/mlp/shared/up": f"{_MLP}.shared_expert.up_proj",
        "blocks/mlp/shared/down": f"{_MLP}.shared_expert.down_proj",
    },
    forms=(fused_experts(f"{_MLP}.experts"), separate_experts(f"{_MLP}.experts")),
    fields=_hidden_width,
)
_FAMILY = dataclasses.replace(
    llama.FAMILY,
    name="qwen3_5",
    model=functools.partial(_decoder, layers.GatedMLP),
    architectures=(DENSE, multimodal.around(DENSE, loads_whole=False)),
    options=(*llama.FAMILY.options, "rotary_fraction", "layer_pattern", *options.LINEAR),
    layer_pattern="RRRG",
)
FAMILIES = [
    _FAMILY,
    dataclasses.replace(
        _FAMILY,
        name="qwen3_5_moe",
        model=functools.partial(_decoder, layers.MixtureOfExperts),
        architectures=(MOE, multimodal.around(MOE, loads_whole=False)),
        options=(*_FAMILY.options, *options.EXPERTS, "shared_expert_width"),
    ),
]
