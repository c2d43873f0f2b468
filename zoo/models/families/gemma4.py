"""Gemma 4's text models. Their local and global layers differ in shape, and so are stacks apart.

The small ones have per-layer embeddings, and their last layers share earlier keys and values.
26B-A4B has experts beside each dense MLP. The towers for images and sound are left behind.
"""

import dataclasses
import re
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from zoo.models import layer_types, layers, multimodal, options
from zoo.models.config import ModelConfig
from zoo.models.decoder import Block, Decoder, Parts
from zoo.models.families import gemma3, llama
from zoo.models.family import Architecture, fused_experts, separate_experts, unsupported
from zoo.models.layer_types import GLOBAL, LOCAL
from zoo.models.layers.attention import Context
from zoo.models.layers.normed_attention import NormedAttention, SharingAttention
from zoo.models.layers.per_layer import PerLayerEmbedding, PerLayerInputs


class Router(nnx.Module):
    """A router with a norm of its own, and a learned factor for each expert's weight."""

    def __init__(self, config: ModelConfig, rngs: nnx.Rngs) -> None:
        self.config = config
        self.norm, self.dense = layers.rms_norm(config, rngs), layers.router(config, rngs)
        self.scale = nnx.Param(jnp.ones(config.experts), **layers.axes("choices"))

    def __call__(self, x: jax.Array, is_token: jax.Array) -> tuple[layers.Routing, layers.Load]:
        logits = self.dense(self.norm(x) * self.config.width**-0.5)
        routes, load = layers.route(self.config, logits, is_token)
        return routes.scaled_by(self.scale[...]), load


class DenseAndRouted(layers.GatedMLP):
    """The dense MLP, and beside it the parts of the routed one. The block puts them together."""

    def __init__(self, config: ModelConfig, rngs: nnx.Rngs, *, out_std: float) -> None:
        super().__init__(config, rngs, out_std=out_std)
        self.router = Router(config, rngs)
        self.experts = layers.Experts(config, rngs, out_std=out_std)


class Gemma4Block(Block):
    def __init__(self, config: ModelConfig, parts: Parts, rngs: nnx.Rngs) -> None:
        super().__init__(config, parts, rngs)
        self.per_layer = PerLayerEmbedding(config, rngs) if config.per_layer_width else None
        if config.experts:
            self.post_dense_norm = layers.rms_norm(config, rngs)
            self.routed_norm = layers.rms_norm(config, rngs)
            self.post_routed_norm = layers.rms_norm(config, rngs)
        # This is a constant, but only parameters are loaded and exported. It gets no gradient, and
        # as a vector named `scale` it is spared weight decay, dither and quantization.
        self.scale = nnx.Param(jnp.ones(1), **layers.axes("scalar"))

    def __call__(
        self, x: jax.Array, key: jax.Array | None, context: Context, cache: Any
    ) -> tuple[jax.Array, Any, layers.Load | None]:
        x, cache, load = super().__call__(x, key, context, cache)
        if self.per_layer is not None:
            x = layers.stream(x)
            x += self.per_layer(x, context.tokens, context.layer_input)
        return x * jax.lax.stop_gradient(self.scale[...]), cache, load

    def _feed(self, x: jax.Array, context: Context) -> tuple[jax.Array, layers.Load | None]:
        dense, _ = super()._feed(x, context)
        if not isinstance(self.mlp, DenseAndRouted):
            return dense, None
        routes, load = self.mlp.router(x, context.is_token)
        routed = layers.stream(self.mlp.experts(self.routed_norm(x), routes))
        return self.post_dense_norm(layers.stream(dense)) + self.post_routed_norm(routed), load


class Gemma4(Decoder):
    def __init__(self, config: ModelConfig, rngs: nnx.Rngs) -> None:
        marks = [(local, _shares(config, n)) for n, local in enumerate(config.local_layers)]
        kinds = {mark: _parts(config, *mark) for mark in set(marks)}
        super().__init__(config, [kinds[mark] for mark in marks], rngs)
        self.per_layer = PerLayerInputs(config, rngs) if config.per_layer_width else None

    def source_of(self, layer: int) -> int | None:
        if not _shares(self.config, layer):
            return None
        kinds = self.config.local_layers
        owners = range(self.config.layers - self.config.kv_shared_layers)
        return max(owner for owner in owners if kinds[owner] == kinds[layer])

    def _embedded(self, tokens: jax.Array, context: Context) -> tuple[jax.Array, Context]:
        x, context = super()._embedded(tokens, context)
        if self.per_layer is None:
            return x, context
        return x, context._replace(tokens=tokens, layer_input=self.per_layer(layers.stream(x)))


def _shares(config: ModelConfig, layer: int) -> bool:
    return layer >= config.layers - config.kv_shared_layers


