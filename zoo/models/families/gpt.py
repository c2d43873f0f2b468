"""GPT: LayerNorm, biases and a plain MLP. With learned positions and a tied head it is GPT-2."""

from flax import nnx

from zoo.models import layers
from zoo.models.config import ModelConfig
from zoo.models.decoder import Decoder, Parts
from zoo.models.family import QKV, Architecture, Family


class GPT(Decoder):
    """A `Decoder` with LayerNorm, biases and a plain MLP, as in GPT-2 and GPT-NeoX."""

    def __init__(self, config: ModelConfig, rngs: nnx.Rngs) -> None:
        super().__init__(config, Parts(layers.layer_norm, layers.MLP, attention_bias=True), rngs)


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
)
NEOX = Architecture(
    model_type="gpt_neox",
    positions="rotary",
    classes=("GPTNeoXForCausalLM",),
    keys={"norm_eps": ("layer_norm_eps", 1e-5), "tied_head": ("tie_word_embeddings", False)},
    fixed={
        "use_parallel_residual": (False, True),
        "rotary_pct": (1.0, 0.25),
        "attention_bias": (True, True),
    },
    dropouts={"hidden_dropout": "dropout", "attention_dropout": "attention_dropout"},
    prefix="gpt_neox",
    modules={
        "embed": "~embed_in",
        "blocks/attention_norm": "~layers.#.input_layernorm",
        QKV: "~layers.#.attention.query_key_value",
        "blocks/attention/out": "~layers.#.attention.dense",
        "blocks/mlp_norm": "~layers.#.post_attention_layernorm",
        "blocks/mlp/up": "~layers.#.mlp.dense_h_to_4h",
        "blocks/mlp/down": "~layers.#.mlp.dense_4h_to_h",
        "final_norm": "~final_layer_norm",
        "head/dense": "embed_out",
    },
    aliases={"lm_head": "embed_out"},
    rotary_key="rotary_emb_base",
    qkv_by_head=True,
)
FAMILIES = [
    Family(name="gpt", model=GPT, activation="gelu_tanh", norm_eps=1e-5, architectures=(GPT2, NEOX))
]
