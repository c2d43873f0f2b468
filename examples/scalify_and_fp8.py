"""Trains a stock NNX attention block in scaled float16, and then with fp8 matmuls."""

import jax
import jax.numpy as jnp
import optax
from flax import nnx

import policies


class Block(nnx.Module):
    def __init__(self, rngs: nnx.Rngs) -> None:
        self.norm = nnx.LayerNorm(32, rngs=rngs)
        self.attention = nnx.MultiHeadAttention(2, 32, decode=False, rngs=rngs)
        self.head = nnx.Linear(32, 32, rngs=rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        return self.head(x + self.attention(self.norm(x)))


def loss_fn(model: Block, x: jax.Array) -> jax.Array:
    return jnp.mean((model(x) - x.mean(1, keepdims=True)) ** 2)


def train(policy: policies.Policy, x: jax.Array) -> tuple[Block, nnx.Optimizer]:
    model, optimizer = policy.prepare(Block(nnx.Rngs(0)), optax.adamw(3e-3), example=x)

    @nnx.jit
    def step(model: Block, optimizer: nnx.Optimizer, x: jax.Array) -> jax.Array:
        loss, grads = policy.value_and_grad(loss_fn)(model, optimizer, x)
        optimizer.update(model, grads)
        return loss

    losses = [step(model, optimizer, x) for _ in range(100)]
    print(f"first loss {losses[0]:.4f}, last loss {losses[-1]:.4f}")
    return model, optimizer


x = jax.random.normal(jax.random.key(0), (16, 8, 32))
print("Scalify, with no scale on the loss:")
train(policies.get("scalify_fp16_master"), x)

print("Collage, with every matmul in fp8 under delayed scaling:")
fp8 = policies.get("collage_plus").replace(fp8=policies.Fp8(scaling="delayed"))
model, optimizer = train(fp8, x)
measure = nnx.jit(lambda model, optimizer: policies.fp8_rates(loss_fn, model, optimizer, x))
print(measure(model, optimizer).by_tensor()["head/kernel/gradient"])
