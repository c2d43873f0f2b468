"""The `model.*` config keys: a model's family and shape."""

import dataclasses
import math
from typing import Any

from zoo.models import formats, options
from zoo.models.family import FAMILIES, Family, needing
from zoo.runtime.settings import Section

ACTIVATIONS = ("gelu", "gelu_tanh", "relu", "silu")
# For each key that may be left to a default, the property with its actual value.
_RESOLVED = {
    "kv_heads": "key_heads",
    "activation": "activation_name",
    "norm_eps": "epsilon",
    "segments": "segment_count",
    "head_dim": "head_width",
    "local_rotary_base": "local_base",
    "query_scalar": "query_divisor",
    "attention_multiplier": "score_scale",
    "layer_pattern": "pattern",
    "pooling": "pooling_name",
    "expert_width": "routed_width",
    "balance_loss": "balance_weight",
}


@dataclasses.dataclass(frozen=True)
class ModelConfig(Section):
    """A model's family and shape: the `model.*` keys. It is frozen, and checked when it is made.

    Attributes:
      family: the name of a `Family`, such as `gpt`, `llama`, `bert` or `roberta`.
      layers: the number of transformer blocks.
      width: the size of the residual stream.
      heads: the number of attention heads.
      kv_heads: key-value heads, for grouped-query attention; 0 for as many as `heads`.
      mlp_width: the MLP's hidden size; 0 for four times `width`, or 8/3 of it if gated.
      vocabulary: the number of token ids; 0 for the tokenizer's.
      max_length: the longest sequence; 0 for the run's `seq_len`.
      positions: the position embedding, `learned` or `rotary`.
      rotary_base: the base of the rotary frequencies.
      activation: `gelu`, `gelu_tanh`, `relu` or `silu`; empty for the family's.
      norm_eps: the norms' epsilon; 0 for the family's.
      tied_head: whether the output layer shares the token embedding's weights.
      segments: an encoder's token types; 0 for the family's, two in BERT and one in RoBERTa.
      padding_id: the id that RoBERTa counts positions from; -1 for the tokenizer's padding.
      next_sentence: whether BERT has its next-sentence head and objective.
      labels: class names. With any, an encoder is a classifier.
      dropout: the dropout rate of the embeddings and the residual branches.
      attention_dropout: the dropout rate of the attention weights.
      attention: the implementation, `auto`, `blockwise` or `plain`.
      remat: what a layer saves for the backward pass. `none` repeats no matmul, `matmuls`
        saves its input and its dense layers' outputs, and `full` only its input. Under `full`, the
        dense layers take a long row in tiles of tokens.
      head_dim: the size of one attention head; 0 for `width / heads`. Only some families take
        this key and those below.
      rotary_fraction: the share of each head's features that is rotated.
      rotary_scaling: `none`, `linear`, `llama3` or `yarn`: which frequencies are lowered for long
        texts. `proportional` is `linear`, but `rotary_fraction` then keeps the highest of a whole
        head's frequencies, in global layers alone.
      rotary_factor: what those frequencies are divided by.
      rotary_low_turns: under `llama3`, a frequency that makes fewer turns is divided in full.
      rotary_high_turns: under `llama3`, a frequency that makes more turns is left alone.
      rotary_original_length: the length over which those turns are counted.
      yarn_beta_fast: under `yarn`, a frequency that makes more turns is left alone.
      yarn_beta_slow: under `yarn`, a frequency that makes fewer turns is divided in full.
      yarn_truncate: whether the ramp between those two starts and ends at whole features.
      yarn_attention_factor: multiplies the rotated features; 0 for 1 + 0.1 ln `rotary_factor`.
      window: how many tokens a local layer's query sees, up to itself; in an encoder, half as many
        on each side. With 0, no layer is local.
      layer_pattern: `L` for a local layer, `G` for a global one and `R` for a recurrent one, with
        linear attention, repeated; empty for the family's.
      local_rotary_base: the rotary base of local layers; 0 for `rotary_base`.
      query_scalar: attention's scores are divided by its square root; 0 for the head's size.
      attention_multiplier: what attention's scores are multiplied by, in place of that; 0 if not.
      embedding_multiplier: what the token embeddings are multiplied by, but not a tied head.
      residual_multiplier: what each branch is multiplied by, before it joins the residual stream.
      logits_scaling: what the logits are divided by.
      logit_softcap: the bound that a tanh keeps the logits within; 0 for none.
      global_head_dim: the size of a head in global layers; 0 for `head_dim`.
      global_kv_heads: key-value heads in global layers; 0 for `kv_heads`.
      keys_as_values: whether global layers take their values from the keys' projection.
      kv_shared_layers: how many of the last layers have no keys and values of their own. Each uses
        those of the last layer before them that is local or global, as it is itself.
      double_wide_mlp: whether the MLPs of those layers have twice `mlp_width`.
      per_layer_width: the size of the embedding that each layer has of each token; 0 for none.
      experts: how many experts a routed layer has; 0 for a dense model.
      active_experts: how many of them each token is sent to.
      expert_width: an expert's hidden size; 0 for `mlp_width`.
      shared_expert_width: the hidden size of an expert that every token passes; 0 for none.
      mlp_pattern: `E` for a layer with experts and `D` for a dense one, repeated.
      renormalize_experts: whether the chosen experts' weights are scaled to a sum of 1.
      balance_loss: the coefficient of the routers' balance loss; -1 for that of `init_from`, or
        else 0.001.
      linear_heads: linear attention's value heads, which each have a state; 0 for `heads`.
      linear_key_heads: its heads of queries and keys; 0 for `linear_heads`.
      linear_key_dim: the size of one of its queries or keys; 0 for that of attention's head.
      linear_value_dim: the size of one of its values; 0 for that of attention's head.
      linear_taps: how many tokens its convolution sees.
      parallel_residual: whether attention and the MLP both read the block's input.
      pooling: what a classifier reads, `cls` for the first token or `mean`; empty for `cls`.
      published_formats: the formats of the frozen weights that `init_from` has quantized. A run
        takes them from there, and holds those weights as they are.
      depths: the depths that the stacks of layers are cut for, such as `0` or `-4:`. It is not a
        key: a run derives it from its patterns, and `policy.prepare` adds those of its overrides.

    Examples:
      >>> from zoo.models import ModelConfig
      >>> config = ModelConfig(width=64).completed(vocabulary=256, length=128)
      >>> config.head_width, config.mlp_width, config.vocabulary
      (16, 256, 256)
    """

    prefix = "model."

    family: str = "gpt"
    layers: int = 2
    width: int = 128
    heads: int = 4
    kv_heads: int = 0
    mlp_width: int = 0
    vocabulary: int = 0
    max_length: int = 0
    positions: str = "rotary"
    rotary_base: float = 10_000.0
    activation: str = ""
    norm_eps: float = 0.0
    tied_head: bool = True
    segments: int = 0
    padding_id: int = -1
    next_sentence: bool = True
    labels: Any = ()
    dropout: float = 0.0
    attention_dropout: float = 0.0
    attention: str = "auto"
    remat: str = "none"
    head_dim: int = 0
    rotary_fraction: float = 1.0
    rotary_scaling: str = "none"
    rotary_factor: float = 1.0
    rotary_low_turns: float = 1.0
    rotary_high_turns: float = 4.0
    rotary_original_length: int = 8192
    yarn_beta_fast: float = 32.0
    yarn_beta_slow: float = 1.0
    yarn_truncate: bool = True
    yarn_attention_factor: float = 0.0
    window: int = 0
    layer_pattern: str = ""
    local_rotary_base: float = 0.0
    query_scalar: int = 0
    attention_multiplier: float = 0.0
    embedding_multiplier: float = 1.0
    residual_multiplier: float = 1.0
    logits_scaling: float = 1.0
    logit_softcap: float = 0.0
    global_head_dim: int = 0
    global_kv_heads: int = 0
    keys_as_values: bool = False
    kv_shared_layers: int = 0
    double_wide_mlp: bool = False
    per_layer_width: int = 0
    experts: int = 0
    active_experts: int = 2
    expert_width: int = 0
    shared_expert_width: int = 0
    mlp_pattern: str = "E"
    renormalize_experts: bool = True
    balance_loss: float = -1.0
    linear_heads: int = 0
    linear_key_heads: int = 0
    linear_key_dim: int = 0
    linear_value_dim: int = 0
    linear_taps: int = 4
    parallel_residual: bool = False
    pooling: str = ""
    published_formats: Any = ()
    depths: tuple[str, ...] = dataclasses.field(default=(), metadata={"derived": True})

    def check(self) -> None:
        """Raises a `UserError` for an invalid key, or one that the family doesn't take."""
        self.require_one_of("family", FAMILIES)
        self.require_one_of("positions", ["learned", "rotary"])
        self.require_one_of("attention", ["auto", "blockwise", "plain"])
        self.require_one_of("remat", ["none", "matmuls", "full"])
        if self.activation:
            self.require_one_of("activation", ACTIVATIONS)
        self.require_at_least(1, "layers", "width", "heads", "rotary_base")
        self.require_at_least(0, "kv_heads", "mlp_width", "vocabulary", "max_length")
        self.require_at_least(0, "norm_eps", "segments")
        self.require_at_least(-1, "padding_id")
        self.require_fraction("dropout", "attention_dropout")
        if self.width % self.heads and not self.head_dim:
            raise self.error("width", f"must be a multiple of model.heads={self.heads}")
        if self.heads % self.key_heads:
            raise self.error("kv_heads", f"must divide model.heads={self.heads}")
        if self.key_heads != self.heads and not self.traits.grouped_queries:
            raise self.error("kv_heads", needing("grouped_queries"))
        if self.positions not in self.traits.positions:
            raise self.error("positions", f"must be {self.traits.positions[0]} for {self.family}")
        options.check(self)
        self._check_labels()
        self.read_list("published_formats")
        try:
            formats.parse(self.published_formats)
        except ValueError:
            raise self.error("published_formats", "comes from init_from; leave it out") from None

    def _check_labels(self) -> None:
        labels = self.labels
        if isinstance(labels, str):
            labels = [label.strip() for label in labels.split(",") if label.strip()]
        if not isinstance(labels, list | tuple) or len(set(map(str, labels))) != len(labels):
            raise self.error("labels", "must be a list of different names")
        object.__setattr__(self, "labels", tuple(map(str, labels)))
        if self.labels and not self.is_encoder:
            raise self.error("labels", needing("is_encoder"))

    @property
    def traits(self) -> Family:
        """The `Family` that `family` names."""
        return FAMILIES[self.family]

    @property
    def head_width(self) -> int:
        """The size of one attention head."""
        return self.head_dim or self.width // self.heads

    @property
    def rotary_width(self) -> int:
        """How many of a head's features are rotated, if only at a frequency of 0."""
        if self.rotary_scaling == "proportional":
            return self.head_width
        return int(self.head_width * self.rotary_fraction)

    @property
    def local_base(self) -> float:
        """`local_rotary_base`, or by default `rotary_base`."""
        return self.local_rotary_base or self.rotary_base

    @property
    def query_divisor(self) -> int:
        """`query_scalar`, or by default the head's size."""
        return self.query_scalar or self.head_width

    @property
    def score_scale(self) -> float:
        """`attention_multiplier`, or by default what `query_scalar` comes to."""
        return float(self.attention_multiplier or self.query_divisor**-0.5)

    @property
    def pattern(self) -> str:
        """`layer_pattern`, or by default the family's."""
        return self.layer_pattern or self.traits.layer_pattern

    @property
    def local_layers(self) -> tuple[bool, ...]:
        """For each layer, whether it has the sliding window."""
        pattern = self.pattern if self.window else "G"
        return tuple(pattern[layer % len(pattern)] == "L" for layer in range(self.layers))

    @property
    def routed_width(self) -> int:
        """`expert_width`, or by default `mlp_width`."""
        return self.expert_width or self.mlp_width

    @property
    def balance_weight(self) -> float:
        """`balance_loss`, or by default that of `transformers`; 0 if that has no such loss."""
        usual = 0.001 if "balance_loss" in self.traits.options else 0.0
        return usual if self.balance_loss == -1 else self.balance_loss

    @property
    def linear_layers(self) -> tuple[bool, ...]:
        """For each layer, whether it has linear attention."""
        return tuple(self.pattern[layer % len(self.pattern)] == "R" for layer in range(self.layers))

    @property
    def pooling_name(self) -> str:
        """`pooling`, or by default `cls`."""
        return self.pooling or "cls"

    @property
    def key_heads(self) -> int:
        """`kv_heads`, or by default `heads`."""
        return self.kv_heads or self.heads

    @property
    def activation_name(self) -> str:
        """`activation`, or by default the family's."""
        return self.activation or self.traits.activation

    @property
    def epsilon(self) -> float:
        """`norm_eps`, or by default the family's."""
        return self.norm_eps or self.traits.norm_eps

    @property
    def is_encoder(self) -> bool:
        """Whether attention is bidirectional."""
        return self.traits.is_encoder

    @property
    def segment_count(self) -> int:
        """`segments`, or by default the family's."""
        return self.segments or self.traits.segments

    @property
    def first_position(self) -> int:
        """The row of the position table that the first token takes."""
        return self.padding_id + 1 if self.traits.skips_padding else 0

    @property
    def predicts_next_sentence(self) -> bool:
        """Whether the model has a next-sentence head."""
        return self.traits.next_sentence and self.next_sentence and not self.labels

    def resolved(self, key: str) -> Any:
        """The value of `key`, or what it stands for if it was left to a default."""
        return getattr(self, _RESOLVED.get(key, key))

    def completed(self, vocabulary: int, length: int, padding_id: int = 1) -> "ModelConfig":
        """A copy that `build` can use, with the sizes that were left unset filled in.

        Args:
          vocabulary: the tokenizer's number of ids.
          length: the run's sequence length.
          padding_id: the tokenizer's padding token.

        Returns:
          The config with `mlp_width`, `vocabulary`, `max_length` and RoBERTa's `padding_id` set.
        """
        if 0 < self.vocabulary < vocabulary:
            raise self.error("vocabulary", f"must be at least the tokenizer's {vocabulary}")
        if self.balance_loss > 0 and not self.experts:
            raise self.error("balance_loss", "needs model.experts")
        # A gated MLP has three matrices, so two thirds of the width give as many parameters.
        # That is rounded up to a multiple of 32.
        gated = 32 * math.ceil(8 * self.width / (3 * 32))
        usual = gated if self.traits.gated_mlp else 4 * self.width
        needs_padding = self.traits.skips_padding and self.padding_id < 0
        return dataclasses.replace(
            self,
            mlp_width=self.mlp_width or usual,
            vocabulary=self.vocabulary or vocabulary,
            max_length=self.max_length or length,
            padding_id=padding_id if needs_padding else self.padding_id,
        )


# Keys that change how a model trains, and not what its weights mean.
TRAINING_KEYS = ("dropout", "attention_dropout", "attention", "remat", "balance_loss", "depths")
