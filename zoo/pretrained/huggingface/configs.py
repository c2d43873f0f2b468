"""Between a `ModelConfig` and the `config.json` of `transformers`.

A key that changes what `transformers` computes is read or refused, here or by an `Architecture`.
"""

from collections.abc import Mapping
from typing import Any

from zoo.errors import UserError
from zoo.models import ModelConfig, layer_types, options
from zoo.models.family import FAMILIES, USUAL_KEYS, Architecture, Family, unsupported
from zoo.pretrained.huggingface import rotary

# Options of any architecture that change what it computes, unless they are empty or false.
_UNSUPPORTED = (
    "add_cross_attention attention_chunk_size auto_map is_encoder_decoder kv_sharing_modes "
    "per_layer_config pruned_heads rope_interleaved sliding_window "
    "transformers_weights"
).split()
_ACTIVATIONS = {
    **dict.fromkeys(["gelu_pytorch_tanh", "gelu_fast", "gelu_new"], "gelu_tanh"),
    **dict.fromkeys(["swish", "silu"], "silu"),
    **dict.fromkeys(["gelu_python", "gelu"], "gelu"),
    "relu": "relu",
}
# For these fields, a null in `config.json` means "derive it", as our 0 does. A missing key takes
# the architecture's default, which may be something else.
_DERIVED = ("kv_heads", "head_dim")
_MOST_UNNAMED_LABELS = 10**6
# Our exports begin `transformers_weights` with this if `transformers` must refuse them.
ONLY_VLLM = "Serve it with vLLM"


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
    known = [(f, a) for f in FAMILIES.values() for a in f.architectures]
    readers = [(f, a) for f, a in known if a.model_type == kind]
    if not readers:
        raise unsupported("model_type", kind, ", ".join(a.model_type for _, a in known))
    if len(readers) > 1:
        names = " and ".join(family.name for family, _ in readers)
        raise UserError(f"{names} both claim model_type={kind!r}; change one")
    if str(theirs.get("transformers_weights")).startswith(ONLY_VLLM):
        theirs = {**theirs, "transformers_weights": None}
    return _read(theirs, *readers[0])


def write(config: ModelConfig) -> dict[str, Any]:
    """The `config.json` for `config`. Refuses a model that `transformers` would misread."""
    architecture = architecture_of(config)
    keys = _keys(architecture)
    values = {field: config.resolved(field) for field in keys}
    values["max_length"] += config.first_position
    # The architecture's default spelling is preferred, and then the last that `_ACTIVATIONS` lists.
    spellings = [keys["activation"][1], *reversed(_ACTIVATIONS)]
    values["activation"] = next(x for x in spellings if _ACTIVATIONS.get(x) == values["activation"])
    name = architecture.classes[0]
    theirs = {
        "model_type": architecture.model_type,
        **{key: values[field] for field, (key, _) in keys.items()},
        **{key: ours for key, (ours, _) in architecture.fixed.items()},
        **{key: getattr(config, field) for key, field in architecture.dropouts.items()},
    }
    theirs = rotary.written(config, theirs, architecture.rope_parameters)
    theirs |= architecture.write(config)
    if config.predicts_next_sentence:
        name = name.replace("MaskedLM", "PreTraining")
    if config.labels:
        name = name.replace("MaskedLM", "SequenceClassification")
        theirs["id2label"] = {str(index): label for index, label in enumerate(config.labels)}
        theirs["label2id"] = {label: index for index, label in enumerate(config.labels)}
    theirs = {"architectures": [name], **theirs}

    try:
        again = _read(theirs, config.traits, architecture)
    except UserError as error:
        raise UserError(f"transformers has no such {architecture.model_type}: {error}") from None
    for key in options.changed(config):
        is_kept = again.resolved(key) == config.resolved(key)
        if not is_kept and key not in (*keys, *options.SCALING, "layer_pattern", "mlp_pattern"):
            raise config.error(key, f"can't be exported, since {name} has no such setting")
    return theirs


