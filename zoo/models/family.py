"""The record that describes a model type. Each file in `families/` has one."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

from policies.registry import Registry
from zoo.errors import UserError

QKV = "blocks/attention/{query,key,value}"  # in `modules`, the three as one tensor
# Our config's fields, each with the key that most models in `transformers` use, and its default.
USUAL_KEYS: dict[str, tuple[str, Any]] = {
    "layers": ("num_hidden_layers", None),
    "width": ("hidden_size", None),
    "heads": ("num_attention_heads", None),
    "mlp_width": ("intermediate_size", None),
    "vocabulary": ("vocab_size", None),
    "max_length": ("max_position_embeddings", None),
    "activation": ("hidden_act", "gelu"),
    "norm_eps": ("layer_norm_eps", 1e-12),
    "tied_head": ("tie_word_embeddings", True),
}


@dataclasses.dataclass(frozen=True, kw_only=True)
class Architecture:
    """How `transformers` describes a model of a family.

    Attributes:
      model_type: as in its `config.json`.
      positions: our `model.positions` for it.
      classes: those that can be read. The first is the language model.
      keys: where its config differs from `USUAL_KEYS`.
      fixed: for each of its options, the one value that we compute, and its default.
      dropouts: its keys for each of our rates.
      prefix: of the base model's tensors.
      modules: our modules and theirs. `~` stands for the prefix, and `#` for a layer's number.
      aliases: other names that its modules go by; None for one that nothing reads.
      rotary_key: where it keeps `model.rotary_base`.
      transposed: whether its blocks' dense layers hold [out, in], as PyTorch's do.
      qkv_by_head: whether a fused tensor has each head's query, key and value side by side.
    """

    model_type: str
    positions: str
    classes: tuple[str, ...]
    keys: Mapping[str, tuple[str, Any]]
    fixed: Mapping[str, tuple[Any, Any]]
    dropouts: Mapping[str, str]
    prefix: str
    modules: Mapping[str, str]
    aliases: Mapping[str, str | None] = dataclasses.field(default_factory=dict)
    rotary_key: str = "rope_theta"
    transposed: bool = True
    qkv_by_head: bool = False


@dataclasses.dataclass(frozen=True, kw_only=True)
class Family:
    """A model type, which `model.family=NAME` selects.

    Attributes:
      name: as the config gives it.
      model: makes the `nnx.Module` from a `ModelConfig` and `nnx.Rngs`. It has `config`,
        `features` and `logits`, as `Decoder` does.
      activation: the default of `model.activation`.
      norm_eps: the default of `model.norm_eps`.
      architectures: its counterparts in `transformers`.
      positions: the values of `model.positions` that it takes.
      gated_mlp: whether its MLP has three matrices, and so is narrower by default.
      grouped_queries: whether it takes `model.kv_heads`.
      is_encoder: whether attention sees both ways. The fields below are for encoders.
      segments: the default of `model.segments`.
      next_sentence: whether it can have a next-sentence head.
      skips_padding: whether positions are counted from the padding id, and skip padding.
      dynamic_masking: whether each epoch masks other tokens.
      pair_separators: how many separator tokens lie between two texts.
    """

    name: str
    model: Callable[..., Any]
    activation: str
    norm_eps: float
    architectures: tuple[Architecture, ...] = ()
    positions: tuple[str, ...] = ("learned", "rotary")
    gated_mlp: bool = False
    grouped_queries: bool = False
    is_encoder: bool = False
    segments: int = 1
    next_sentence: bool = False
    skips_padding: bool = False
    dynamic_masking: bool = False
    pair_separators: int = 1


FAMILIES = Registry[Family]("model.family", UserError)  # `families/` fills it


def needing(trait: str) -> str:
    """The end of a message about a key that only families with `trait` take."""
    return "needs model.family=" + " or ".join(n for n, f in FAMILIES.items() if getattr(f, trait))
