"""Models made of stock Flax layers, which know nothing of policies."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
from flax import nnx

WIDTH, VOCABULARY, LENGTH = 32, 24, 8
TOKENS = jax.random.randint(jax.random.key(0), (4, LENGTH + 1), 0, VOCABULARY)
IMAGES = jax.random.normal(jax.random.key(1), (4, 6, 6, 3))


class Block(nnx.Module):
    def __init__(self, rngs, dropout):
        self.norm = nnx.LayerNorm(WIDTH, rngs=rngs)
        self.attention = nnx.MultiHeadAttention(2, WIDTH, decode=False, rngs=rngs)
        self.mlp_norm = nnx.RMSNorm(WIDTH, rngs=rngs)
        self.up = nnx.LinearGeneral(WIDTH, (2, WIDTH), rngs=rngs)
        self.down = nnx.Einsum("btgh,ghd->btd", (2, WIDTH, WIDTH), (WIDTH,), rngs=rngs)
        self.dropout = nnx.Dropout(dropout, rngs=rngs)

    def __call__(self, x):
        x = x + self.attention(self.norm(x), mask=nnx.make_causal_mask(x[..., 0]))
        return x + self.dropout(self.down(nnx.gelu(self.up(self.mlp_norm(x)))))


class Transformer(nnx.Module):
    """Scanned and rematerialised, with a tied head, a bare `@` and a float32 table."""

    MATMULS = 10

    def __init__(self, seed=0, dropout=0.0, layers=2):
        rngs = nnx.Rngs(seed)
        self.embed = nnx.Embed(VOCABULARY, WIDTH, rngs=rngs)
        self.blocks = nnx.vmap(lambda key: Block(nnx.Rngs(key), dropout))(
            jax.random.split(rngs(), layers)
        )
        self.mix = nnx.Param(jnp.eye(WIDTH) * 1.001)
        self.positions = nnx.Variable(jnp.sin(jnp.arange(LENGTH * WIDTH).reshape(LENGTH, WIDTH)))
        self.calls = nnx.Variable(jnp.int32(0))

    def __call__(self, tokens):
        self.calls[...] += 1
        x = self.embed(tokens) + 0.1 * self.positions[...]
        layer = nnx.remat(lambda x, block: block(x))
        x = nnx.scan(layer, in_axes=(nnx.Carry, 0), out_axes=nnx.Carry)(x, self.blocks)
        return self.embed.attend(x @ self.mix[...])


class ConvNet(nnx.Module):
    def __init__(self):
        rngs = nnx.Rngs(0)
        self.conv = nnx.Conv(3, 8, (3, 3), rngs=rngs)
        self.norm = nnx.BatchNorm(8, rngs=rngs)
        self.group_norm = nnx.GroupNorm(8, 2, rngs=rngs)
        self.head = nnx.Linear(8, 5, rngs=rngs)

    def __call__(self, images):
        x = nnx.max_pool(nnx.relu(self.norm(self.conv(images))), (2, 2), (2, 2))
        return self.head(self.group_norm(x).mean((1, 2)))


class LinenTransformer(nn.Module):
    @nn.compact
    def __call__(self, tokens):
        embed = nn.Embed(VOCABULARY, WIDTH, name="embed")
        x = embed(tokens)
        mask = nn.make_causal_mask(tokens)
        x = x + nn.MultiHeadDotProductAttention(2, name="attention")(nn.LayerNorm()(x), mask=mask)
        x = nn.BatchNorm(use_running_average=False)(nn.Conv(WIDTH, (3,), padding="CAUSAL")(x))
        init = nn.with_partitioning(nn.initializers.lecun_normal(), (None, None))
        return embed.attend(nn.silu(nn.remat(nn.Dense)(WIDTH, kernel_init=init, name="dense")(x)))


def token_loss(model, tokens):
    logits = model(tokens[:, :-1])
    return optax.softmax_cross_entropy_with_integer_labels(logits, tokens[:, 1:]).mean()


def image_loss(model, images):
    return jnp.mean((model(images) - 1) ** 2)
