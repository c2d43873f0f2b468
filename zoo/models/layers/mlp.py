"""A block's feed-forward layer, plain or gated."""

import functools
from collections.abc import Callable

import jax
from flax import nnx

from policies import scaling
from zoo.models.config import ModelConfig
from zoo.models.layers.common import linear
from zoo.models.layers.loops import in_tiles
from zoo.models.placement import constrain

ACTIVATIONS: dict[str, Callable[[jax.Array], jax.Array]] = {
    "gelu": functools.partial(jax.nn.gelu, approximate=False),
    "gelu_tanh": jax.nn.gelu,
    "relu": jax.nn.relu,
    "silu": jax.nn.silu,
}


def activate(name: str, x: jax.Array) -> jax.Array:
    return scaling.activation(ACTIVATIONS[name])(x)


class MLP(nnx.Module):
    def __init__(self, config: ModelConfig, rngs: nnx.Rngs, *, out_std: float) -> None:
        self.config = config
        self.up = linear({"embed": config.width, "mlp": config.mlp_width}, rngs)
        self.down = linear({"mlp": config.mlp_width, "embed": config.width}, rngs, std=out_std)

    def __call__(self, x: jax.Array) -> jax.Array:
        def feed(x: jax.Array) -> jax.Array:
            hidden = constrain(self.up(x), "batch", "length", "mlp")
            return self.down(activate(self.config.activation_name, hidden))

        return in_tiles(feed, self.config, x)


class GatedMLP(nnx.Module):
    def __init__(
        self, config: ModelConfig, rngs: nnx.Rngs, *, out_std: float, width: int = 0
    ) -> None:
        """`width` is the hidden size; 0 for `model.mlp_width`."""
        self.config = config
        inward = {"embed": config.width, "mlp": width or config.mlp_width}
        outward = {"mlp": width or config.mlp_width, "embed": config.width}
        self.gate = linear(inward, rngs, bias=False)
        self.up = linear(inward, rngs, bias=False)
        self.down = linear(outward, rngs, bias=False, std=out_std)

    def __call__(self, x: jax.Array) -> jax.Array:
        def feed(x: jax.Array) -> jax.Array:
            gate, up = (constrain(f(x), "batch", "length", "mlp") for f in (self.gate, self.up))
            return self.down(activate(self.config.activation_name, gate) * up)

        return in_tiles(feed, self.config, x)
