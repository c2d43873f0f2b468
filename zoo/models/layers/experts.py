"""A mixture of experts that drops no token, and computes only each token's chosen experts."""

from __future__ import annotations

import functools
import math
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax.ad_checkpoint import checkpoint_name

import policies
from zoo.models import placement
from zoo.models.config import ModelConfig
from zoo.models.layers import dispatch, expert_shards, loops, routing
from zoo.models.layers.common import INIT_STD, axes, linear
from zoo.models.layers.expert_shards import Split, ways
from zoo.models.layers.mlp import GatedMLP, activate

if TYPE_CHECKING:
    from jaxtyping import Array, Float, Int

# `remat=matmuls` saves the values of this name, since JAX doesn't know a grouped matmul for one.
PRODUCT = "expert_product"
_PRODUCTS = jax.checkpoint_policies.save_only_these_names(PRODUCT)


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
            owners = (jnp.arange(rows.shape[0])[:, None] >= sizes.cumsum()).sum(1)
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
        where = placement.current.value
        if where is None or where.mesh.size == 1:
            y = self._in_tiles(Split(), x, *routes)
        else:
            y = expert_shards.run(where, Experts._in_tiles, self, x, *routes)
        return checkpoint_name(y, PRODUCT)

    def gated(self, gate: jax.Array, up: jax.Array) -> jax.Array:
        """The hidden values, from the results of the two inward layers."""
        return activate(self.config.activation_name, gate) * up

    def _in_tiles(
        self, split: Split, x: jax.Array, chosen: jax.Array, weights: jax.Array
    ) -> jax.Array:
        """One device's work. Tiles bound a long row's memory, and the tokens that it gathers."""
        config, feed = self.config, functools.partial(self._exchanged, split)
        # Zeros fill the last tile. With the experts counted from 1, they go to none.
        arrays = [each.reshape(1, -1, each.shape[-1]) for each in (x, chosen + 1, weights)]
        if jax.export.is_symbolic_dim(tokens := arrays[0].shape[1]):
            return feed(*arrays).reshape(x.shape)
        widest = config.active_experts * max(self.up.kernel.shape[1:])
        size = math.ceil(loops.tile_length(config, 1, tokens, widest) / ways(split.exchanged))
        kept = None if config.remat == "full" else _PRODUCTS
        return loops.in_blocks(feed, size, *arrays, kept=kept).reshape(x.shape)

    def _exchanged(self, split: Split, *tile: jax.Array) -> jax.Array:
        """The results for a tile, `[1, tokens, ...]`, from the experts on all devices."""
        if not split.exchanged:
            return self._feed(split, *(each[0] for each in tile))[None]
        gathered = (jax.lax.all_gather(each[0], split.exchanged, tiled=True) for each in tile)
        return jax.lax.psum_scatter(self._feed(split, *gathered), split.exchanged, tiled=True)[None]

    def _feed(self, split: Split, x: jax.Array, chosen: jax.Array, weights: jax.Array) -> jax.Array:
        """What this device's experts add to each of the tokens `x`. `chosen` counts from 1."""
        count = self.up.kernel.shape[0]
        first = 1 + (count * jax.lax.axis_index(split.experts) if split.experts else 0)
        order = dispatch.by_expert(chosen - first, count)
        rows, weights = order.rows_of(x), order.sorted(weights)

        # Where several devices each compute a part of a sum, each adds its share of the bias.
        def inward(layer: GroupedDense) -> jax.Array:
            if not split.embed:
                return layer(rows, order.sizes)
            return jax.lax.psum(layer(rows, order.sizes, 1 / ways(split.embed)), split.embed)

        # `down` is linear, so the weights may come before it. The backward pass then needs none of
        # its results, which are the layer's largest array.
        hidden = self.gated(inward(self.gate), inward(self.up)) * weights
        return order.summed(self.down(hidden, order.sizes, weights / ways(split.mlp)))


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
