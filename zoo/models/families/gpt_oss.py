"""gpt-oss: attention with sinks and biases, alternating windows, and clamped experts."""

import dataclasses
import functools
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp

from zoo.models import layer_types, layers, options
from zoo.models.config import ModelConfig
from zoo.models.decoder import Parts
from zoo.models.families import llama
from zoo.models.family import Stored, unsupported
from zoo.models.layers.attention import Attention

_LIMIT, _GAIN = 7.0, 1.702  # With this gain inside its sigmoid, SiLU is close to GELU.
_BALANCE = 0.001
_YARN = {
    "rope_type": "yarn",
    "factor": 32.0,
    "original_max_position_embeddings": 4096,
    "truncate": False,
}


class ClampedExperts(layers.Experts):
    def gated(self, gate: jax.Array, up: jax.Array) -> jax.Array:
        gate, up = jnp.minimum(gate, _LIMIT), jnp.clip(up, -_LIMIT, _LIMIT)
        return layers.activate(self.config.activation_name, _GAIN * gate) / _GAIN * (up + 1)


_PARTS = Parts(
    layers.rms_norm,
    functools.partial(layers.MixtureOfExperts, bias=True, experts=ClampedExperts),
    attention_bias=True,
    mixer=functools.partial(Attention, sinks=True),
)


def _read(theirs: Mapping[str, Any]) -> dict[str, Any]:
    found: dict[str, Any] = {
        "layer_types": layer_types.listed(theirs, lambda layer: layer % 2 == 0),
        "hidden_act": "silu",  # `transformers` has the key, and never reads it.
    }
    if not theirs.get("output_router_logits"):
        # Then `transformers` adds no balance loss. The published 0.9 would swamp a fine-tune's own.
        found["router_aux_loss_coef"] = min(theirs.get("router_aux_loss_coef", _BALANCE), _BALANCE)
    if "num_experts" in theirs:
        found["num_local_experts"] = theirs["num_experts"]
    if theirs.get("rope_parameters") is None and not theirs.get("rope_scaling"):
        found["rope_scaling"] = _YARN
    return found


def _write(config: ModelConfig) -> dict[str, Any]:
    if config.activation_name != "silu":
        raise unsupported("model.activation", config.activation_name, "silu to export gpt_oss")
    found = layer_types.window_keys(config)
    if config.rotary_scaling == "none":  # Without this, `transformers` would assume YaRN.
        found["rope_scaling"] = {"rope_type": "default"}
    return found


_EXPERTS = "~layers.#.mlp.experts"
GPT_OSS = dataclasses.replace(
    llama.LLAMA,
    model_type="gpt_oss",
    classes=("GptOssForCausalLM",),
    keys={
        **llama.LLAMA.keys,
        "kv_heads": ("num_key_value_heads", 8),
        "head_dim": ("head_dim", 64),
        "max_length": ("max_position_embeddings", 131_072),
        "norm_eps": ("rms_norm_eps", 1e-5),
        "rotary_base": ("rope_theta", 150_000.0),
        "window": ("sliding_window", 128),
        "experts": ("num_local_experts", 128),
        "active_experts": ("num_experts_per_tok", 4),
        "balance_loss": ("router_aux_loss_coef", _BALANCE),
    },
    fixed={
        "attention_bias": (True, True),
        "swiglu_limit": (_LIMIT, _LIMIT),
        "swiglu_alpha": (_GAIN, _GAIN),
    },
    modules={
        **llama.LLAMA.modules,
        "blocks/attention/sinks": "~layers.#.self_attn.sinks",
        "blocks/mlp/router": "~layers.#.mlp.router",
    },
    forms=(
        {
            "blocks/mlp/experts/{gate,up}/kernel": Stored(
                f"{_EXPERTS}.gate_up_proj", transposed=False, interleaved="columns"
            ),
            "blocks/mlp/experts/{gate,up}/bias": Stored(
                f"{_EXPERTS}.gate_up_proj_bias", interleaved="columns"
            ),
            "blocks/mlp/experts/down/kernel": Stored(f"{_EXPERTS}.down_proj", transposed=False),
            "blocks/mlp/experts/down/bias": f"{_EXPERTS}.down_proj_bias",
        },
    ),
    read=_read,
    write=_write,
)
FAMILIES = [
    dataclasses.replace(
        llama.FAMILY,
        name="gpt_oss",
        model=_PARTS.decoder,
        norm_eps=1e-5,
        architectures=(GPT_OSS,),
        options=(
            *llama.FAMILY.options,
            *options.WINDOWS,
            "experts",
            "active_experts",
            "balance_loss",
        ),
        layer_pattern="LG",
    )
]
