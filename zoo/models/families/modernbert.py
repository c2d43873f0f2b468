"""ModernBERT: a pre-norm encoder with rotary positions, local and global layers, and GeGLU."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from zoo.models import layer_types, layers, options
from zoo.models.config import ModelConfig
from zoo.models.family import QKV, Architecture, Family
from zoo.models.layers.attention import Attention, Context
from zoo.models.layers.masks import Mask


class Block(nnx.Module):
    def __init__(self, config: ModelConfig, rngs: nnx.Rngs) -> None:
        out_std = layers.INIT_STD / (2 * config.layers) ** 0.5
        self.dropout = config.dropout
        self.attention_norm = layers.layer_norm(config, rngs, bias=False)
        self.attention = Attention(config, rngs, out_std=out_std, bias=False)
        self.mlp_norm = layers.layer_norm(config, rngs, bias=False)
        self.mlp = layers.GatedMLP(config, rngs, out_std=out_std)

    def __call__(
        self, x: jax.Array, key: jax.Array | None, context: Context, cache: None
    ) -> tuple[jax.Array, None, None]:
        normed = self.attention_norm(x)
        # The embeddings have a norm and the first attention has none. So that all layers stack,
        # the first layer holds the embeddings' norm, whose result starts the residual stream.
        x = jnp.where(context.layer == 0, normed, x)
        attended, _ = self.attention(normed, key, context)
        x = layers.stream(x + layers.dropout(attended, self.dropout, key, 0))
        return x + layers.dropout(self.mlp(self.mlp_norm(x)), self.dropout, key, 1), cache, None


class Head(layers.Head):
    """A hidden layer, which a classifier keeps, and a masked-token model's output layer."""

    def __init__(self, config: ModelConfig, rngs: nnx.Rngs) -> None:
        sizes = {"embed": config.width, "hidden": config.width}
        self.transform = layers.linear(sizes, rngs, bias=False)
        self.norm = layers.layer_norm(config, rngs, bias=False)
        if not config.labels:
            super().__init__(config, rngs)
            self.bias = nnx.Param(jnp.zeros(config.vocabulary), **layers.axes("vocabulary"))

    def __call__(self, x: jax.Array, embed: nnx.Embed | None) -> jax.Array:
        x = self.norm(layers.activate("gelu", layers.stream(self.transform(x))))
        return x if embed is None else super().__call__(x, embed) + self.bias[...]


class ModernBERT(layers.Stacked):
    """A pre-norm encoder: a classifier if `config.labels` is set, and else a masked-token model.

    It is called as a `BERT` is. It has no token types, so `segments` has no effect.

    Args:
      config: the model's shape, completed.
      rngs: the random streams for the weights.
    """

    def __init__(self, config: ModelConfig, rngs: nnx.Rngs) -> None:
        self.config = config
        self.embed = layers.token_embedding(config, rngs)
        self.build_blocks(Block, [config] * config.layers, rngs)
        self.final_norm = layers.layer_norm(config, rngs, bias=False)
        self.head = Head(config, rngs)
        if config.labels:
            sizes = {"hidden": config.width, "classes": len(config.labels)}
            self.classifier = layers.linear(sizes, rngs)

    def __call__(
        self,
        tokens: jax.Array,
        *,
        mask: jax.Array | None = None,
        segments: jax.Array | None = None,
        key: jax.Array | None = None,
    ) -> jax.Array:
        """Logits `[batch, length, vocabulary]`, or a classifier's `[batch, classes]`."""
        config, x = self.config, self.features(tokens, mask=mask, key=key)
        if not config.labels:
            return self.logits(x)
        pooled = _mean(x, mask) if config.pooling == "mean" else x[:, :1]
        hidden = layers.dropout(self.head(pooled, None), config.dropout, key, config.layers + 1)
        return self.classifier(hidden[:, 0])

    def features(
        self,
        tokens: jax.Array,
        *,
        mask: jax.Array | None = None,
        segments: jax.Array | None = None,
        key: jax.Array | None = None,
    ) -> jax.Array:
        """The final hidden states, `[batch, length, width]`."""
        config, indices = self.config, jnp.arange(tokens.shape[1])
        x = layers.dropout(self.embed(tokens), config.dropout, key, config.layers)
        # Padding is a segment of its own. If it were hidden, a window within it would be empty.
        is_text = None if mask is None else jnp.asarray(mask != 0, jnp.int32)
        context = Context(indices, indices, Mask(segments=is_text))
        return self.final_norm(self.run_blocks(x, key, context)[0])

    def logits(self, features: jax.Array) -> jax.Array:
        """Applies the masked-token head to `features`."""
        return self.head(layers.stream(features), self.embed)


