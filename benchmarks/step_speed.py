"""A whole step under each preset, beside stock Flax and Optax with bfloat16 compute.

python -m benchmarks.step_speed [CONFIG [PRESET ...]]
"""

import sys

import jax
import numpy as np

import policies
from benchmarks import stock, timing
from zoo import config
from zoo.training import loop


def main(name: str = "gpt_collage", *presets: str) -> None:
    base = config.resolve(name, {})
    trainer, dataset = loop.set_up(base)
    batch = next(dataset.train_batches(base.batch_size, 0, 0))
    steps = {}
    for label, scanned in (("stock, scanned", True), ("stock, unrolled", False)):
        step, state = stock.make_step(trainer.run, scanned=scanned)
        steps[label] = (lambda state, step=step: step(state, batch)[0], state)
    for preset in presets or policies.names():
        ours = loop.set_up(base.updated({"policy": preset}))[0]
        steps[preset] = (lambda s, step=ours.step: step(s, batch, np.False_)[0], ours.start(0))

    seconds = timing.seconds_per_step(steps)
    print(f"{name} on {jax.devices()[0].device_kind}, JAX {jax.__version__}")
    print(f"{'':22}{'ms':>8}{'x scanned':>11}{'x unrolled':>12}")
    for label, time in seconds.items():
        ratios = [time / seconds[f"stock, {kind}"] for kind in ("scanned", "unrolled")]
        print(f"{label:22}{1000 * time:8.1f}{ratios[0]:11.2f}{ratios[1]:12.2f}")


if __name__ == "__main__":
    main(*sys.argv[1:])
