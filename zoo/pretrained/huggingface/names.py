"""Where each of our parameters lies among the tensors of `transformers`."""

import re
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from zoo.models import weights
from zoo.models.config import ModelConfig
from zoo.pretrained.huggingface.configs import model_type

_QKV = "blocks/attention/{query,key,value}"
# Our modules and theirs. `~` stands for the base model's prefix, and `#` for a layer's number.
_ENCODER = {
    "embed": "~embeddings.word_embeddings",
    "position_embed": "~embeddings.position_embeddings",
    "segment_embed": "~embeddings.token_type_embeddings",
    "embed_norm": "~embeddings.LayerNorm",
    "blocks/attention/query": "~encoder.layer.#.attention.self.query",
    "blocks/attention/key": "~encoder.layer.#.attention.self.key",
    "blocks/attention/value": "~encoder.layer.#.attention.self.value",
    "blocks/attention/out": "~encoder.layer.#.attention.output.dense",
    "blocks/attention_norm": "~encoder.layer.#.attention.output.LayerNorm",
    "blocks/mlp/up": "~encoder.layer.#.intermediate.dense",
    "blocks/mlp/down": "~encoder.layer.#.output.dense",
    "blocks/mlp_norm": "~encoder.layer.#.output.LayerNorm",
}
_MODULES = {
    "gpt2": {
        "embed": "~wte",
        "position_embed": "~wpe",
        "blocks/attention_norm": "~h.#.ln_1",
        _QKV: "~h.#.attn.c_attn",
        "blocks/attention/out": "~h.#.attn.c_proj",
        "blocks/mlp_norm": "~h.#.ln_2",
        "blocks/mlp/up": "~h.#.mlp.c_fc",
        "blocks/mlp/down": "~h.#.mlp.c_proj",
        "final_norm": "~ln_f",
        "head/dense": "lm_head",
    },
    "gpt_neox": {
        "embed": "~embed_in",
        "blocks/attention_norm": "~layers.#.input_layernorm",
        _QKV: "~layers.#.attention.query_key_value",
        "blocks/attention/out": "~layers.#.attention.dense",
        "blocks/mlp_norm": "~layers.#.post_attention_layernorm",
        "blocks/mlp/up": "~layers.#.mlp.dense_h_to_4h",
        "blocks/mlp/down": "~layers.#.mlp.dense_4h_to_h",
        "final_norm": "~final_layer_norm",
        "head/dense": "embed_out",
    },
    "llama": {
        "embed": "~embed_tokens",
        "blocks/attention_norm": "~layers.#.input_layernorm",
        "blocks/attention/query": "~layers.#.self_attn.q_proj",
        "blocks/attention/key": "~layers.#.self_attn.k_proj",
        "blocks/attention/value": "~layers.#.self_attn.v_proj",
        "blocks/attention/out": "~layers.#.self_attn.o_proj",
        "blocks/mlp_norm": "~layers.#.post_attention_layernorm",
        "blocks/mlp/gate": "~layers.#.mlp.gate_proj",
        "blocks/mlp/up": "~layers.#.mlp.up_proj",
        "blocks/mlp/down": "~layers.#.mlp.down_proj",
        "final_norm": "~norm",
        "head/dense": "lm_head",
    },
    "bert": {
        **_ENCODER,
        "head": "cls.predictions",
        "head/transform": "cls.predictions.transform.dense",
        "head/norm": "cls.predictions.transform.LayerNorm",
        "head/dense": "cls.predictions.decoder",
        "pooler": "~pooler.dense",
        "next_sentence": "cls.seq_relationship",
        "classifier": "classifier",
    },
    "roberta": {
        **_ENCODER,
        "head": "lm_head",
        "head/transform": "lm_head.dense",
        "head/norm": "lm_head.layer_norm",
        "head/dense": "lm_head.decoder",
        "pooler": "classifier.dense",
        "classifier": "classifier.out_proj",
    },
}
_PREFIXES = {"gpt2": "transformer", "llama": "model"}  # the others' is their model type
_OLD_LEAVES = {"gamma": "weight", "beta": "bias"}
# Constants that older releases saved beside the weights.
_BUFFERS = re.compile(r"\.((attn|attention)\.(masked_)?bias|position_ids|token_type_ids|inv_freq)$")


