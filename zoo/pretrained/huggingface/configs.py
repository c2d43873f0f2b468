"""Between a `ModelConfig` and the `config.json` of `transformers`."""

from collections.abc import Mapping
from typing import Any

from zoo.errors import UserError
from zoo.models import ModelConfig
from zoo.models.family import FAMILIES, USUAL_KEYS, Architecture

# Options of any architecture that change what it computes, unless they are empty or false.
_UNSUPPORTED = (
    "add_cross_attention auto_map pruned_heads quantization_config rope_interleaved rope_scaling "
    "sliding_window"
).split()
_ACTIVATIONS = {
    **dict.fromkeys(["gelu_pytorch_tanh", "gelu_fast", "gelu_new"], "gelu_tanh"),
    **dict.fromkeys(["swish", "silu"], "silu"),
    "gelu": "gelu",
    "relu": "relu",
}


def architecture_of(config: ModelConfig) -> Architecture:
    for architecture in config.traits.architectures:
        if architecture.positions == config.positions:
            return architecture
    others = [f"model.positions={other.positions}" for other in config.traits.architectures]
    raise UserError(
        f"transformers has no {config.family} with model.positions={config.positions}; "
        f"train with {' or '.join(others) or 'another family'}"
    )


def read(theirs: Mapping[str, Any]) -> ModelConfig:
    """The `ModelConfig` for a `config.json`. Refuses any option that our models don't implement."""
    kind = theirs.get("model_type")
    known = {a.model_type: (f.name, a) for f in FAMILIES.values() for a in f.architectures}
    if not isinstance(kind, str) or kind not in known:
        raise _unsupported("model_type", kind, ", ".join(known))
    family, architecture = known[kind]
    readers = [f.name for f in FAMILIES.values() for a in f.architectures if a.model_type == kind]
    if len(readers) > 1:
        raise UserError(f"{' and '.join(readers)} both claim model_type={kind!r}; change one")
    keys = {**USUAL_KEYS, **architecture.keys}
    classes = theirs.get("architectures") or []
    for name in classes:
        if name not in architecture.classes:
            raise _unsupported("architectures", name, ", ".join(architecture.classes))
    theirs = _with_flat_rotary(theirs)
    for key in _UNSUPPORTED:
        if theirs.get(key) and key not in {*architecture.fixed, *dict(keys.values())}:
            raise _unsupported(key, theirs[key], "a model without it")
    for key, (ours, default) in architecture.fixed.items():
        if theirs.get(key, default) != ours:
            raise _unsupported(key, theirs.get(key, default), f"a model with {ours!r}")

    fields: dict[str, Any] = {"family": family, "positions": architecture.positions}
    for field, (key, default) in keys.items():
        fields[field] = default if theirs.get(key) is None else theirs[key]
        if fields[field] is None:
            raise UserError(f"config.json has no {key}; add it")
    if fields["activation"] not in _ACTIVATIONS:
        raise _unsupported(keys["activation"][0], fields["activation"], ", ".join(_ACTIVATIONS))
    fields["activation"] = _ACTIVATIONS[fields["activation"]]
    if architecture.positions == "rotary":
        bases = ("rope_theta", architecture.rotary_key, "rotary_emb_base")
        fields["rotary_base"] = next(filter(None, map(theirs.get, bases)), 10_000)
    if FAMILIES[family].skips_padding:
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
    architecture = architecture_of(config)
    values = {
        **vars(config),
        "kv_heads": config.key_heads,
        "max_length": config.first_position + config.max_length,
        "activation": {ours: name for name, ours in _ACTIVATIONS.items()}[config.activation_name],
        "norm_eps": config.epsilon,
        "segments": config.segment_count,
    }
    name = architecture.classes[0]
    theirs = {
        "model_type": architecture.model_type,
        **{key: values[field] for field, (key, _) in {**USUAL_KEYS, **architecture.keys}.items()},
        **{key: ours for key, (ours, _) in architecture.fixed.items()},
        **{key: values[field] for key, field in architecture.dropouts.items()},
    }
    if config.positions == "rotary":
        theirs[architecture.rotary_key] = config.rotary_base
    if config.predicts_next_sentence:
        name = name.replace("MaskedLM", "PreTraining")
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
