"""Trains a stock NNX model under Collage, and looks at what the policy does."""

import jax
import jax.numpy as jnp
import optax
from flax import nnx

import policies


class Regressor(nnx.Module):
    def __init__(self, rngs: nnx.Rngs) -> None:
        self.hidden = nnx.Linear(8, 64, rngs=rngs)
        self.norm = nnx.LayerNorm(64, rngs=rngs)
        self.head = nnx.Linear(64, 1, rngs=rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        return self.head(nnx.gelu(self.norm(self.hidden(x))))[:, 0]


def loss_fn(model: Regressor, x: jax.Array) -> jax.Array:
    return jnp.mean((model(x) - jnp.sin(x[:, 0]) * x[:, 1]) ** 2)


policy = policies.get("collage_plus")
model, optimizer = policy.prepare(Regressor(nnx.Rngs(0)), optax.adamw(1e-3))


@nnx.jit
def step(model: Regressor, optimizer: nnx.Optimizer, x: jax.Array) -> tuple:
    loss, grads = policy.value_and_grad(loss_fn)(model, optimizer, x)
    descent = policies.descent(model, optimizer, grads)
    optimizer.update(model, grads)
    return loss, descent


x = jax.random.normal(jax.random.key(0), (256, 8))
print(policies.report(loss_fn, model, optimizer, x))
for index in range(201):
    loss, descent = step(model, optimizer, x)
    if index % 50 == 0:
        norm = descent.by_layer()["norm"]
        print(
            f"step {index}: loss {loss:.4f}; of the norm's updates {norm['lost_updates']:.0%} "
            f"are lost, and plain bfloat16 would lose {norm['lost_updates_high']:.0%}"
        )
