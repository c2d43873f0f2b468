"""The error of a narrow sum of microbatches' gradients, against the float32 sum.

python -m benchmarks.accumulation WORKDIR
"""

import sys

import jax
import numpy as np

import policies
from zoo import config
from zoo.data import Text
from zoo.training import init_from, loop


def gradient(workdir: str, microbatches: int, dtype: str) -> np.ndarray:
    """Of the quality benchmark's GPT in `workdir`, for two sequences in each microbatch."""
    policy = policies.get("collage_plus").replace(accumulation_dtype=dtype)
    trainer, dataset = loop.set_up(
        config.resolve("quality_finetune", {"policy": policy.to_json(), "init_from": workdir})
    )
    state = trainer.start(0, init_from.first_weights(trainer))
    mean = policy.value_and_grad(Text().loss, microbatches=microbatches)
    grads = jax.jit(
        lambda state, batch: policies.gradient_tree(mean(*trainer.objects(state), batch)[1])
    )(state, next(dataset.train_batches(2 * microbatches, 0, 0)))
    return np.concatenate([np.ravel(grad) for grad in jax.tree.leaves(grads)]).astype(np.float64)


def main(workdir: str) -> None:
    print(f"{'microbatches':14}{'error':>8}{'bias':>9}")
    for count in (8, 256):
        wide, narrow = (gradient(workdir, count, dtype) for dtype in ("float32", "bfloat16"))
        error = np.linalg.norm(narrow - wide) / np.linalg.norm(wide)
        print(f"{count:<14}{error:8.2%}{narrow @ wide / (wide @ wide) - 1:+9.3%}")


if __name__ == "__main__":
    main(*sys.argv[1:])
