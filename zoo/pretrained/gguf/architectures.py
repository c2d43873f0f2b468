"""Each model type's counterpart in llama.cpp, and the settings that a GGUF file states for it.

llama.cpp fixes some things that our configs may set. A model that differs there is refused.
"""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any

from gguf import MODEL_ARCH

from zoo.errors import UserError
from zoo.models import ModelConfig, options
from zoo.pretrained.gguf import edits, rotary
from zoo.pretrained.gguf.edits import Edits
from zoo.pretrained.huggingface import configs

# Each key names a method of `gguf.GGUFWriter`, without its `add_`. A value of None is left out.
Settings = dict[str, Any]

_USUAL = ("head_dim", "rotary_scaling", "rotary_factor", "rotary_original_length")
_EXPERTS = ("experts", "active_experts", "expert_width")
# llama.cpp has only the tanh form, from a float16 table. The two differ by less than 0.0005.
_GELU = ("gelu_tanh", "gelu")


@dataclasses.dataclass(frozen=True)
class Entry:
    """How llama.cpp runs one model type of `transformers`.

    Attributes:
      arch: its architecture there.
      takes: the optional `model.*` keys that it can follow, beside `_USUAL`. A model that changes
        any other is refused.
      settings: gives the settings that only it has, and refuses values that it can't follow.
      edits: gives the tensors that it lays out in its own way.
      activations: those that it computes.
      needs_head: whether a tied head must be written again.
      divides_frequencies: whether it takes a tensor that scales its rotary frequencies.
      scales_products: whether it takes a scale for each of a layer's matrices, as NVFP4 needs.
    """

    arch: MODEL_ARCH
    takes: tuple[str, ...] = ()
    settings: Callable[[ModelConfig], Settings] = lambda config: {}
    edits: Callable[[ModelConfig], Edits] = edits.none
    activations: tuple[str, ...] = ("silu",)
    needs_head: bool = False
    divides_frequencies: bool = False
    scales_products: bool = False


def entry_of(config: ModelConfig) -> Entry:
    if config.is_encoder:
        raise config.error("family", "is an encoder, and GGUF exports are for decoders")
    if not (entry := ENTRIES.get(configs.architecture_of(config).model_type)):
        raise config.error("family", "has no counterpart in llama.cpp; export a folder")
    return entry


def settings(config: ModelConfig) -> Settings:
    """All that a file says of the model's shape. Refuses a model that llama.cpp would misread."""
    entry = entry_of(config)
    found = {
        "vocab_size": config.vocabulary,
        "context_length": config.max_length,
        "block_count": config.layers,
        "embedding_length": config.width,
        "feed_forward_length": config.mlp_width,
        "head_count": config.heads,
        "head_count_kv": config.key_heads,
        "key_length": config.head_width,
        "value_length": config.head_width,
        "layer_norm_rms_eps": config.epsilon,
        **rotary.settings(config, entry.divides_frequencies),
    }
    if config.experts:
        found["expert_count"] = config.experts
        found["expert_used_count"] = config.active_experts
        found["expert_feed_forward_length"] = config.routed_width
    if config.activation_name not in entry.activations:
        raise _refusal(config, "activation", f"always has {entry.activations[0]}")
    for key in options.changed(config):
        if key not in (*_USUAL, *entry.takes):
            raise _refusal(config, key, "has no such setting")
    return found | entry.settings(config)


def _refusal(config: ModelConfig, key: str, reason: str) -> UserError:
    problem = f"can't be exported to GGUF, since llama.cpp's {config.family} {reason}"
    return config.error(key, f"{problem}; export a folder")


def _gpt2(config: ModelConfig) -> Settings:
    return {"layer_norm_rms_eps": None, "layer_norm_eps": config.epsilon}


def _neox(config: ModelConfig) -> Settings:
    return {**_gpt2(config), "parallel_residual": config.parallel_residual}


def _no_window(config: ModelConfig) -> Settings:
    if any(config.local_layers) and config.window < config.max_length:
        raise _refusal(config, "window", "has no window")
    return {}


def _granite(config: ModelConfig) -> Settings:
    return {
        "attention_scale": config.score_scale,
        "embedding_scale": config.embedding_multiplier,
        "residual_scale": config.residual_multiplier,
        "logit_scale": config.logits_scaling,
    }


def _require_both_kinds(config: ModelConfig, is_other: Sequence[bool]) -> None:
    if len(set(is_other)) == 1:
        key = "window" if "window" in config.traits.options and not config.window else "layers"
        raise _refusal(config, key, f"needs layers of both kinds, in the pattern {config.pattern}")


def _period(config: ModelConfig, is_other: Sequence[bool]) -> int:
    """The n for which each nth layer is global, and all the rest are of the other kind."""
    _require_both_kinds(config, is_other)
    period = is_other.index(False) + 1
    if list(is_other) != [number % period > 0 for number in range(1, config.layers + 1)]:
        raise _refusal(config, "layer_pattern", "has one global layer at the end of each period")
    return period


def _windows(config: ModelConfig) -> Settings:
    period = _period(config, config.local_layers)
    return {"sliding_window": config.window, "sliding_window_pattern": period}


def _gemma3(config: ModelConfig) -> Settings:
    # llama.cpp takes a model of 62 layers for Gemma 3 27B, which scales its scores in its own way.
    scalar = config.width // config.heads if config.layers == 62 else config.head_width
    if config.query_divisor != scalar:
        raise _refusal(config, "query_scalar", f"has {scalar} for this shape")
    if not any(config.local_layers):
        return {}
    return {**_windows(config), "rope_freq_base_swa": config.local_base}