def _keys(architecture: Architecture) -> dict[str, tuple[str, Any]]:
    base = {"rotary_base": ("rope_theta", 10_000.0)}
    return {
        **USUAL_KEYS,
        **(base if architecture.positions == "rotary" else {}),
        **architecture.keys,
    }


def _read(theirs: Mapping[str, Any], family: Family, architecture: Architecture) -> ModelConfig:
    theirs, keys = {**theirs, **architecture.read(theirs)}, _keys(architecture)
    _refuse_unsupported(theirs, family, architecture)
    fields: dict[str, Any] = {"family": family.name, "positions": architecture.positions}
    for field, (key, default) in keys.items():
        fields[field] = theirs.get(key, default)
        if fields[field] is None:
            fields[field] = 0 if field in _DERIVED else default
        if fields[field] is None:
            raise UserError(f"config.json has no {key}; add it")
    if fields["activation"] not in _ACTIVATIONS:
        raise unsupported(keys["activation"][0], fields["activation"], ", ".join(_ACTIVATIONS))
    fields["activation"] = _ACTIVATIONS[fields["activation"]]
    if fields.get("head_dim", 0) * fields["heads"] == fields["width"]:
        del fields["head_dim"]  # Runs from before this key existed saved none, and must resume.
    if architecture.positions == "rotary":
        fields |= rotary.read(theirs, fields, "rotary_scaling" in family.options)
    fields |= _windows(theirs.get("layer_types") or [], fields.get("window", 0), family)
    fields |= architecture.fields(theirs)
    if family.skips_padding:
        fields["max_length"] -= fields["padding_id"] + 1
    if any(n.endswith("ForSequenceClassification") for n in theirs.get("architectures") or []):
        fields["labels"] = _labels(theirs)
    config = ModelConfig(**fields)
    if theirs.get("head_dim") not in (None, config.head_width):
        raise unsupported("head_dim", theirs["head_dim"], f"a model with {config.head_width}")
    return config.completed(config.vocabulary, config.max_length)


def _refuse_unsupported(theirs: Mapping[str, Any], family: Family, kind: Architecture) -> None:
    for name in theirs.get("architectures") or []:
        if name not in kind.classes:
            raise unsupported("architectures", name, ", ".join(kind.classes))
    for key in _UNSUPPORTED:
        if theirs.get(key) and key not in {*kind.fixed, *dict(kind.keys.values())}:
            raise unsupported(key, theirs[key], "a model without it")
    is_causal = not family.is_encoder
    for key, (ours, default) in {"is_causal": (is_causal, is_causal), **kind.fixed}.items():
        if theirs.get(key, default) != ours:
            raise unsupported(key, theirs.get(key, default), f"a model with {ours!r}")


def _windows(types: list[str], window: int, family: Family) -> dict[str, Any]:
    if "linear_heads" not in family.options:
        if set(types) <= {layer_types.GLOBAL}:
            return {"window": 0}
        if not window:
            instead = f"{layer_types.GLOBAL} where there is no window"
            raise unsupported("layer_types", types, instead)
    pattern = layer_types.pattern(types)
    return {"layer_pattern": "" if pattern == family.layer_pattern else pattern}


def _labels(theirs: Mapping[str, Any]) -> list[str]:
    if theirs.get("problem_type") not in (None, "single_label_classification"):
        raise unsupported("problem_type", theirs["problem_type"], "single_label_classification")
    names = theirs.get("id2label") or {}
    count = theirs.get("num_labels", len(names) or 2)
    if count < 2:
        raise UserError(
            f"num_labels={count} makes a regression head, which isn't supported; "
            "use a classifier of two classes or more, or the encoder that it was made from"
        )
    if count > max(len(names), _MOST_UNNAMED_LABELS):
        raise unsupported("num_labels", count, f"at most {_MOST_UNNAMED_LABELS:,}, or id2label")
    if count != len(names):
        return [f"LABEL_{index}" for index in range(count)]
    return [names[index] for index in sorted(names, key=int)]
