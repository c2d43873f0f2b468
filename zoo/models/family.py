"""`Family` and `Architecture`, the records that describe a model type, and their registry."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, Literal, NamedTuple

from policies.extend import Registry
from zoo.errors import UserError

QKV = "blocks/attention/{query,key,value}"  # the key in `modules` for a fused QKV projection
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


class Stored(NamedTuple):
    """A name in `transformers`, for a tensor that isn't laid out in the usual way.

    Attributes:
      name: as in `Architecture.modules`.
      transposed: whether it has our last two axes swapped. By default a kernel has, as in PyTorch.
      interleaved: how the parts of a fused tensor take turns: by `heads`, or by `columns`. By
        default each is whole, and they follow one another.
      unit_axis: where it has an axis of size 1 that ours lacks, as a depthwise convolution does.
    """

    name: str
    transposed: bool | None = None
    interleaved: Literal["heads", "columns"] | None = None
    unit_axis: int | None = None


Names = Mapping[str, str | Stored]


def stored(theirs: str | Stored) -> Stored:
    """A value of `Architecture.modules`, as a `Stored`."""
    return Stored(theirs) if isinstance(theirs, str) else theirs


def fused_parts(path: str) -> list[str]:
    """The paths that a key of `Architecture.modules` stands for."""
    before, _, rest = path.partition("{")
    parts, _, after = rest.partition("}")
    return [before + part + after for part in parts.split(",")]


def fused_experts(module: str) -> Names:
    """The names of experts that are two tensors of `module`, as `transformers` holds them."""
    return {
        "blocks/mlp/experts/{gate,up}/kernel": f"{module}.gate_up_proj",
        "blocks/mlp/experts/down/kernel": f"{module}.down_proj",
    }


def separate_experts(module: str) -> Names:
    """The names of experts that are a list `module`, in which each has three dense layers."""
    return {f"blocks/mlp/experts/{x}": f"{module}.*.{x}_proj" for x in ("gate", "up", "down")}


@dataclasses.dataclass(frozen=True, kw_only=True)
class Architecture:
    """How a family maps to one model type in `transformers`, for loading and exporting it.

    Attributes:
      model_type: the `model_type` in its `config.json`.
      positions: the value of `model.positions` that it corresponds to.
      classes: the `transformers` classes that can be loaded. The first is the language model.
      keys: `{our field: (its config key, its default)}`, where that differs from `USUAL_KEYS`.
        A default of None makes the key required.
      fixed: `{its config key: (the only value that we support, its default)}`.
      dropouts: `{its config key: our field}`, for the dropout rates that an export writes.
      prefix: the start of the base model's tensor names, such as `transformer`.
      modules: `{our path: its name}`, for a module or for one parameter, as in
        `{"blocks/mlp/up": "~h.#.mlp.c_fc"}`. In its names, `~` stands for the prefix and a dot, `#`
        for a layer's number, and `*` for an expert's. A path such as `blocks/mlp/{gate,up}` stands
        for those that it fuses. An entry applies in the layers that have all of its parts, and the
        first that applies names a parameter. Layers that are given one name are fused too.
      in_layer: takes a `ModelConfig` and a layer's number, and gives entries that come before
        `modules` in that layer.
      forms: the ways in which files may hold some parameters, such as experts, each as `modules`.
        An export has the first. Of those that fuse the experts, the last is how `transformers`
        holds them in memory, where PEFT looks for them.
      merges_experts: whether `transformers` reads the form with tensors for each expert. vLLM does.
      aliases: `{another name for one of its modules: the usual name}`. None ignores the module.
      unused: takes a `ModelConfig` and a tensor's name, and says whether a file may hold that
        tensor though the model has no place for it.
      transposed: whether its blocks' dense layers hold `[out, in]`, as PyTorch's do.
      read: takes a `config.json`, and gives the keys to replace before it is read. It resolves
        aliases, spells out `layer_types`, and refuses what `fixed` can't express.
      fields: takes a `config.json` after `read`, and gives our fields that no one key states.
      write: takes a `ModelConfig`, and gives the keys that an export adds or replaces.
      rope_parameters: whether exports state their rotary settings as version 5 alone reads them.
      rename: takes a tensor's name in a file, and gives it without any larger model around it.
        None ignores the tensor.
      nested_in: the base model's path in a larger model, where PEFT looks for its layers.
      assumed_ids: `{its config key: the token id that it assumes}`. An export that states none
        writes null for each that the vocabulary lacks.
    """

    model_type: str
    positions: str
    classes: tuple[str, ...]
    keys: Mapping[str, tuple[str, Any]]
    fixed: Mapping[str, tuple[Any, Any]]
    dropouts: Mapping[str, str]
    prefix: str
    modules: Names
    in_layer: Callable[[Any, int], Names] = lambda config, layer: {}
    forms: tuple[Names, ...] = ({},)
    merges_experts: bool = True
    aliases: Mapping[str, str | None] = dataclasses.field(default_factory=dict)
    unused: Callable[[Any, str], bool] = lambda config, name: False
    transposed: bool = True
    read: Callable[[Mapping[str, Any]], Mapping[str, Any]] = lambda _: {}
    fields: Callable[[Mapping[str, Any]], Mapping[str, Any]] = lambda _: {}
    write: Callable[[Any], Mapping[str, Any]] = lambda _: {}
    rope_parameters: bool = False
    rename: Callable[[str], str | None] = lambda name: name
    nested_in: str = ""
    assumed_ids: Mapping[str, int] = dataclasses.field(default_factory=dict)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Family:
    """A model type: how to build it, its defaults, and its names in `transformers`.

    Once it is given to `register`, `model.family=NAME` selects it. A file in
    `zoo/models/families/` is registered automatically, through its list `FAMILIES`.

    Attributes:
      name: the value of `model.family` that selects it.
      model: makes the `nnx.Module`, as `model(config, rngs)`. The module must have `config`,
        `features` and `logits`. To write text it must be a `Decoder`, or a subclass.
      activation: the default of `model.activation`.
      norm_eps: the default of `model.norm_eps`.
      architectures: its counterparts in `transformers`. Without one, it can't be exported.
      positions: the values of `model.positions` that it takes.
      gated_mlp: whether its MLP has three matrices, and so is narrower by default.
      grouped_queries: whether it takes `model.kv_heads`.
      is_encoder: whether attention is bidirectional. The next five are for encoders.
      segments: the default of `model.segments`.
      next_sentence: whether it can have a next-sentence head.
      skips_padding: whether positions are counted from the padding id, and skip padding.
      dynamic_masking: whether each epoch masks different tokens.
      pair_separators: how many separator tokens lie between two texts.
      options: the `model.*` keys that it takes, of those that not every family does.
      layer_pattern: the default of `model.layer_pattern`.

    Examples:
      A GPT with RMSNorm:

      >>> from zoo.models import Family, Parts, layers
      >>> parts = Parts(layers.rms_norm, layers.MLP, attention_bias=True)
      >>> family = Family(
      ...     name="rms_gpt",
      ...     model=parts.decoder,
      ...     activation="gelu",
      ...     norm_eps=1e-6,
      ... )
      >>> family.is_encoder
      False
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
    options: tuple[str, ...] = ()
    layer_pattern: str = "L"


FAMILIES = Registry[Family]("model.family", UserError)  # `families/` fills it


def needing(trait: str) -> str:
    """The end of a message about a key that only families with `trait` take."""
    return "needs model.family=" + " or ".join(n for n, f in FAMILIES.items() if getattr(f, trait))


def unsupported(key: str, value: Any, instead: str) -> UserError:
    """An error to raise, for a key of a `config.json` that no model here honours."""
    return UserError(f"{key}={value!r:.200} isn't supported; use {instead}")
