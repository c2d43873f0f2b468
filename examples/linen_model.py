"""Trains a stock Linen model in 7 bytes a parameter, with its head kept in float32."""

import flax.linen as nn
import jax
import optax

import policies


class Classifier(nn.Module):
    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        x = nn.relu(nn.LayerNorm()(nn.Dense(256)(x)))
        return nn.Dense(4, name="head")(x)


def loss_fn(params: dict, x: jax.Array) -> jax.Array:
    logits = Classifier().apply(params, x)
    return optax.softmax_cross_entropy_with_integer_labels(logits, x[:, :4].argmax(1)).mean()


x = jax.random.normal(jax.random.key(0), (256, 64))
params = Classifier().init(jax.random.key(1), x)

policy = policies.get("collage_8bit").replace(overrides={"head": {"param_dtype": "float32"}})
tx = policy.wrap(optax.adamw(1e-3))
state = tx.init(params)  # before the cast, so that the low words keep the remainder
params = policy.cast(params)


@jax.jit
def step(params: dict, state: policies.PolicyState, x: jax.Array) -> tuple:
    loss, grads = policy.value_and_grad(loss_fn)(params, state, x)
    return *policy.update(tx, grads, state, params), loss


for index in range(101):
    params, state, loss = step(params, state, x)
    if index % 25 == 0:
        print(f"step {index}: loss {loss:.4f}")
print(f"{policies.memory(params, state).bytes_per_parameter:.2f} bytes a parameter")