def _mean(x: jax.Array, mask: jax.Array | None) -> jax.Array:
    if mask is None:
        return x.mean(1, keepdims=True)
    is_text = (mask != 0)[..., None]
    count = jnp.maximum(is_text.sum(1, keepdims=True), 1)
    return jnp.where(is_text, x, 0).sum(1, keepdims=True) / count


def _read(theirs: Mapping[str, Any]) -> dict[str, Any]:
    period = theirs.get("global_attn_every_n_layers", 3)
    plain: dict[str, Any] = {"layer_types": layer_types.listed(theirs, lambda n: n % period)}
    if theirs.get("sliding_window") is not None:  # another name for half of `local_attention`
        plain.update(local_attention=2 * theirs["sliding_window"], sliding_window=None)
    if theirs.get("local_rope_theta", 0) is None:
        plain["local_rope_theta"] = theirs.get("global_rope_theta", 160_000.0)
    return plain


def _write(config: ModelConfig) -> dict[str, Any]:
    return {
        "local_attention": config.window or 128,
        "layer_types": layer_types.for_config(config),
        "global_attn_every_n_layers": layer_types.first_layer(layer_types.GLOBAL, config, start=1),
    }


MODERNBERT = Architecture(
    model_type="modernbert",
    positions="rotary",
    classes=("ModernBertForMaskedLM", "ModernBertForSequenceClassification", "ModernBertModel"),
    keys={
        "max_length": ("max_position_embeddings", 8192),
        "activation": ("hidden_activation", "gelu"),
        "norm_eps": ("norm_eps", 1e-5),
        "window": ("local_attention", 128),
        "rotary_base": ("global_rope_theta", 160_000.0),
        "local_rotary_base": ("local_rope_theta", 10_000.0),
        "pooling": ("classifier_pooling", "cls"),
    },
    fixed={
        **{f"{part}_bias": (False, False) for part in ("attention", "mlp", "norm", "classifier")},
        "decoder_bias": (True, True),
        "classifier_activation": ("gelu", "gelu"),
    },
    dropouts={
        **{f"{part}_dropout": "dropout" for part in ("embedding", "mlp", "classifier")},
        "attention_dropout": "attention_dropout",
    },
    prefix="model",
    modules={
        "embed": "~embeddings.tok_embeddings",
        "blocks/attention_norm": "~layers.#.attn_norm",
        QKV: "~layers.#.attn.Wqkv",
        "blocks/attention/out": "~layers.#.attn.Wo",
        "blocks/mlp_norm": "~layers.#.mlp_norm",
        "blocks/mlp/{gate,up}": "~layers.#.mlp.Wi",
        "blocks/mlp/down": "~layers.#.mlp.Wo",
        "final_norm": "~final_norm",
        "head": "decoder",
        "head/transform": "head.dense",
        "head/norm": "head.norm",
        "head/dense": "decoder",
        "classifier": "classifier",
    },
    in_layer=lambda _, layer: {} if layer else {"blocks/attention_norm": "~embeddings.norm"},
    read=_read,
    write=_write,
    assumed_ids={
        **dict.fromkeys(["bos_token_id", "cls_token_id"], 50_281),
        **dict.fromkeys(["eos_token_id", "sep_token_id"], 50_282),
        "pad_token_id": 50_283,
    },
)
FAMILIES = [
    Family(
        name="modernbert",
        model=ModernBERT,
        activation="gelu",
        norm_eps=1e-5,
        architectures=(MODERNBERT,),
        positions=("rotary",),
        gated_mlp=True,
        is_encoder=True,
        dynamic_masking=True,
        options=(*options.WINDOWS, "local_rotary_base", "pooling"),
        layer_pattern="GLL",
    )
]