def _parts(config: ModelConfig, is_local: bool, shares: bool) -> Parts:
    own: dict[str, Any] = {"layer_pattern": "L", "keys_as_values": False}
    if not is_local:
        own = {"layer_pattern": "G", **_global_shape(config)}
    if shares and config.double_wide_mlp:
        own["mlp_width"] = 2 * config.mlp_width
        own["expert_width"] = config.routed_width if config.experts else 0
    return Parts(
        layers.rms_norm,
        DenseAndRouted if config.experts else layers.GatedMLP,
        attention_bias=False,
        post_norms=True,
        embedding_scale=config.width**0.5,
        mixer=SharingAttention if shares else NormedAttention,
        block=Gemma4Block,
        config=dataclasses.replace(config, **own),
    )


def _global_shape(config: ModelConfig) -> dict[str, int]:
    return {
        "head_dim": config.global_head_dim or config.head_width,
        "kv_heads": config.global_kv_heads or config.key_heads,
    }


_ROTARY = {
    LOCAL: {"rope_type": "default", "rope_theta": 1e4},
    GLOBAL: {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6},
}
_NO_EXPERTS = dict.fromkeys(["num_experts", "top_k_experts", "moe_intermediate_size"])
_TOWERS = ("vision_tower", "audio_tower", "embed_vision", "embed_audio", "vision_embedder")
_KEYS_AND_VALUES = re.compile(r"model\.layers\.(\d+)\.self_attn\.[kv]_(proj|norm)\.weight")


def _read(theirs: Mapping[str, Any]) -> dict[str, Any]:
    theirs = {**dict(GEMMA4.keys.values()), **theirs}
    if theirs.get("use_bidirectional_attention") not in (None, "vision"):
        key = "use_bidirectional_attention"
        raise unsupported(key, theirs[key], "a model whose attention to text is causal")
    size = theirs.get("vocab_size_per_layer_input", 262_144)
    if theirs["hidden_size_per_layer_input"] and size != theirs["vocab_size"]:
        raise unsupported("vocab_size_per_layer_input", size, f"vocab_size={theirs['vocab_size']}")
    # `transformers` makes the last layer global, whatever the config says.
    types = [*layer_types.listed(theirs, lambda layer: (layer + 1) % 6)[:-1], GLOBAL]
    return {
        "layer_types": types,
        "rope_parameters": theirs.get("rope_scaling") or theirs.get("rope_parameters") or _ROTARY,
        "rope_scaling": None,
        "use_double_wide_mlp": bool(
            theirs["use_double_wide_mlp"] and theirs["num_kv_shared_layers"]
        ),
        **_read_global_shape(theirs, types),
        **({} if theirs.get("enable_moe_block") else _NO_EXPERTS),
    }


def _read_global_shape(theirs: Mapping[str, Any], types: list[str]) -> dict[str, Any]:
    """The keys for global layers, from either form of config. They are 0 where all layers agree."""
    usual = {key: theirs[key] for key in ("head_dim", "num_key_value_heads")}
    own = {"head_dim": theirs["global_head_dim"]}
    if theirs["attention_k_eq_v"] and theirs["num_global_key_value_heads"]:
        own["num_key_value_heads"] = theirs["num_global_key_value_heads"]
    if "per_layer_config" in theirs:
        listed = {int(layer): its for layer, its in (theirs["per_layer_config"] or {}).items()}
        own = listed.get(len(types) - 1, {})
        wanted = {LOCAL: usual, GLOBAL: {key: own.get(key, usual[key]) for key in usual}}
        if any(usual | listed.get(n, {}) != wanted[kind] for n, kind in enumerate(types)):
            instead = f"one head_dim and num_key_value_heads for all {GLOBAL} layers, and no more"
            raise unsupported("per_layer_config", theirs["per_layer_config"], instead)
    own = {key: value for key, value in own.items() if value != usual[key]}
    return {
        "global_head_dim": own.get("head_dim", 0),
        "num_global_key_value_heads": own.get("num_key_value_heads", 0),
        "per_layer_config": None,
    }


def _read_unified(theirs: Mapping[str, Any]) -> dict[str, Any]:
    """The unified models have neither per-layer embeddings nor experts."""
    lacking = {"hidden_size_per_layer_input": 0, "enable_moe_block": False}
    return lacking | _read({**theirs, **lacking})