def _gemma4(config: ModelConfig) -> Settings:
    is_local, owners = config.local_layers, config.layers - config.kv_shared_layers
    _require_both_kinds(config, is_local)
    if config.kv_shared_layers and is_local[:owners][-2:] != (True, False):
        reason = "shares from the last two layers before those, a local and then a global one"
        raise _refusal(config, "kv_shared_layers", reason)
    if config.rotary_scaling == "yarn":
        raise _refusal(config, "rotary_scaling", "would enlarge the local layers' scores too")
    if config.rotary_width != config.head_width:
        raise _refusal(config, "rotary_fraction", "rotates a whole head")
    global_width = config.global_head_dim or config.head_width
    global_heads = config.global_kv_heads or config.key_heads
    shared_mlp = 2 * config.mlp_width if config.double_wide_mlp else config.mlp_width
    sizes = ("key_length", "value_length", "rope_dimension_count")
    return {
        **dict.fromkeys(sizes, global_width),
        **{f"{size}_swa": config.head_width for size in sizes},
        "sliding_window": config.window,
        "sliding_window_pattern": list(is_local),
        "rope_freq_base_swa": config.local_base,
        "head_count_kv": [config.key_heads if local else global_heads for local in is_local],
        "feed_forward_length": [config.mlp_width] * owners + [shared_mlp] * config.kv_shared_layers,
        "shared_kv_layers": config.kv_shared_layers,
        "embedding_length_per_layer_input": config.per_layer_width,
        "final_logit_softcapping": config.logit_softcap,
    }


def _qwen3_5(config: ModelConfig) -> Settings:
    (key_heads, key_width), _, (heads, width) = options.linear_shapes(config)
    if key_width != width:
        raise _refusal(config, "linear_value_dim", f"has values as wide as its keys, {key_width}")
    # The frequencies go to an image's three axes in turn. For text, those axes are all alike.
    sections = [math.ceil((config.rotary_width // 2 - axis) / 3) for axis in range(3)]
    return {
        "rope_dimension_sections": [*sections, 0],
        "full_attention_interval": _period(config, config.linear_layers),
        "ssm_conv_kernel": config.linear_taps,
        "ssm_state_size": key_width,
        "ssm_group_count": key_heads,
        "ssm_time_step_rank": heads,
        "ssm_inner_size": heads * width,
        "expert_shared_feed_forward_length": config.shared_expert_width or None,
    }


_LLAMA = Entry(
    MODEL_ARCH.LLAMA,
    (*options.SCALING, "window"),
    _no_window,
    edits.llama,
    divides_frequencies=True,
    scales_products=True,
)
_GRANITE = Entry(
    MODEL_ARCH.GRANITE,
    (*options.SCALING, *options.MULTIPLIERS, *_EXPERTS),
    _granite,
    edits.llama,
    divides_frequencies=True,
)
_QWEN3_5 = Entry(
    MODEL_ARCH.QWEN35,
    ("rotary_fraction", "layer_pattern", "shared_expert_width", *options.LINEAR, *_EXPERTS),
    _qwen3_5,
    edits.qwen3_5,
    scales_products=True,
)
# The keys are the model types of `transformers`.
ENTRIES = {
    "gpt2": Entry(MODEL_ARCH.GPT2, (), _gpt2, activations=_GELU),
    "gpt_neox": Entry(
        MODEL_ARCH.GPTNEOX,
        ("parallel_residual", "rotary_fraction"),
        _neox,
        edits.neox,
        _GELU,
        needs_head=True,
    ),
    "llama": _LLAMA,
    "mistral": _LLAMA,
    "qwen2": Entry(MODEL_ARCH.QWEN2, options.WINDOWS, _no_window),
    "qwen3": Entry(MODEL_ARCH.QWEN3, options.WINDOWS, _no_window, scales_products=True),
    "qwen3_moe": Entry(
        MODEL_ARCH.QWEN3MOE, ("window", *_EXPERTS), _no_window, scales_products=True
    ),
    "qwen3_5_text": _QWEN3_5,
    "qwen3_5_moe_text": dataclasses.replace(_QWEN3_5, arch=MODEL_ARCH.QWEN35MOE),
    "granite": _GRANITE,
    "granitemoe": dataclasses.replace(_GRANITE, arch=MODEL_ARCH.GRANITE_MOE),
    "gemma3_text": Entry(
        MODEL_ARCH.GEMMA3,
        (*options.WINDOWS, "local_rotary_base", "query_scalar"),
        _gemma3,
        edits.gemma3,
        _GELU,
    ),
    "gemma4_text": Entry(
        MODEL_ARCH.GEMMA4,
        (*options.WINDOWS, *options.ROTARY, *options.UNLIKE_LAYERS, "logit_softcap", *_EXPERTS),
        _gemma4,
        edits.gemma4,
        _GELU,
        divides_frequencies=True,
    ),
    # llama.cpp ignores `yarn_truncate`. The published models have it off, so `write` only warns.
    "gpt_oss": Entry(
        MODEL_ARCH.GPT_OSS,
        (*options.WINDOWS, "yarn_truncate", *_EXPERTS),
        _windows,
        edits.gpt_oss,
        needs_head=True,
    ),
}
