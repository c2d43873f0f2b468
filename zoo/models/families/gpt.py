"""GPT: LayerNorm, biases and a plain MLP. With learned positions and a tied head it is GPT-2.

With rotary positions it is GPT-NeoX. Pythia has a parallel residual, and rotates a quarter.
"""

from collections.abc import Mapping
from typing import Any

from flax import nnx

from zoo.models import layers, options
from zoo.models.config import ModelConfig
from zoo.models.decoder import Decoder, Parts
from zoo.models.family import QKV, Architecture, Family, Stored, unsupported


class GPT(Decoder):
    """A `Decoder` with LayerNorm, biases and a plain MLP, as in GPT-2 and GPT-NeoX."""

    def __init__(self, config: ModelConfig, rngs: nnx.Rngs) -> None:
        super().__init__(config, Parts(layers.layer_norm, layers.MLP, attention_bias=True), rngs)


def _read_gpt2(theirs: Mapping[str, Any]) -> dict[str, Any]:
    """The usual names of its sizes are aliases, which override its own."""
    aliases = {
        "hidden_size": "n_embd",
        "max_position_embeddings": "n_positions",
        "num_attention_heads": "n_head",
        "num_hidden_layers": "n_layer",
    }
    return {key: theirs[alias] for alias, key in aliases.items() if alias in theirs}


def _read_neox(theirs: Mapping[str, Any]) -> dict[str, Any]:
    """Version 4 of `transformers` prefers these aliases and version 5 ignores them."""
    nested = theirs.get("rope_scaling") or theirs.get("rope_parameters") or {}
    aliases = {"rope_theta": "rotary_base", "partial_rotary_factor": "rotary_fraction"}
    for alias, field in aliases.items():
        key, default = NEOX.keys[field]
        value = nested.get(alias, theirs.get(key, default))
        if theirs.get(alias, value) != value:
            raise unsupported(alias, theirs[alias], f"{key} alone, which is now {value}")
    return {}


GPT2 = Architecture(
    model_type="gpt2",
    positions="learned",
    classes=("GPT2LMHeadModel", "GPT2Model"),
    keys={
        "layers": ("n_layer", 12),
        "width": ("n_embd", 768),
        "heads": ("n_head", 12),
        "mlp_width": ("n_inner", 0),
        "max_length": ("n_positions", 1024),
        "activation": ("activation_function", "gelu_new"),
        "norm_eps": ("layer_norm_epsilon", 1e-5),
    },
    fixed={"scale_attn_weights": (True, True), "scale_attn_by_inverse_layer_idx": (False, False)},
    dropouts={"resid_pdrop": "dropout", "embd_pdrop": "dropout", "attn_pdrop": "attention_dropout"},
    prefix="transformer",
    modules={
        "embed": "~wte",
        "position_embed": "~wpe",
        "blocks/attention_norm": "~h.#.ln_1",
        QKV: "~h.#.attn.c_attn",
        "blocks/attention/out": "~h.#.attn.c_proj",
        "blocks/mlp_norm": "~h.#.ln_2",
        "blocks/mlp/up": "~h.#.mlp.c_fc",
        "blocks/mlp/down": "~h.#.mlp.c_proj",
        "final_norm": "~ln_f",
        "head/dense": "lm_head",
    },
    transposed=False,
    read=_read_gpt2,
)
NEOX: Architecture = Architecture(
    model_type="gpt_neox",
    positions="rotary",
    classes=("GPTNeoXForCausalLM",),
    keys={
        "norm_eps": ("layer_norm_eps", 1e-5),
        "tied_head": ("tie_word_embeddings", False),
        "parallel_residual": ("use_parallel_residual", True),
        "rotary_base": ("rotary_emb_base", 10_000.0),
        "rotary_fraction": ("rotary_pct", 0.25),
    },
    fixed={"attention_bias": (True, True)},
    dropouts={"hidden_dropout": "dropout", "attention_dropout": "attention_dropout"},
    prefix="gpt_neox",
    modules={
        "embed": "~embed_in",
        "blocks/attention_norm": "~layers.#.input_layernorm",
        QKV: Stored("~layers.#.attention.query_key_value", interleaved="heads"),
        "blocks/attention/out": "~layers.#.attention.dense",
        "blocks/mlp_norm": "~layers.#.post_attention_layernorm",
        "blocks/mlp/up": "~layers.#.mlp.dense_h_to_4h",
        "blocks/mlp/down": "~layers.#.mlp.dense_4h_to_h",
        "final_norm": "~final_layer_norm",
        "head/dense": "embed_out",
    },
    aliases={"lm_head": "embed_out"},
    read=_read_neox,
)
FAMILIES = [
    Family(
        name="gpt",
        model=GPT,
        activation="gelu_tanh",
        norm_eps=1e-5,
        architectures=(GPT2, NEOX),
        options=("parallel_residual", "rotary_fraction", *options.SCALING),
    )
]
