"""LLaMA 1 to 3: RMSNorm, SwiGLU, rotary positions, grouped queries and no biases."""

from collections.abc import Mapping
from typing import Any

from flax import nnx

from zoo.models import layers, options
from zoo.models.config import ModelConfig
from zoo.models.decoder import Decoder, Parts
from zoo.models.family import Architecture, Family, unsupported


class LLaMA(Decoder):
    """A `Decoder` with RMSNorm, a gated MLP and no biases."""

    def __init__(self, config: ModelConfig, rngs: nnx.Rngs) -> None:
        parts = Parts(layers.rms_norm, layers.GatedMLP, attention_bias=False)
        super().__init__(config, parts, rngs)


def check_heads(theirs: Mapping[str, Any]) -> dict[str, Any]:
    """`transformers` has this rule for some models, even where `head_dim` makes it needless."""
    width, heads = theirs.get("hidden_size"), theirs.get("num_attention_heads")
    if width and heads and width % heads:
        raise unsupported("hidden_size", width, f"a multiple of num_attention_heads={heads}")
    return {}


LLAMA = Architecture(
    model_type="llama",
    positions="rotary",
    classes=("LlamaForCausalLM", "LLaMAForCausalLM"),
    keys={
        "kv_heads": ("num_key_value_heads", 0),
        "head_dim": ("head_dim", 0),
        "max_length": ("max_position_embeddings", 2048),
        "activation": ("hidden_act", "silu"),
        "norm_eps": ("rms_norm_eps", 1e-6),
        "tied_head": ("tie_word_embeddings", False),
    },
    fixed={"attention_bias": (False, False), "mlp_bias": (False, False)},
    dropouts={"attention_dropout": "attention_dropout"},
    prefix="model",
    modules={
        "embed": "~embed_tokens",
        "blocks/attention_norm": "~layers.#.input_layernorm",
        "blocks/attention/query": "~layers.#.self_attn.q_proj",
        "blocks/attention/key": "~layers.#.self_attn.k_proj",
        "blocks/attention/value": "~layers.#.self_attn.v_proj",
        "blocks/attention/out": "~layers.#.self_attn.o_proj",
        "blocks/mlp_norm": "~layers.#.post_attention_layernorm",
        "blocks/mlp/gate": "~layers.#.mlp.gate_proj",
        "blocks/mlp/up": "~layers.#.mlp.up_proj",
        "blocks/mlp/down": "~layers.#.mlp.down_proj",
        "final_norm": "~norm",
        "head/dense": "lm_head",
    },
    read=check_heads,
)
FAMILY = Family(
    name="llama",
    model=LLaMA,
    activation="silu",
    norm_eps=1e-6,
    architectures=(LLAMA,),
    positions=("rotary",),
    gated_mlp=True,
    grouped_queries=True,
    options=("head_dim", *options.SCALING),
)
FAMILIES = [FAMILY]
