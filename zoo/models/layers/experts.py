"""A mixture of experts that drops no token, and computes only each token's chosen experts."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax.ad_checkpoint import checkpoint_name

import policies
from zoo.models.config import ModelConfig
from zoo.models.layers import dispatch, loops, routing
from zoo.models.layers.common import INIT_STD, axes, linear
from zoo.models.layers.mlp import GatedMLP, activate

if TYPE_CHECKING:
    from jaxtyping import Array, Float, Int

# `remat=matmuls` saves the values of this name, since JAX doesn't know a grouped matmul for one.
PRODUCT = "expert_product"


class GroupedDense(nnx.Module):
    """A dense layer for each expert, from the first axis in `sizes` to the second."""

    lora: Any = None  # an adapter, if `lora.adapt` gave it one. It is called with `rows, sizes`.

    def __init__(
        self, experts: int, sizes: dict[str, int], rngs: nnx.Rngs, *, bias: bool, std: float
    ) -> None:
        (first, inputs), (second, outputs) = sizes.items()
        kernel = nnx.initializers.normal(std)(rngs.params(), (experts, inputs, outputs))
        self.kernel = nnx.Param(kernel, **axes("experts", first, second))
        zeros = jnp.zeros((experts, outputs))
        self.bias = nnx.Param(zeros, **axes("experts", second)) if bias else None

    def __call__(
        self, rows: Float[Array, "rows inputs"], sizes: Int[Array, " experts"], bias_scale: Any = 1
    ) -> Float[Array, "rows outputs"]:
        """`rows` are sorted by expert. Those past `sizes.sum()` give zeros."""
        outputs = policies.grouped_matmul(rows, self.kernel[...], sizes)
        if self.lora is not None:
            outputs += self.lora(rows, sizes)
        if self.bias is not None:
            owners = (jnp.arange(len(rows))[:, None] >= sizes.cumsum()).sum(1)
            outputs += bias_scale * self.bias[...].at[owners].get(mode="fill", fill_value=0)
        return checkpoint_name(outputs, PRODUCT)


class Experts(nnx.Module):
    """The routed experts: a gated MLP each. For another gate, a subclass overrides `gated`."""

    def __init__(
        self, config: ModelConfig, rngs: nnx.Rngs, *, out_std: float, bias: bool = False
    ) -> None:
        self.config = config
        inward = {"embed": config.width, "mlp": config.routed_width}
        outward = {"mlp": config.routed_width, "embed": config.width}
        self.gate = GroupedDense(config.experts, inward, rngs, bias=bias, std=INIT_STD)
        self.up = GroupedDense(config.experts, inward, rngs, bias=bias, std=INIT_STD)
        self.down = GroupedDense(config.experts, outward, rngs, bias=bias, std=out_std)

    def __call__(
        self, x: Float[Array, "batch length embed"], routes: routing.Routing
    ) -> Float[Array, "batch length embed"]:
        """The weighted sum of the results of each token's experts; zeros at padding."""
        return checkpoint_name(loops.in_tiles(self._feed, self.config, x, *routes), PRODUCT)

    def gated(self, gate: jax.Array, up: jax.Array) -> jax.Array:
        """The hidden values, from the results of the two inward layers."""
        return activate(self.config.activation_name, gate) * up

    def _feed(self, x: jax.Array, chosen: jax.Array, weights: jax.Array) -> jax.Array:
        tokens, chosen, weights = (
            each.reshape(-1, each.shape[-1]) for each in (x, chosen, weights)
        )
        order = dispatch.by_expert(chosen, self.config.experts)
        rows, weights = order.rows_of(tokens), order.sorted(weights)
        hidden = self.gated(self.gate(rows, order.sizes), self.up(rows, order.sizes))
        # `down` is linear, so the weights may come before it. The backward pass then needs none of
        # its results, which are the layer's largest array.
        return order.summed(self.down(hidden * weights, order.sizes, weights)).reshape(x.shape)


class MixtureOfExperts(nnx.Module):
    """A router and its experts, which a block calls as `y, load = mlp(x, is_token)`.

    With `model.shared_expert_width`, every token also passes a dense MLP, behind a sigmoid gate.
    """

    def __init__(
        self,
        config: ModelConfig,
        rngs: nnx.Rngs,
        *,
        out_std: float,
        bias: bool = False,
        experts: type[Experts] = Experts,
    ) -> None:
        if not config.experts:
            raise config.error("experts", f"must be at least 1 for {config.family}")
        self.config = config
        self.router = routing.router(config, rngs, bias=bias)
        self.experts = experts(config, rngs, out_std=out_std, bias=bias)
        if config.shared_expert_width:
            self.shared = GatedMLP(config, rngs, out_std=out_std, width=config.shared_expert_width)
            self.shared_gate = linear({"embed": config.width, "choices": 1}, rngs, bias=False)

    def __call__(self, x: jax.Array, is_token: jax.Array) -> tuple[jax.Array, routing.Load]:
        routes, load = routing.route(self.config, self.router(x), is_token)
        y = self.experts(x, routes)
        if self.config.shared_expert_width:
            y += jax.nn.sigmoid(self.shared_gate(x)) * self.shared(x)
        return y, load
