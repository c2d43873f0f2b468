"""Gemma 3's text model: local and global layers, with norms on both sides of each branch.

From 4B up it is published beside a vision tower, which is left behind.
"""

import dataclasses
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

import policies
from zoo.models import layer_types, layers, multimodal, options
from zoo.models.config import ModelConfig
from zoo.models.decoder import Decoder, Parts
from zoo.models.families import llama, qwen3
from zoo.models.family import Architecture


class OffsetRMSNorm(nnx.Module):
    """RMSNorm that multiplies by 1 + `scale`. A policy knows a norm by its class's name."""

    def __init__(self, config: ModelConfig, rngs: nnx.Rngs, *, per_head: bool = False) -> None:
        axis, size = layers.normed_axis(config, per_head)
        self.epsilon = config.epsilon
        self.scale = nnx.Param(jnp.zeros(size), **layers.axes(axis))

    def __call__(self, x: jax.Array) -> jax.Array:
        with policies.in_float32():  # a narrow sum would lose a small scale's bits
            factor = 1 + self.scale[...]
        return x * (jax.lax.rsqrt(jnp.square(x).mean(-1, keepdims=True) + self.epsilon) * factor)


class Gemma3(Decoder):
    def __init__(self, config: ModelConfig, rngs: nnx.Rngs) -> None:
        parts = Parts(
            OffsetRMSNorm,
            layers.GatedMLP,
            attention_bias=False,
            query_key_norm=OffsetRMSNorm,
            post_norms=True,
            embedding_scale=config.width**0.5,
        )
        super().__init__(config, parts, rngs)


def _read(theirs: Mapping[str, Any]) -> dict[str, Any]:
    llama.check_heads(theirs)
    period = theirs.get("sliding_window_pattern", 6)
    return {
        "layer_types": layer_types.listed(theirs, lambda layer: (layer + 1) % period),
        "use_bidirectional_attention": bool(theirs.get("use_bidirectional_attention")),
    }


def _write(config: ModelConfig) -> dict[str, Any]:
    return {
        **layer_types.window_keys(config),
        "sliding_window_pattern": layer_types.first_layer(layer_types.GLOBAL, config) + 1,
    }


GEMMA3: Architecture = dataclasses.replace(
    llama.LLAMA,
    model_type="gemma3_text",
    classes=("Gemma3ForCausalLM",),
    keys={
        "heads": ("num_attention_heads", 8),
        "vocabulary": ("vocab_size", 262_208),
        "kv_heads": ("num_key_value_heads", 4),
        "head_dim": ("head_dim", 256),
        "query_scalar": ("query_pre_attn_scalar", 256),
        "max_length": ("max_position_embeddings", 131_072),
        "activation": ("hidden_activation", "gelu_pytorch_tanh"),
        "norm_eps": ("rms_norm_eps", 1e-6),
        "window": ("sliding_window", 4096),
        "rotary_base": ("rope_theta", 1e6),
        "local_rotary_base": ("rope_local_base_freq", 1e4),
    },
    fixed={
        "attention_bias": (False, False),
        "attn_logit_softcapping": (None, None),
        "final_logit_softcapping": (None, None),
        "use_bidirectional_attention": (False, False),
    },
    modules={
        **qwen3.QWEN3.modules,
        "blocks/post_attention_norm": "~layers.#.post_attention_layernorm",
        "blocks/mlp_norm": "~layers.#.pre_feedforward_layernorm",
        "blocks/post_mlp_norm": "~layers.#.post_feedforward_layernorm",
    },
    read=_read,
    write=_write,
    rename=multimodal.without("vision_tower", "multi_modal_projector"),
)
WITH_VISION = multimodal.around(GEMMA3, loads_whole=True)
FAMILIES = [
    dataclasses.replace(
        llama.FAMILY,
        name="gemma3",
        model=Gemma3,
        activation="gelu_tanh",
        architectures=(GEMMA3, WITH_VISION),  # an export has the first
        options=(*llama.FAMILY.options, *options.WINDOWS, "local_rotary_base", "query_scalar"),
        layer_pattern="LLLLLG",
    )
]
