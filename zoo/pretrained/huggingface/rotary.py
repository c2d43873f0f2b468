"""The rotary settings of a `config.json`. Version 4 of `transformers` has most at the top, and
version 5 nests them in `rope_parameters`. Both read version 4's form, so most exports have that.
"""

from collections.abc import Mapping
from typing import Any

from zoo.errors import UserError
from zoo.models import ModelConfig
from zoo.models.family import unsupported
from zoo.models.layer_types import GLOBAL, LOCAL
from zoo.models.layers.rotary import yarn_magnitude

_ORIGINAL = "original_max_position_embeddings"
# For each kind of scaling, our fields and its keys.
_SCALING = {
    "default": {},
    "linear": {"rotary_factor": "factor"},
    "proportional": {"rotary_factor": "factor", "rotary_fraction": "partial_rotary_factor"},
    "llama3": {
        "rotary_factor": "factor",
        "rotary_low_turns": "low_freq_factor",
        "rotary_high_turns": "high_freq_factor",
        "rotary_original_length": _ORIGINAL,
    },
    "yarn": {
        "rotary_factor": "factor",
        "rotary_original_length": _ORIGINAL,
        "yarn_beta_fast": "beta_fast",
        "yarn_beta_slow": "beta_slow",
        "yarn_truncate": "truncate",
        "yarn_attention_factor": "attention_factor",
    },
}
_BASES = ("rope_theta", "rope_local_base_freq")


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
        if not rope.get("truncate", True):  # `transformers` overlooks it in a model of this kind.
            raise unsupported("truncate", rope["truncate"], "true")
    else:
        rope = dict(scaling or nested)
        if _ORIGINAL in theirs:
            rope[_ORIGINAL] = theirs[_ORIGINAL]
    rope.setdefault(_ORIGINAL, fields["max_length"])

    kind = _kind(rope, list(_SCALING) if scales else ["default"])
    found["rotary_scaling"] = "none" if kind == "default" else kind
    fraction = fields.get("rotary_fraction", theirs.get("partial_rotary_factor"))
    fraction = rope.get("partial_rotary_factor", fraction)
    if kind == "yarn":
        rope |= _yarn(rope, fields["max_length"])
    elif kind == "proportional":
        fraction = 1.0 if fraction is None else fraction
        rope = {"factor": 1.0, **rope, "partial_rotary_factor": fraction}
    for field, key in _SCALING[kind].items():
        if rope.get(key) is None:
            raise UserError(f"config.json has rope_type={kind!r} without its {key}; add it")
        found[field] = rope[key]
    found["rotary_base"] = rope.get("rope_theta", fields["rotary_base"])
    if nested.get("rope_theta", found["rotary_base"]) != found["rotary_base"]:
        # `transformers` drops `rope_parameters` for `rope_scaling` in silence, with the base in it.
        instead = f"rope_parameters alone, since this hides its rope_theta={nested['rope_theta']}"
        raise unsupported("rope_scaling", scaling, instead)
    if "rotary_fraction" in fields:
        found["rotary_fraction"] = fraction
    elif kind != "proportional":
        _require_whole_heads(fraction)
    return found


def written(config: ModelConfig, theirs: Mapping[str, Any], nests: bool) -> dict[str, Any]:
    """`theirs`, which has the bases and the fraction, with the scaling too.

    If it `nests`, they are all in `rope_parameters`.
    """
    kind = "default" if config.rotary_scaling == "none" else config.rotary_scaling
    rope = {key: getattr(config, field) for field, key in _SCALING[kind].items()}
    if not rope.get("attention_factor"):
        rope.pop("attention_factor", None)
    rope = {"rope_type": kind, **rope}
    if not nests:
        return {**theirs} if kind == "default" else {**theirs, "rope_scaling": rope}
    rope["rope_theta"] = config.rotary_base
    if "partial_rotary_factor" in theirs:
        rope["partial_rotary_factor"] = config.rotary_fraction
    if "local_rotary_base" in config.traits.options:
        rope = {GLOBAL: rope, LOCAL: {"rope_type": "default", "rope_theta": config.local_base}}
    return {k: v for k, v in theirs.items() if k not in _BASES} | {"rope_parameters": rope}


def _yarn(rope: Mapping[str, Any], length: int) -> dict[str, Any]:
    """YaRN's keys that may be left out, as `transformers` fills them in."""
    factor = length / rope[_ORIGINAL] if rope.get("factor") is None else rope["factor"]
    magnitude = rope.get("attention_factor")
    if magnitude is None and rope.get("mscale") and rope.get("mscale_all_dim"):
        above, below = (yarn_magnitude(factor, rope[key]) for key in ("mscale", "mscale_all_dim"))
        magnitude = above / below
    if magnitude is not None and magnitude <= 0:
        raise unsupported("attention_factor", magnitude, "a positive one")
    return {
        "factor": factor,
        "beta_fast": rope.get("beta_fast") or ModelConfig.yarn_beta_fast,
        "beta_slow": rope.get("beta_slow") or ModelConfig.yarn_beta_slow,
        "truncate": bool(rope.get("truncate", True)),
        "attention_factor": magnitude or 0.0,
    }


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
