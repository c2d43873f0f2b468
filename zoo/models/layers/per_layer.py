"""Per-layer embeddings: each layer has a narrow embedding of each token, and gates it in.

Together their tables may outweigh the rest of a model. So each lies in its own block, where it is
loaded, sharded, looked up and updated a layer at a time, as any other matrix of the blocks is.
"""

import jax
import jax.numpy as jnp
from flax import nnx

from zoo.models.config import ModelConfig
from zoo.models.layers import common
from zoo.models.layers.mlp import activate
from zoo.models.placement import constrain


class PerLayerInputs(nnx.Module):
    """Projects the model's own embeddings to each layer's `Context.layer_input`."""

    def __init__(self, config: ModelConfig, rngs: nnx.Rngs) -> None:
        self.config = config
        sizes = {"embed": config.width, "hidden": config.layers * config.per_layer_width}
        # llama.cpp's quantizer leaves this matrix as it is.
        self.projection = common.served_as("wide", common.linear(sizes, rngs, bias=False))
        self.norm = nnx.RMSNorm(
            config.per_layer_width,
            epsilon=config.epsilon,
            scale_metadata=common.axes("hidden"),
            rngs=rngs,
        )

    def __call__(self, x: jax.Array) -> jax.Array:
        projected = self.projection(x) * self.config.width**-0.5
        inputs = self.norm(projected.reshape(*x.shape[:-1], self.config.layers, -1))
        return constrain(jnp.moveaxis(inputs, 2, 0), "layers", "batch", "length", "hidden")


class PerLayerEmbedding(nnx.Module):
    """A block's last branch. The residual stream gates the layer's own embedding of the tokens."""

    def __init__(self, config: ModelConfig, rngs: nnx.Rngs) -> None:
        self.config, width = config, config.per_layer_width
        self.embed = common.embedding("vocabulary", config.vocabulary, width, rngs)
        self.input_gate = common.linear({"embed": config.width, "hidden": width}, rngs, bias=False)
        self.projection = common.linear({"hidden": width, "embed": config.width}, rngs, bias=False)
        self.norm = common.rms_norm(config, rngs)

    def __call__(self, x: jax.Array, tokens: jax.Array, layer_input: jax.Array) -> jax.Array:
        own = common.stream(self.embed(tokens)) * self.config.per_layer_width**0.5
        gate = activate(self.config.activation_name, common.stream(self.input_gate(x)))
        return self.norm(common.stream(self.projection(gate * (own + layer_input) * 0.5**0.5)))
