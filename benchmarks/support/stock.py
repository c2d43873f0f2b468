"""The zoo's GPT as it is usually written: stock Flax layers, float32 weights, `optax.adamw`."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax
from flax import nnx

from zoo.models import ModelConfig
from zoo.models.layers import rotary


class Block(nnx.Module):
    def __init__(self, config: ModelConfig, dtype: str, rngs: nnx.Rngs) -> None:
        def attention(query: jax.Array, key: jax.Array, value: jax.Array, **options) -> jax.Array:
            if config.positions == "rotary":
                positions = jnp.arange(query.shape[1])
                query, key = (rotary.rotated(config, False, x, positions) for x in (query, key))
            attend = functools.partial(nnx.dot_product_attention, **options)
            if config.attention == "blockwise":  # which keeps no scores either
                attend = jax.checkpoint(attend)
            return attend(query, key, value)

        width, common = config.width, {"dtype": dtype, "rngs": rngs}
        self.attention_norm, self.mlp_norm = (nnx.LayerNorm(width, **common) for _ in range(2))
        self.attention = nnx.MultiHeadAttention(
            config.heads, width, attention_fn=attention, decode=False, keep_rngs=False, **common
        )
        self.up = nnx.Linear(width, config.mlp_width, **common)
        self.down = nnx.Linear(config.mlp_width, width, **common)

    def __call__(self, x: jax.Array) -> jax.Array:
        x += self.attention(self.attention_norm(x), is_causal=True)
        return x + self.down(nnx.gelu(self.up(self.mlp_norm(x))))


class GPT(nnx.Module):
    def __init__(self, config: ModelConfig, dtype: str, scanned: bool, rngs: nnx.Rngs) -> None:
        self.embed = nnx.Embed(config.vocabulary, config.width, dtype=dtype, rngs=rngs)
        self.positions = None
        if config.positions == "learned":
            self.positions = nnx.data(
                nnx.Embed(config.max_length, config.width, dtype=dtype, rngs=rngs)
            )
        keys = jax.random.split(rngs(), config.layers)

        def block(key: jax.Array) -> Block:
            return Block(config, dtype, nnx.Rngs(key))

        self.blocks = nnx.vmap(block)(keys) if scanned else nnx.Sequential(*map(block, keys))
        self.norm = nnx.LayerNorm(config.width, dtype=dtype, rngs=rngs)
        self.head = None
        if not config.tied_head:
            sizes = (config.width, config.vocabulary)
            self.head = nnx.data(nnx.Linear(*sizes, use_bias=False, dtype=dtype, rngs=rngs))
        self.remat = config.remat != "none"

    def __call__(self, tokens: jax.Array) -> jax.Array:
        x = self.embed(tokens)
        if self.positions is not None:
            x += self.positions(jnp.arange(tokens.shape[1]))

        def layer(x: jax.Array, block: Block) -> jax.Array:
            return block(x)

        scanned = not isinstance(self.blocks, nnx.Sequential)
        if self.remat:
            layer = nnx.remat(layer, prevent_cse=not scanned)
        if scanned:
            x = nnx.scan(layer, out_axes=nnx.Carry)(x, self.blocks)
        else:
            for block in self.blocks.layers:
                x = layer(x, block)
        return (self.head or self.embed.attend)(self.norm(x))


def make_step(
    config: ModelConfig,
    tx: optax.GradientTransformation,
    *,
    scanned: bool = True,
) -> tuple[Callable[[list, dict], tuple[list, jax.Array]], Callable[[], list]]:
    """`step(state, batch) -> (state, loss)`, and a function that makes the first state."""

    def model() -> GPT:
        return GPT(config, "bfloat16", scanned, nnx.Rngs(0))

    def start() -> tuple[nnx.State, Any]:
        params = nnx.state(model())
        return params, tx.init(params)

    graphdef = nnx.graphdef(nnx.eval_shape(model))
    structure = jax.tree.structure(jax.eval_shape(start))

    def loss_fn(params: nnx.State, batch: dict) -> jax.Array:
        logits = nnx.merge(graphdef, params)(batch["inputs"]).astype(jnp.float32)
        return optax.softmax_cross_entropy_with_integer_labels(logits, batch["targets"]).mean()

    def step(leaves: list, batch: dict) -> tuple[list, jax.Array]:
        params, state = structure.unflatten(leaves)
        loss, grads = jax.value_and_grad(loss_fn)(params, batch)
        updates, state = tx.update(grads, state, params)
        return jax.tree.leaves((optax.apply_updates(params, updates), state)), loss

    return step, lambda: jax.tree.leaves(start())
