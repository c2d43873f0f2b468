"""Between `model.layer_pattern` and the `layer_types` of `transformers`."""

from collections.abc import Callable, Mapping
from typing import Any

from zoo.errors import UserError
from zoo.models.config import ModelConfig
from zoo.models.family import unsupported

LOCAL, GLOBAL, LINEAR = "sliding_attention", "full_attention", "linear_attention"
_LETTERS = {LOCAL: "L", GLOBAL: "G", LINEAR: "R"}
_MOST_LAYERS = 10_000


def listed(
    theirs: Mapping[str, Any], has_kind: Callable[[int], Any], kind: str = LOCAL
) -> list[str]:
    """A `config.json`'s `layer_types`. Each must be `kind` or `GLOBAL`.

    If it lists none, `has_kind(layer)` says which layers are of `kind`.
    """
    if (count := theirs.get("num_hidden_layers")) is None:
        raise UserError("config.json has no num_hidden_layers; add it")
    if count > _MOST_LAYERS:
        raise unsupported("num_hidden_layers", count, f"at most {_MOST_LAYERS:,}")
    types = theirs.get("layer_types") or [kind if has_kind(n) else GLOBAL for n in range(count)]
    if len(types) != count or not set(types) <= {kind, GLOBAL}:
        raise unsupported("layer_types", types, f"{kind} or {GLOBAL} for each of {count} layers")
    return list(types)


def for_config(config: ModelConfig) -> list[str]:
    pairs = zip(config.linear_layers, config.local_layers, strict=True)
    return [LINEAR if is_linear else LOCAL if is_local else GLOBAL for is_linear, is_local in pairs]


def window_keys(config: ModelConfig) -> dict[str, Any]:
    """The keys for a model that needs a `sliding_window` even if it has no local layer."""
    return {"sliding_window": config.window or config.max_length, "layer_types": for_config(config)}


def first_layer(kind: str, config: ModelConfig, start: int = 0) -> int:
    """The first layer from `start` on that is `LOCAL` or `GLOBAL`; the layer count if none is."""
    return [*for_config(config), kind].index(kind, start)


def pattern(types: list[str]) -> str:
    """The shortest `model.layer_pattern` that repeats to give `types`."""
    return shortest("".join(_LETTERS[kind] for kind in types))


def shortest(letters: str) -> str:
    """The shortest start of `letters` that repeats to give them all."""
    # A text repeats every n letters if it still starts the same way without its first n.
    return next(letters[:n] for n in range(1, len(letters) + 1) if letters.startswith(letters[n:]))