def _write(config: ModelConfig) -> dict[str, Any]:
    types, shape = layer_types.for_config(config), _global_shape(config)
    if types[-1] != GLOBAL:
        raise config.error("layers", "must end on a global layer, for transformers to read it")
    found = {
        **layer_types.window_keys(config),
        "final_logit_softcapping": config.logit_softcap or None,
        "vocab_size_per_layer_input": config.vocabulary,
        "global_head_dim": shape["head_dim"],
        "num_global_key_value_heads": shape["kv_heads"],
        "enable_moe_block": bool(config.experts),
        **({} if config.experts else _NO_EXPERTS),
    }
    if shape["kv_heads"] != config.key_heads and not config.keys_as_values:
        # More programs read the keys above, but those can't say this.
        own = {"head_dim": shape["head_dim"], "num_key_value_heads": shape["kv_heads"]}
        found["per_layer_config"] = {str(n): own for n, kind in enumerate(types) if kind == GLOBAL}
    return found


def _is_unused(config: ModelConfig, name: str) -> bool:
    """The published files have projections for keys and values even in layers that share them."""
    found = _KEYS_AND_VALUES.fullmatch(name)
    return found is not None and int(found[1]) < config.layers and _shares(config, int(found[1]))


GEMMA4: Architecture = dataclasses.replace(
    gemma3.GEMMA3,
    model_type="gemma4_text",
    classes=("Gemma4ForCausalLM",),
    keys={
        "heads": ("num_attention_heads", 8),
        "vocabulary": ("vocab_size", 262_144),
        "kv_heads": ("num_key_value_heads", 4),
        "head_dim": ("head_dim", 256),
        "max_length": ("max_position_embeddings", 131_072),
        "activation": ("hidden_activation", "gelu_pytorch_tanh"),
        "norm_eps": ("rms_norm_eps", 1e-6),
        "window": ("sliding_window", 512),
        "rotary_base": ("rope_theta", 1e6),
        "local_rotary_base": ("rope_local_base_freq", 1e4),
        "logit_softcap": ("final_logit_softcapping", 0.0),
        "global_head_dim": ("global_head_dim", 512),
        "global_kv_heads": ("num_global_key_value_heads", 0),
        "keys_as_values": ("attention_k_eq_v", False),
        "kv_shared_layers": ("num_kv_shared_layers", 0),
        "double_wide_mlp": ("use_double_wide_mlp", False),
        "per_layer_width": ("hidden_size_per_layer_input", 256),
        "experts": ("num_experts", 0),
        "active_experts": ("top_k_experts", ModelConfig.active_experts),
        "expert_width": ("moe_intermediate_size", 0),
    },
    fixed={"attention_bias": (False, False)},
    modules={
        **gemma3.GEMMA3.modules,
        "blocks/scale": "~layers.#.layer_scalar",
        "per_layer/projection": "~per_layer_model_projection",
        "per_layer/norm": "~per_layer_projection_norm",
        "blocks/per_layer/embed": "~embed_tokens_per_layer",
        "blocks/per_layer/input_gate": "~layers.#.per_layer_input_gate",
        "blocks/per_layer/projection": "~layers.#.per_layer_projection",
        "blocks/per_layer/norm": "~layers.#.post_per_layer_input_norm",
        "blocks/mlp/router/norm/scale": "~layers.#.router.scale",
        "blocks/mlp/router/dense": "~layers.#.router.proj",
        "blocks/mlp/router/scale": "~layers.#.router.per_expert_scale",
        "blocks/post_dense_norm": "~layers.#.post_feedforward_layernorm_1",
        "blocks/routed_norm": "~layers.#.pre_feedforward_layernorm_2",
        "blocks/post_routed_norm": "~layers.#.post_feedforward_layernorm_2",
    },
    forms=(fused_experts("~layers.#.experts"), separate_experts("~layers.#.experts")),
    merges_experts=False,
    read=_read,
    write=_write,
    rope_parameters=True,
    rename=multimodal.without(*_TOWERS),
    unused=_is_unused,
)
_UNIFIED = dataclasses.replace(
    GEMMA4,
    model_type="gemma4_unified_text",
    classes=("Gemma4UnifiedForCausalLM",),
    keys={
        **GEMMA4.keys,
        "max_length": ("max_position_embeddings", 262_144),
        "window": ("sliding_window", 1024),
    },
    read=_read_unified,
)
FAMILIES = [
    dataclasses.replace(
        llama.FAMILY,
        name="gemma4",
        model=Gemma4,
        activation="gelu_tanh",
        architectures=(  # An export has the first.
            GEMMA4,
            multimodal.around(GEMMA4, loads_whole=True),
            _UNIFIED,
            multimodal.around(_UNIFIED, loads_whole=True),
        ),
        options=(
            *llama.FAMILY.options,
            *options.WINDOWS,
            *options.UNLIKE_LAYERS,
            *("local_rotary_base", "rotary_fraction", "logit_softcap"),
            *("experts", "active_experts", "expert_width"),
        ),
        layer_pattern="LLLLLG",
    )
]
