"""Qwen3: LLaMA with a norm on each head's query and key."""

import dataclasses

from zoo.models import layers
from zoo.models.decoder import Parts
from zoo.models.families import llama, qwen2

PARTS = Parts(
    layers.rms_norm, layers.GatedMLP, attention_bias=False, query_key_norm=layers.rms_norm
)


QWEN3 = dataclasses.replace(
    qwen2.QWEN2,
    model_type="qwen3",
    classes=("Qwen3ForCausalLM",),
    keys={**qwen2.QWEN2.keys, "head_dim": ("head_dim", 128)},
    fixed={"attention_bias": (False, False)},
    modules={
        **llama.LLAMA.modules,
        "blocks/attention/query_norm": "~layers.#.self_attn.q_norm",
        "blocks/attention/key_norm": "~layers.#.self_attn.k_norm",
    },
)
FAMILIES = [
    dataclasses.replace(qwen2.FAMILY, name="qwen3", model=PARTS.decoder, architectures=(QWEN3,))
]
