"""Qwen3-MoE: Qwen3 with experts in place of the MLP, in all layers or in some."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from flax import nnx

from zoo.models import layer_types, layers, options
from zoo.models.config import ModelConfig
from zoo.models.decoder import Decoder
from zoo.models.families import llama, mistral, qwen3
from zoo.models.family import fused_experts, separate_experts, unsupported

_PARTS = {"D": qwen3.PARTS, "E": qwen3.PARTS._replace(mlp=layers.MixtureOfExperts)}
_EXPERTS = "~layers.#.mlp.experts"


def _model(config: ModelConfig, rngs: nnx.Rngs) -> Decoder:
    return Decoder(config, [_PARTS[letter] for letter in _letters(config)], rngs)


def _letters(config: ModelConfig) -> str:
    """`model.mlp_pattern`, with a letter for each layer."""
    return (config.mlp_pattern * config.layers)[: config.layers]


def _read(theirs: Mapping[str, Any]) -> dict[str, Any]:
    """Version 5 of `transformers` saves the number of experts under another name."""
    window = theirs.get("sliding_window", 4096) if theirs.get("use_sliding_window") else None
    experts = theirs.get("num_local_experts", theirs.get("num_experts", 128))
    if not experts:
        raise unsupported("num_experts", experts, "model_type='qwen3' for a dense model")
    return {**mistral.in_every_layer(theirs, window), "num_experts": experts}


def _fields(theirs: Mapping[str, Any]) -> dict[str, Any]:
    dense, step = theirs.get("mlp_only_layers") or [], theirs.get("decoder_sparse_step", 1)
    if step < 1:
        raise unsupported("decoder_sparse_step", step, "a positive number of layers")
    numbers = range(theirs["num_hidden_layers"])
    letters = "".join("D" if layer in dense or (layer + 1) % step else "E" for layer in numbers)
    return {"mlp_pattern": layer_types.shortest(letters)}


def _write(config: ModelConfig) -> dict[str, Any]:
    return {
        "use_sliding_window": bool(config.window),
        "sliding_window": config.window or None,
        "decoder_sparse_step": 1,
        "mlp_only_layers": [layer for layer, x in enumerate(_letters(config)) if x == "D"],
    }


QWEN3_MOE = dataclasses.replace(
    qwen3.QWEN3,
    model_type="qwen3_moe",
    classes=("Qwen3MoeForCausalLM",),
    keys={
        **qwen3.QWEN3.keys,
        "kv_heads": ("num_key_value_heads", 4),
        "head_dim": ("head_dim", 0),
        "experts": ("num_experts", 128),
        "active_experts": ("num_experts_per_tok", 8),
        "expert_width": ("moe_intermediate_size", 768),
        "renormalize_experts": ("norm_topk_prob", False),
        "balance_loss": ("router_aux_loss_coef", 0.001),
    },
    modules={**qwen3.QWEN3.modules, "blocks/mlp/router": "~layers.#.mlp.gate"},
    forms=(separate_experts(_EXPERTS), fused_experts(_EXPERTS)),
    read=_read,
    fields=_fields,
    write=_write,
)
FAMILIES = [
    dataclasses.replace(
        llama.FAMILY,
        name="qwen3_moe",
        model=_model,
        architectures=(QWEN3_MOE,),
        options=(*llama.FAMILY.options, "window", *options.EXPERTS, "mlp_pattern"),
    )
]
