"""The rotary settings of a `config.json`. Version 4 of `transformers` has most at the top, and
version 5 nests them in `rope_parameters`. Both read version 4's form, so exports have that.
"""

from collections.abc import Mapping
from typing import Any

from zoo.errors import UserError
from zoo.models import ModelConfig
from zoo.models.family import unsupported
from zoo.models.layer_types import GLOBAL, LOCAL

# For each kind of scaling, our fields and its keys.
_SCALING = {
    "default": {},
    "linear": {"rotary_factor": "factor"},
    "llama3": {
        "rotary_factor": "factor",
        "rotary_low_turns": "low_freq_factor",
        "rotary_high_turns": "high_freq_factor",
        "rotary_original_length": "original_max_position_embeddings",
    },
}
_ORIGINAL = "original_max_position_embeddings"


def read(theirs: Mapping[str, Any], fields: Mapping[str, Any], scales: bool) -> dict[str, Any]:
    """Our rotary fields, given the `fields` read from the top level. What is nested overrides them.

    `scales` says whether the family takes `model.rotary_scaling`.
    """
    nested, scaling = theirs.get("rope_parameters") or {}, theirs.get("rope_scaling") or {}
    found = {}
    if "local_rotary_base" in fields:
        if not set(nested) <= {LOCAL, GLOBAL}:
            raise unsupported("rope_parameters", nested, f"one entry for {LOCAL} and {GLOBAL} each")
        local = nested.get(LOCAL) or {}
        _kind(local, ["default"])
        _require_whole_heads(local.get("partial_rotary_factor"))
        found["local_rotary_base"] = local.get("rope_theta", fields["local_rotary_base"])
        rope = {**(nested.get(GLOBAL) or {"rope_type": "default"}), **scaling}
    else:
        rope = dict(scaling or nested)
        if _ORIGINAL in theirs:
            rope[_ORIGINAL] = theirs[_ORIGINAL]
    rope.setdefault(_ORIGINAL, fields["max_length"])

    kind = _kind(rope, list(_SCALING) if scales else ["default"])
    found["rotary_scaling"] = "none" if kind == "default" else kind
    for field, key in _SCALING[kind].items():
        if rope.get(key) is None:
            raise UserError(f"config.json has rope_type={kind!r} without its {key}; add it")
        found[field] = rope[key]
    found["rotary_base"] = rope.get("rope_theta", fields["rotary_base"])
    if "rotary_fraction" in fields:
        found["rotary_fraction"] = rope.get("partial_rotary_factor", fields["rotary_fraction"])
    else:
        _require_whole_heads(rope.get("partial_rotary_factor", theirs.get("partial_rotary_factor")))
    return found


def write(config: ModelConfig) -> dict[str, Any]:
    """The keys for scaling. The bases and the fraction are among an architecture's `keys`."""
    if config.rotary_scaling == "none":
        return {}
    values = {key: getattr(config, field) for field, key in _SCALING[config.rotary_scaling].items()}
    return {"rope_scaling": {"rope_type": config.rotary_scaling, **values}}


def _kind(rope: Mapping[str, Any], supported: list[str]) -> str:
    for key, value in rope.items():
        if isinstance(value, Mapping):
            raise unsupported(f"rope_parameters.{key}", value, "the same settings for all layers")
    kind: str = rope.get("rope_type", rope.get("type", "default"))
    if rope.get("type", kind) != kind:  # the versions of `transformers` disagree on this
        raise unsupported("rope_scaling.type", rope["type"], "the key rope_type alone")
    if kind not in supported:
        raise unsupported("rope_type", kind, ", ".join(supported))
    return kind


def _require_whole_heads(fraction: Any) -> None:
    if fraction not in (None, 1):
        raise unsupported("partial_rotary_factor", fraction, "1")
