"""Which way to spend the 16 bits that `collage_6byte` has beside a bfloat16 weight.

python -m benchmarks.bit_splits WORKDIR

It records the gradients of the quality benchmark's fine-tuning from the model in WORKDIR, and
replays a third of them through a model of Adam under each layout. The figure is the drift.
"""

import sys
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from policies.numerics import blocking
from policies.numerics.noise import random_bits, uniform
from zoo import config
from zoo.config import optimizers
from zoo.training import init_from, loop


class Layout(NamedTuple):
    low: float  # bits of the low word
    first: float  # bits of the first moment, and the power of its codes
    power: float
    second: float  # bits of the second moment
    ratio: bool = True  # the first moment is in units of the second's root
    even: bool = True  # the weight's thresholds follow a low-discrepancy sequence
    feedback: bool = False  # the weight's rounding error goes into the first moment
    exact: bool = False


LAYOUTS = [
    Layout(0, 8, 4, 8, ratio=False, even=False),
    Layout(0, 8, 4, 8, ratio=False),
    Layout(0, 8, 4, 8, ratio=False, even=False, feedback=True),
    Layout(2, 6, 4, 8, ratio=False),
    Layout(2, 6, 2, 8),
    Layout(3, 5, 2, 8, even=False),
    Layout(3, 5, 2, 8),
    Layout(3, 5, 1, 8),
    Layout(3, 6, 2, 7),
    Layout(4, 4, 1, 8),
]


def in_blocks(tree: dict) -> np.ndarray:
    """Every third block of all tensors, as [32, blocks]."""
    rows = [
        jnp.moveaxis(x, axis, -1).reshape(-1, blocking.BLOCK)
        for x, (axis,) in map(blocking.fold, jax.tree.leaves(tree))
    ]
    return jnp.concatenate(rows)[::3].T


def record(workdir: str) -> tuple:
    keys = {"policy": "fp32", "init_from": workdir}
    trainer, dataset = loop.set_up(config.resolve("quality_finetune", keys))
    run = trainer.run
    state = trainer.start(0, init_from.first_weights(trainer))
    start, batches = in_blocks(trainer.weights(state)), dataset.train_batches(run.batch_size, 0, 0)

    @jax.jit
    def clipped_gradient(state: dict, batch: dict) -> jax.Array:
        _, grads = run.policy.value_and_grad(trainer.run.task.loss)(*trainer.objects(state), batch)
        norm = jnp.sqrt(sum(jnp.sum(grad**2) for grad in jax.tree.leaves(grads)))
        return in_blocks(grads) / jnp.maximum(norm / run.optimizer.clip_norm, 1)

    grads = []
    for _ in range(run.steps):
        grads.append(clipped_gradient(state, batch := next(batches)))
        state = trainer.step(state, batch, np.False_)[0]
    rates = optimizers.schedule(run.optimizer, run.steps)(jnp.arange(run.steps))
    return start, np.stack(grads), rates


def coded(value: jax.Array, top: jax.Array, power: jax.Array, threshold: jax.Array) -> jax.Array:
    scale = jnp.exp2(jnp.ceil(jnp.log2(jnp.abs(value).max(0) + 1e-30)))
    fraction = jnp.abs(value) / scale
    code = jnp.minimum(jnp.floor(fraction ** (1 / power) * top), top - 1)
    below, above = (code / top) ** power, ((code + 1) / top) ** power
    return (
        jnp.sign(value)
        * scale
        * jnp.where(fraction - below > threshold * (above - below), above, below)
    )


@jax.jit
def replay(layout: Layout, start: jax.Array, grads: jax.Array, rates: jax.Array) -> jax.Array:
    def step(state: tuple, inputs: tuple) -> tuple:
        (weight, first, second), (count, grad, rate) = state, inputs

        def threshold(role: str, decays: bool = True) -> jax.Array:
            return uniform(
                random_bits(jnp.uint32(0), count, "", grad.shape, role=role, decays=decays)
            )

        first, second = 0.9 * first + 0.1 * grad, 0.999 * second + 0.001 * grad**2
        gain = rate / (1 - 0.9**count) / (jnp.sqrt(second / (1 - 0.999**count)) + 1e-8)
        exact = (weight := weight - gain * first), first, second

        place = jnp.exp2(jnp.floor(jnp.log2(jnp.abs(weight) + 1e-30)) - 7 - layout.low)
        noise = jnp.where(layout.even, threshold("weight", decays=False), threshold("weight"))
        rounded = jnp.floor(weight / place + 0.9999 * noise) * place
        first += jnp.where(layout.feedback & (rate > 0), (rounded - weight) / (9 * gain), 0)
        unit = jnp.where(layout.ratio, jnp.sqrt(second) + 1e-20, 1)
        first = unit * coded(
            first / unit, 2 ** (layout.first - 1) - 1, layout.power, threshold("first")
        )
        second = jnp.maximum(
            coded(second, 2**layout.second - 1, 8, threshold("second")), second / 1000
        )
        return jax.tree.map(
            lambda a, b: jnp.where(layout.exact, a, b), exact, (rounded, first, second)
        ), None

    return jax.lax.scan(
        step, (start, 0 * start, 0 * start), (jnp.arange(1, len(rates) + 1), grads, rates)
    )[0][0]


def main(workdir: str) -> None:
    recorded = jax.device_put(record(workdir))
    reference = replay(LAYOUTS[0]._replace(exact=True), *recorded)
    for layout in LAYOUTS:
        distance = jnp.linalg.norm(replay(layout, *recorded) - reference)
        print(f"{distance / jnp.linalg.norm(reference - recorded[0]):.3f}  {layout}", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
