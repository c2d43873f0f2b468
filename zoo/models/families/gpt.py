"""GPT: LayerNorm, biases and a plain MLP. With learned positions and a tied head it is GPT-2."""

from flax import nnx

from zoo.models import layers
from zoo.models.config import ModelConfig
from zoo.models.decoder import Decoder, Parts


class GPT(Decoder):
    def __init__(self, config: ModelConfig, rngs: nnx.Rngs) -> None:
        super().__init__(config, Parts(layers.layer_norm, layers.MLP, attention_bias=True), rngs)
