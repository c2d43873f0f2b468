"""Granite: LLaMA with multipliers on its embedding, scores, branches and logits.

Granite MoE has experts in every layer, which are `model.mlp_width` wide.
"""

import dataclasses
from collections.abc import Mapping
from typing import Any

from zoo.models import layers, options
from zoo.models.decoder import Parts
from zoo.models.families import llama
from zoo.models.family import fused_experts, separate_experts, unsupported

_MOE = "~layers.#.block_sparse_moe"
_PUBLISHED = {
    "blocks/mlp/router": f"{_MOE}.router.layer",
    "blocks/mlp/experts/{gate,up}": f"{_MOE}.input_linear",
    "blocks/mlp/experts/down": f"{_MOE}.output_linear",
}
_IN_MEMORY = {"blocks/mlp/router": f"{_MOE}.router", **fused_experts(f"{_MOE}.experts")}
_FOR_VLLM = {"blocks/mlp/router": f"{_MOE}.router.layer", **separate_experts(f"{_MOE}.experts")}


def _read(theirs: Mapping[str, Any]) -> dict[str, Any]:
    if theirs.get("attention_multiplier") == 0:  # In our config, 0 stands for the usual one.
        raise unsupported("attention_multiplier", 0, "a positive one")
    return {}


GRANITE = dataclasses.replace(
    llama.LLAMA,
    model_type="granite",
    classes=("GraniteForCausalLM",),
    keys={**llama.LLAMA.keys, **{key: (key, 1.0) for key in options.MULTIPLIERS}},
    read=_read,
)
GRANITE_MOE = dataclasses.replace(
    GRANITE,
    model_type="granitemoe",
    classes=("GraniteMoeForCausalLM",),
    keys={
        **GRANITE.keys,
        "experts": ("num_local_experts", 8),
        "active_experts": ("num_experts_per_tok", 2),
        "balance_loss": ("router_aux_loss_coef", 0.001),
    },
    fixed={"attention_bias": (False, False)},
    forms=(_PUBLISHED, _IN_MEMORY, _FOR_VLLM),
    merges_experts=False,
)
_OPTIONS = (*llama.FAMILY.options, *options.MULTIPLIERS)
FAMILIES = [
    dataclasses.replace(llama.FAMILY, name="granite", architectures=(GRANITE,), options=_OPTIONS),
    dataclasses.replace(
        llama.FAMILY,
        name="granite_moe",
        model=Parts(layers.rms_norm, layers.MixtureOfExperts, attention_bias=False).decoder,
        architectures=(GRANITE_MOE,),
        options=(*_OPTIONS, "experts", "active_experts", "balance_loss"),
    ),
]
