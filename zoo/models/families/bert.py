"""BERT: a post-norm encoder with a masked-token and a next-sentence head, or a classifier."""

from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from zoo.errors import UserError
from zoo.models import layers
from zoo.models.config import ModelConfig
from zoo.models.family import Architecture, Family
from zoo.models.layers.attention import Attention, Context
from zoo.models.layers.masks import Mask


class Block(nnx.Module):
    def __init__(self, config: ModelConfig, rngs: nnx.Rngs) -> None:
        self.dropout = config.dropout
        self.attention = Attention(config, rngs, out_std=layers.INIT_STD)
        self.attention_norm = layers.layer_norm(config, rngs)
        self.mlp = layers.MLP(config, rngs, out_std=layers.INIT_STD)
        self.mlp_norm = layers.layer_norm(config, rngs)

    def __call__(
        self, x: jax.Array, key: jax.Array | None, context: Context, cache: None
    ) -> tuple[jax.Array, None, None]:
        attended, _ = self.attention(x, key, context)
        x = self.attention_norm(layers.stream(x + layers.dropout(attended, self.dropout, key, 0)))
        return self.mlp_norm(x + layers.dropout(self.mlp(x), self.dropout, key, 1)), cache, None


class MaskedHead(layers.Head):
    def __init__(self, config: ModelConfig, rngs: nnx.Rngs) -> None:
        super().__init__(config, rngs)
        self.activation = config.activation_name
        self.transform = layers.linear({"embed": config.width, "hidden": config.width}, rngs)
        self.norm = layers.layer_norm(config, rngs)
        self.bias = nnx.Param(jnp.zeros(config.vocabulary), **layers.axes("vocabulary"))

    def __call__(self, x: jax.Array, embed: nnx.Embed) -> jax.Array:
        x = self.norm(layers.activate(self.activation, layers.stream(self.transform(x))))
        return super().__call__(x, embed) + self.bias[...]


class BERT(layers.Stacked):
    """A post-norm encoder: a classifier if `config.labels` is set, and else a masked-token model.

    Args:
      config: the model's shape, completed.
      rngs: the random streams for the weights.
    """

    def __init__(self, config: ModelConfig, rngs: nnx.Rngs) -> None:
        self.config, width = config, config.width
        self.embed = layers.token_embedding(config, rngs)
        if config.positions == "learned":
            rows = config.first_position + config.max_length
            self.position_embed = layers.embedding("position", rows, width, rngs)
        self.segment_embed = layers.embedding("segment", config.segment_count, width, rngs)
        self.embed_norm = layers.layer_norm(config, rngs)
        self.build_blocks(Block, [config] * config.layers, rngs)
        if config.labels or config.predicts_next_sentence:
            self.pooler = layers.served_as(
                "wide", layers.linear({"embed": width, "hidden": width}, rngs)
            )
        if config.labels:
            self.classifier = layers.linear({"hidden": width, "classes": len(config.labels)}, rngs)
        else:
            self.head = MaskedHead(config, rngs)
        if config.predicts_next_sentence:
            self.next_sentence = layers.linear({"hidden": width, "classes": 2}, rngs)

    def __call__(
        self,
        tokens: jax.Array,
        *,
        mask: jax.Array | None = None,
        segments: jax.Array | None = None,
        key: jax.Array | None = None,
        next_sentence: bool = False,
    ) -> Any:
        """Computes the logits of each token, or of each class.

        Args:
          tokens: the ids, `[batch, length]`.
          mask: `[batch, length]`, 0 at padding.
          segments: `[batch, length]`, each token's type; 0 by default.
          key: a PRNG key, which turns dropout on.
          next_sentence: whether to return `sentence_logits` too, as the second of a pair.

        Returns:
          Logits `[batch, length, vocabulary]`, or a classifier's `[batch, classes]`.
        """
        config = self.config
        if next_sentence and not config.predicts_next_sentence:
            raise UserError("this model has no next-sentence head; leave next_sentence out")
        x = self.features(tokens, mask=mask, segments=segments, key=key)
        if config.labels:
            pooled = layers.dropout(self._pool(x), config.dropout, key, config.layers + 1)
            return self.classifier(pooled)
        return (self.logits(x), self.sentence_logits(x)) if next_sentence else self.logits(x)

    def features(
        self,
        tokens: jax.Array,
        *,
        mask: jax.Array | None = None,
        segments: jax.Array | None = None,
        key: jax.Array | None = None,
    ) -> jax.Array:
        """The final hidden states, `[batch, length, width]`. The arguments are `__call__`'s."""
        config = self.config
        layers.check_length(config, tokens.shape[1])
        x = self.embed(tokens)
        x += self.segment_embed(jnp.zeros_like(tokens) if segments is None else segments)
        if config.positions == "learned":
            x += self.position_embed(self._position_rows(tokens))
        x = layers.dropout(self.embed_norm(x), config.dropout, key, config.layers)
        if mask is not None:  # a row of nothing but padding would give NaN
            mask = (mask != 0) | jnp.all(mask == 0, axis=1, keepdims=True)
        indices = jnp.arange(tokens.shape[1])
        context = Context(indices, indices, Mask(kept=mask))
        return self.run_blocks(x, key, context)[0]

    def logits(self, features: jax.Array) -> jax.Array:
        """Applies the masked-token head to `features`."""
        return self.head(layers.stream(features), self.embed)

    def sentence_logits(self, features: jax.Array) -> jax.Array:
        """Next-sentence logits, `[batch, 2]`. Class 0 means that the second text follows."""
        return self.next_sentence(self._pool(features))

    def _position_rows(self, tokens: jax.Array) -> jax.Array:
        return jnp.arange(tokens.shape[1])

    def _pool(self, x: jax.Array) -> jax.Array:
        return jnp.tanh(self.pooler(x[:, 0]))


# The modules that RoBERTa has too.
ENCODER = {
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
ARCHITECTURE = Architecture(
    model_type="bert",
    positions="learned",
    classes=("BertForMaskedLM", "BertForPreTraining", "BertForSequenceClassification", "BertModel"),
    keys={"segments": ("type_vocab_size", 2)},
    fixed={"position_embedding_type": ("absolute", "absolute"), "is_decoder": (False, False)},
    dropouts={
        "hidden_dropout_prob": "dropout",
        "attention_probs_dropout_prob": "attention_dropout",
    },
    prefix="bert",
    modules={
        **ENCODER,
        "head": "cls.predictions",
        "head/transform": "cls.predictions.transform.dense",
        "head/norm": "cls.predictions.transform.LayerNorm",
        "head/dense": "cls.predictions.decoder",
        "pooler": "~pooler.dense",
        "next_sentence": "cls.seq_relationship",
        "classifier": "classifier",
    },
)
FAMILIES = [
    Family(
        name="bert",
        model=BERT,
        activation="gelu",
        norm_eps=1e-12,
        architectures=(ARCHITECTURE,),
        is_encoder=True,
        segments=2,
        next_sentence=True,
    )
]