class Tensor(NamedTuple):
    """One of their tensors: one layer of one of our parameters, or of three fused."""

    name: str
    ours: tuple[str, ...]
    layer: int | None
    transposed: bool
    groups: int  # a fused tensor is this many runs of query, key and value

    def join(self, parts: Sequence[Any]) -> Any:
        runs = [part.reshape(*part.shape[:-1], self.groups, -1) for part in parts]
        joined = np.concatenate(runs, axis=-1).reshape(*parts[0].shape[:-1], -1)
        return joined.T if self.transposed else joined

    def split(self, array: Any) -> list[Any]:
        array = array.T if self.transposed else array
        runs = array.reshape(*array.shape[:-1], self.groups, len(self.ours), -1)
        return [runs[..., i, :].reshape(*array.shape[:-1], -1) for i in range(len(self.ours))]

    def shape(self, ours: tuple[int, ...]) -> tuple[int, ...]:
        *leading, last = ours if self.layer is None else ours[1:]
        shape = (*leading, last * len(self.ours))
        return shape[::-1] if self.transposed else shape


def tensors(config: ModelConfig) -> Iterator[Tensor]:
    kind, parameters = model_type(config), weights.shapes(config)
    for module, theirs in _MODULES[kind].items():
        fused = module == _QKV
        parts = [f"blocks/attention/{p}" for p in ("query", "key", "value")] if fused else [module]
        for leaf in ("embedding", "kernel", "scale", "bias"):
            ours = tuple(f"{part}/{leaf}" for part in parts)
            if ours[0] not in parameters:
                continue
            name = _spelled(kind, theirs, "bias" if leaf == "bias" else "weight")
            stacked = "#" in name
            # PyTorch's dense layers hold [out, in], but those in GPT-2's blocks hold [in, out].
            transposed = leaf == "kernel" and not (kind == "gpt2" and stacked)
            groups = config.heads if fused and kind == "gpt_neox" else 1
            for layer in range(config.layers) if stacked else [None]:
                yield Tensor(name.replace("#", str(layer)), ours, layer, transposed, groups)


def aliases(config: ModelConfig) -> dict[str, str]:
    """The second names of tied tensors, each with its first."""
    kind, pairs = model_type(config), {}
    modules = _MODULES[kind]
    if config.tied_head:
        pairs[f"{modules['head/dense']}.weight"] = _spelled(kind, modules["embed"], "weight")
    if config.is_encoder:
        pairs[f"{modules['head/dense']}.bias"] = f"{modules['head']}.bias"
    return {} if config.labels else pairs


def canonical(kind: str, name: str) -> str | None:
    """A tensor's name as it is written today; None for what is no weight of the model."""
    module, _, leaf = name.rpartition(".")
    if kind == "gpt_neox" and module == "lm_head":
        module = "embed_out"
    heads = {path.partition(".")[0] for path in _MODULES[kind].values() if path[0] != "~"}
    in_head = module.partition(".")[0] in heads
    module = module if in_head else "~" + module.removeprefix(f"{_PREFIXES.get(kind, kind)}.")
    name = _spelled(kind, module, _OLD_LEAVES.get(leaf, leaf))
    # No RoBERTa head reads the pooler, which it inherited from BERT.
    return None if _BUFFERS.search(name) or name.startswith("roberta.pooler.") else name


def _spelled(kind: str, module: str, leaf: str) -> str:
    return f"{module}.{leaf}".replace("~", f"{_PREFIXES.get(kind, kind)}.")
