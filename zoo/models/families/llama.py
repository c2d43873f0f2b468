"""LLaMA: RMSNorm, SwiGLU, rotary positions, grouped queries and no biases."""

import jax
from flax import nnx

from zoo.models import layers
from zoo.models.config import ModelConfig
from zoo.models.decoder import Decoder, Parts
from zoo.models.placement import constrain


class GatedMLP(nnx.Module):
    def __init__(self, config: ModelConfig, rngs: nnx.Rngs, *, out_std: float) -> None:
        self.activation = config.activation_name
        inward = {"embed": config.width, "mlp": config.mlp_width}
        outward = {"mlp": config.mlp_width, "embed": config.width}
        self.gate = layers.linear(inward, rngs, bias=False)
        self.up = layers.linear(inward, rngs, bias=False)
        self.down = layers.linear(outward, rngs, bias=False, std=out_std)

    def __call__(self, x: jax.Array) -> jax.Array:
        gate, up = (constrain(f(x), "batch", "length", "mlp") for f in (self.gate, self.up))
        return self.down(layers.activate(self.activation, gate) * up)


class LLaMA(Decoder):
    def __init__(self, config: ModelConfig, rngs: nnx.Rngs) -> None:
        super().__init__(config, Parts(layers.rms_norm, GatedMLP, attention_bias=False), rngs)
