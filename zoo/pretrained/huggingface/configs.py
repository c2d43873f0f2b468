"""Between a `ModelConfig` and the `config.json` of `transformers`."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from zoo.errors import UserError
from zoo.models.config import ModelConfig


class Architecture(NamedTuple):
    family: str
    positions: str
    classes: tuple[str, ...]  # that can be read; the first is the language model
    keys: dict[str, tuple[str, Any]]  # for each of our fields, their key and its default
    fixed: dict[str, tuple[Any, Any]]  # for each option, the one value we have and their default


def _keys(**changes: tuple[str, Any]) -> dict[str, tuple[str, Any]]:
    return {
        "layers": ("num_hidden_layers", None),
        "width": ("hidden_size", None),
        "heads": ("num_attention_heads", None),
        "mlp_width": ("intermediate_size", None),
        "vocabulary": ("vocab_size", None),
        "max_length": ("max_position_embeddings", None),
        "activation": ("hidden_act", "gelu"),
        "norm_eps": ("layer_norm_eps", 1e-12),
        "tied_head": ("tie_word_embeddings", True),
        **changes,
    }


_ENCODER_FIXED = {"position_embedding_type": ("absolute",) * 2, "is_decoder": (False, False)}
ARCHITECTURES = {
    "gpt2": Architecture(
        "gpt",
        "learned",
        ("GPT2LMHeadModel", "GPT2Model"),
        _keys(
            layers=("n_layer", 12),
            width=("n_embd", 768),
            heads=("n_head", 12),
            mlp_width=("n_inner", 0),
            max_length=("n_positions", 1024),
            activation=("activation_function", "gelu_new"),
            norm_eps=("layer_norm_epsilon", 1e-5),
        ),
        {"scale_attn_weights": (True, True), "scale_attn_by_inverse_layer_idx": (False, False)},
    ),
    "gpt_neox": Architecture(
        "gpt",
        "rotary",
        ("GPTNeoXForCausalLM",),
        _keys(norm_eps=("layer_norm_eps", 1e-5), tied_head=("tie_word_embeddings", False)),
        {
            "use_parallel_residual": (False, True),
            "rotary_pct": (1.0, 0.25),
            "attention_bias": (True, True),
        },
    ),
    "llama": Architecture(
        "llama",
        "rotary",
        ("LlamaForCausalLM", "LLaMAForCausalLM"),
        _keys(
            kv_heads=("num_key_value_heads", 0),
            max_length=("max_position_embeddings", 2048),
            activation=("hidden_act", "silu"),
            norm_eps=("rms_norm_eps", 1e-6),
            tied_head=("tie_word_embeddings", False),
        ),
        {"attention_bias": (False, False), "mlp_bias": (False, False)},
    ),
    "bert": Architecture(
        "bert",
        "learned",
        ("BertForMaskedLM", "BertForPreTraining", "BertForSequenceClassification", "BertModel"),
        _keys(segments=("type_vocab_size", 2)),
        _ENCODER_FIXED,
    ),
    "roberta": Architecture(
        "roberta",
        "learned",
        ("RobertaForMaskedLM", "RobertaForSequenceClassification", "RobertaModel"),
        _keys(segments=("type_vocab_size", 2), padding_id=("pad_token_id", 1)),
        _ENCODER_FIXED,
    ),
}
# Options of any architecture that change what it computes, unless they are empty or false.
_OFF = (
    "add_cross_attention auto_map pruned_heads quantization_config rope_interleaved rope_scaling "
    "sliding_window"
).split()
_ACTIVATIONS = {
    **dict.fromkeys(["gelu_pytorch_tanh", "gelu_fast", "gelu_new"], "gelu_tanh"),
    **dict.fromkeys(["swish", "silu"], "silu"),
    "gelu": "gelu",
    "relu": "relu",
}
_DROPOUTS = {  # the keys for `dropout`, and the one for `attention_dropout`
    "gpt2": (["resid_pdrop", "embd_pdrop"], "attn_pdrop"),
    "gpt_neox": (["hidden_dropout"], "attention_dropout"),
    "llama": ([], "attention_dropout"),
    "bert": (["hidden_dropout_prob"], "attention_probs_dropout_prob"),
    "roberta": (["hidden_dropout_prob"], "attention_probs_dropout_prob"),
}


def model_type(config: ModelConfig) -> str:
    for name, architecture in ARCHITECTURES.items():
        if (architecture.family, architecture.positions) == (config.family, config.positions):
            return name
    raise UserError(
        f"transformers has no {config.family} with model.positions={config.positions}; "
        "train with model.positions=learned"
    )


def read(theirs: Mapping[str, Any]) -> ModelConfig:
    """Refuses, by name, whatever our models would compute differently."""
    kind = theirs.get("model_type")
    if not isinstance(kind, str) or kind not in ARCHITECTURES:
        raise _unsupported("model_type", kind, ", ".join(ARCHITECTURES))
    architecture = ARCHITECTURES[kind]
    classes = theirs.get("architectures") or []
    for name in classes:
        if name not in architecture.classes:
            raise _unsupported("architectures", name, ", ".join(architecture.classes))
    theirs = _with_flat_rotary(theirs)
    for key in _OFF:
        if theirs.get(key):
            raise _unsupported(key, theirs[key], "a model without it")
    for key, (ours, default) in architecture.fixed.items():
        if theirs.get(key, default) != ours:
            raise _unsupported(key, theirs.get(key, default), f"a model with {ours!r}")

    fields: dict[str, Any] = {"family": architecture.family, "positions": architecture.positions}
    for field, (key, default) in architecture.keys.items():
        fields[field] = default if theirs.get(key) is None else theirs[key]
        if fields[field] is None:
            raise UserError(f"config.json has no {key}; add it")
    if fields["activation"] not in _ACTIVATIONS:
        key = architecture.keys["activation"][0]
        raise _unsupported(key, fields["activation"], ", ".join(_ACTIVATIONS))
    fields["activation"] = _ACTIVATIONS[fields["activation"]]
    if architecture.positions == "rotary":
        fields["rotary_base"] = theirs.get("rope_theta") or theirs.get("rotary_emb_base") or 10_000
    if kind == "roberta":
        fields["max_length"] -= fields["padding_id"] + 1
    if any(name.endswith("ForSequenceClassification") for name in classes):
        fields["labels"] = _labels(theirs)
    config = ModelConfig(**fields)
    if theirs.get("head_dim") not in (None, config.head_width):
        raise _unsupported("head_dim", theirs["head_dim"], f"a model with {config.head_width}")
    if theirs.get("partial_rotary_factor") not in (None, 1):
        raise _unsupported("partial_rotary_factor", theirs["partial_rotary_factor"], "1")
    return config.completed(config.vocabulary, config.max_length)


def write(config: ModelConfig) -> dict[str, Any]:
    kind = model_type(config)
    architecture = ARCHITECTURES[kind]
    values = {
        **vars(config),
        "kv_heads": config.key_heads,
        "max_length": config.first_position + config.max_length,
        "activation": {ours: name for name, ours in _ACTIVATIONS.items()}[config.activation_name],
        "norm_eps": config.epsilon,
        "segments": config.segment_count,
    }
    name = "BertForPreTraining" if config.predicts_next_sentence else architecture.classes[0]
    hidden, attention = _DROPOUTS[kind]
    theirs = {
        "model_type": kind,
        **{key: values[field] for field, (key, _) in architecture.keys.items()},
        **{key: ours for key, (ours, _) in architecture.fixed.items()},
        **dict.fromkeys(hidden, config.dropout),
        attention: config.attention_dropout,
    }
    if config.positions == "rotary":
        theirs["rope_theta" if kind == "llama" else "rotary_emb_base"] = config.rotary_base
    if config.labels:
        name = name.replace("MaskedLM", "SequenceClassification")
        theirs["id2label"] = {str(index): label for index, label in enumerate(config.labels)}
        theirs["label2id"] = {label: index for index, label in enumerate(config.labels)}
    return {"architectures": [name], **theirs}


def _with_flat_rotary(theirs: Mapping[str, Any]) -> dict[str, Any]:
    """Version 5 of `transformers` nests the rotary options that version 4 has at the top."""
    nested = dict(theirs.get("rope_parameters") or {})
    if (kind := nested.pop("rope_type", "default")) != "default":
        raise _unsupported("rope_type", kind, "a model with 'default'")
    if "partial_rotary_factor" in nested:
        nested["rotary_pct"] = nested["partial_rotary_factor"]
    return {**theirs, **nested}


def _labels(theirs: Mapping[str, Any]) -> list[str]:
    if theirs.get("problem_type") not in (None, "single_label_classification"):
        raise _unsupported("problem_type", theirs["problem_type"], "single_label_classification")
    names = theirs.get("id2label") or {n: f"LABEL_{n}" for n in range(theirs.get("num_labels", 2))}
    return [names[index] for index in sorted(names, key=int)]


def _unsupported(key: str, value: Any, instead: str) -> UserError:
    return UserError(f"{key}={value!r} isn't supported; use {instead}")
