"""GPT: a pre-norm causal transformer."""

import jax
import jax.numpy as jnp
from flax import nnx

from zoo.errors import UserError
from zoo.models import layers
from zoo.models.config import ModelConfig


class Block(nnx.Module):
    def __init__(self, config: ModelConfig, rngs: nnx.Rngs) -> None:
        out_std = layers.INIT_STD / (2 * config.layers) ** 0.5
        self.dropout = config.dropout
        self.attention_norm = layers.layer_norm(config.width, rngs)
        self.attention = layers.Attention(config, rngs, out_std=out_std)
        self.mlp_norm = layers.layer_norm(config.width, rngs)
        self.mlp = layers.MLP(config, rngs, out_std=out_std)

    def __call__(self, x: jax.Array, key: jax.Array | None, positions: jax.Array) -> jax.Array:
        x += layers.dropout(self.attention(self.attention_norm(x), positions), self.dropout, key, 0)
        return x + layers.dropout(self.mlp(self.mlp_norm(x)), self.dropout, key, 1)


class Head(nnx.Module):
    """A module even when it is tied, so that an override can name it."""

    def __init__(self, config: ModelConfig, rngs: nnx.Rngs) -> None:
        sizes = {"embed": config.width, "vocabulary": config.vocabulary}
        self.dense = None if config.tied_head else layers.linear(sizes, rngs, bias=False)

    def __call__(self, x: jax.Array, embed: nnx.Embed) -> jax.Array:
        return embed.attend(x) if self.dense is None else self.dense(x)


class GPT(nnx.Module):
    def __init__(self, config: ModelConfig, rngs: nnx.Rngs) -> None:
        self.config = config
        self.embed = layers.embedding("vocabulary", config.vocabulary, config.width, rngs)
        if config.positions == "learned":
            self.position_embed = layers.embedding(
                "position", config.max_length, config.width, rngs
            )
        self.blocks = layers.stack(lambda rngs: Block(config, rngs), config.layers, rngs)
        self.final_norm = layers.layer_norm(config.width, rngs)
        self.head = Head(config, rngs)

    def __call__(self, tokens: jax.Array, *, key: jax.Array | None = None) -> jax.Array:
        """Logits [batch, length, vocabulary] for `tokens` [batch, length]. `key` turns dropout on."""
        config, length = self.config, tokens.shape[1]
        positions = jnp.arange(length)
        x = self.embed(tokens)
        if config.positions == "learned":
            if length > config.max_length:
                raise UserError(f"the model has {config.max_length} positions, not {length}")
            x += self.position_embed(positions)
        x = layers.dropout(x, config.dropout, key, config.layers)
        x = layers.scan(self.blocks, config, x, key, positions)
        return self.head(self.final_norm(x), self.embed)
