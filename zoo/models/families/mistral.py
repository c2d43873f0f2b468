"""Mistral: LLaMA, with a sliding window in every layer or in none."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from zoo.models import layer_types
from zoo.models.config import ModelConfig
from zoo.models.families import llama
from zoo.models.family import unsupported


def in_every_layer(theirs: Mapping[str, Any], window: int | None) -> dict[str, Any]:
    """The keys for a model whose layers all have this window, or all have none."""
    types = layer_types.listed(theirs, lambda _: window)
    if set(types) != {layer_types.LOCAL if window else layer_types.GLOBAL}:
        # The model's masks ignore these, but its cache and `AutoModel` may not.
        raise unsupported("layer_types", types, "a model whose layers all follow sliding_window")
    return {"layer_types": types, "sliding_window": window}


def _write(config: ModelConfig) -> dict[str, Any]:
    return {"sliding_window": config.window or None}


MISTRAL = dataclasses.replace(
    llama.LLAMA,
    model_type="mistral",
    classes=("MistralForCausalLM",),
    keys={
        **llama.LLAMA.keys,
        "kv_heads": ("num_key_value_heads", 8),
        "max_length": ("max_position_embeddings", 131_072),
        "window": ("sliding_window", 0),
    },
    fixed={},
    read=lambda theirs: in_every_layer(theirs, theirs.get("sliding_window", 4096)),
    write=_write,
)
FAMILIES = [
    dataclasses.replace(
        llama.FAMILY,
        name="mistral",
        architectures=(MISTRAL,),
        options=(*llama.FAMILY.options, "window"),
    )
]
