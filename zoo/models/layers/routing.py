"""The router of a mixture of experts: its choice for each token, and the balance of its choices."""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jax.ad_checkpoint import checkpoint_name

from zoo.models import placement
from zoo.models.config import ModelConfig
from zoo.models.layers.common import INIT_STD, axes

if TYPE_CHECKING:
    from jaxtyping import Array, Bool, Float, Int

# Every `model.remat` saves the value of this name. A recomputed logit may round differently, and
# where two nearly tie, the backward pass would then train an expert that the token never met.
CHOSEN = "chosen_experts"


class Routing(NamedTuple):
    """Each token's experts, and the weights of their results.

    Padding has the number of experts in place of each choice, and so goes to none.
    """

    chosen: Int[Array, "batch length active"]
    weights: Float[Array, "batch length active"]

    def scaled_by(self, scales: Float[Array, " experts"]) -> Routing:
        """This routing, with each weight multiplied by its expert's scale."""
        return self._replace(weights=self.weights * _picked(scales, self.chosen))


class Load(NamedTuple):
    """What a router did, as means over the tokens. A model's `Load` has a row for each router."""

    shares: Float[Array, "*layers experts"]  # the share of the tokens that each expert was given
    probabilities: Float[Array, "*layers experts"]


def router(config: ModelConfig, rngs: nnx.Rngs, *, bias: bool = False) -> nnx.Linear:
    """The layer that gives each expert a logit. Name it `router`, so that policies keep it wide."""
    return nnx.Linear(
        config.width,
        config.experts,
        use_bias=bias,
        kernel_init=nnx.initializers.normal(INIT_STD),
        kernel_metadata=axes("embed", "choices"),
        bias_metadata=axes("choices"),
        rngs=rngs,
    )


def route(
    config: ModelConfig,
    logits: Float[Array, "batch length experts"],
    is_token: Bool[Array, "batch length"],
) -> tuple[Routing, Load]:
    """Chooses the experts with the largest logits, and weights them by their probabilities."""
    logits, is_token = logits.astype(jnp.float32), is_token[..., None]
    best = _largest(jax.lax.stop_gradient(logits), config.active_experts)
    chosen = checkpoint_name(jnp.where(is_token, best, config.experts), CHOSEN)
    probabilities = jax.nn.softmax(logits)
    if config.renormalize_experts:
        weights = jax.nn.softmax(_picked(logits, chosen))
    else:
        weights = _picked(probabilities, chosen)
    tokens = jnp.maximum(is_token.sum(), 1)
    totals = counts(chosen, config.experts), jnp.where(is_token, probabilities, 0).sum((0, 1))
    return Routing(chosen, weights), Load(*(total / tokens for total in totals))


def counts(chosen: jax.Array, experts: int) -> Int[Array, " experts"]:
    """How often each expert is in `chosen`."""
    return (chosen[..., None] == jnp.arange(experts)).sum(range(chosen.ndim))


def balance_metrics(config: ModelConfig, load: Load) -> dict[str, jax.Array]:
    """The balance loss with its coefficient, and the load in the layers where it is least even.

    As in `transformers`, the loss pools all layers before it takes the product. So layers that
    favour different experts hide each other there, and only the other two metrics show them.
    It counts all tokens of a microbatch but padding, on any mesh.
    """
    shares, probabilities = (each.mean(0) for each in load)
    return {
        "balance_loss": config.balance_weight * config.experts * jnp.sum(shares * probabilities),
        "expert_load": load.shares.max() * config.experts / config.active_experts,
        "idle_experts": (load.shares == 0).mean(1).max(),
    }


def _largest(logits: jax.Array, count: int) -> jax.Array:
    """The indices of each token's `count` largest logits."""

    def indices(logits: jax.Array) -> jax.Array:
        return jax.lax.top_k(logits, count)[1]

    where = placement.current.value
    if where is None or where.mesh.size == 1:
        return indices(logits)
    # XLA doesn't partition `top_k`, and would gather all tokens' logits on every device.
    rows = where.spec(logits.shape[:1], "batch")
    return jax.shard_map(indices, mesh=where.mesh, in_specs=rows, out_specs=rows)(logits)


def _picked(values: Float[Array, "*at experts"], chosen: jax.Array) -> jax.Array:
    """The values of the chosen experts. It is a masked sum, whose gradient needs no scatter."""
    is_chosen = chosen[..., None] == jnp.arange(values.shape[-1])
    return jnp.where(is_chosen, values[..., None, :], 0).sum(-1)
