"""Mistral: LLaMA, with a sliding window in every layer or in none."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from zoo.models import layer_types
from zoo.models.config import ModelConfig
from zoo.models.families import llama
from zoo.models.family import unsupported


def _read(theirs: Mapping[str, Any]) -> dict[str, Any]:
    window = theirs.get("sliding_window", 4096)
    types = layer_types.listed(theirs, lambda _: window)
    if set(types) != {layer_types.LOCAL if window else layer_types.GLOBAL}:
        # With these, `AutoModel` builds another model than `MistralForCausalLM` does.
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
    read=_read,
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
