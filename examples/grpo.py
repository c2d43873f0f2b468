"""Teaches a tiny model to count by GRPO (arXiv 2402.03300), from rewards alone."""

import jax
import numpy as np
import optax
from flax import nnx

import zoo

DIGITS, GROUP, ANSWER = 10, 16, 4  # GROUP answers of ANSWER tokens are drawn for each prompt.


def rewards_of(texts: np.ndarray) -> np.ndarray:
    """The share of an answer's digits that are one more than the digit before."""
    return (np.diff(texts) % DIGITS == 1).mean(axis=1)


def advantages_of(rewards: np.ndarray) -> np.ndarray:
    """How much better each answer is than the others to its prompt."""
    groups = rewards.reshape(-1, GROUP)
    centred = groups - groups.mean(axis=1, keepdims=True)
    return (centred / (groups.std(axis=1, keepdims=True) + 1e-4)).ravel()


def loss(model: zoo.models.Decoder, batch: dict, key: jax.Array) -> jax.Array:
    """Each batch serves one step, so GRPO's probability ratio is 1 and needs no clipping."""
    logits = model(batch["texts"][:, :-1]).astype("float32")
    surprise = optax.softmax_cross_entropy_with_integer_labels(logits, batch["texts"][:, 1:])
    return (batch["advantages"][:, None] * surprise).mean()


config = zoo.models.ModelConfig(family="llama", layers=1, width=32, heads=2)
model = zoo.models.build(config.completed(DIGITS, length=8), nnx.Rngs(0))
trainer = zoo.Trainer(model, optax.adam(3e-3), policy="collage_plus", loss=loss)
prompts = [[digit] for digit in range(DIGITS) for _ in range(GROUP)]

for step in range(81):
    # The loss takes the model's own probabilities, so the answers are drawn at temperature 1.
    answers = zoo.generate(trainer.model, prompts, tokens=ANSWER, temperature=1, seed=step)
    texts = np.hstack([prompts, answers])
    rewards = rewards_of(texts)
    trainer.step({"texts": texts, "advantages": advantages_of(rewards)})
    if step % 20 == 0:
        print(f"step {step:3}  reward {rewards.mean():.2f}")
