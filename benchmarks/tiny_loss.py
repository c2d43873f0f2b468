"""The quality benchmark's pretraining with the loss multiplied by 2^-20.

Adam's epsilon and the clipping norm shrink with it, so float32 would train just the same.

python -m benchmarks.tiny_loss TEXT [SEED ...]
"""

import statistics
import sys
from unittest import mock

import numpy as np

import policies
from zoo import config
from zoo.data import Task
from zoo.training import loop

FACTOR = 2.0**-20
POLICIES = {
    "mixed_bf16": policies.get("mixed_bf16"),
    "scalify_fp16": policies.get("scalify_fp16"),
    "unscaled fp16": policies.Policy(compute_dtype="float16"),
}


def held_out_losses(policy: policies.Policy, text: str, seeds: list[int]) -> list[float]:
    run = config.resolve("quality_pretrain", {"data.source": text})
    smaller = {"eps": run.optimizer.eps * FACTOR, "clip_norm": run.optimizer.clip_norm * FACTOR}
    trainer, dataset = loop.set_up(run.updated({"policy": policy, "optimizer": smaller}))
    results = []
    for seed in seeds:
        state, batches = trainer.start(seed), dataset.train_batches(run.batch_size, seed, 0)
        for _ in range(run.steps):
            state = trainer.step(state, next(batches), np.False_)[0]
        held_out = dataset.eval_batches(run.batch_size, run.eval_batches)
        results.append(trainer.evaluate(state, held_out) / FACTOR)
    return results


def main(text: str, *seeds: str) -> None:
    plain, reference = Task.loss, None
    with mock.patch.object(Task, "loss", lambda *args: plain(*args) * FACTOR):
        for name, policy in POLICIES.items():
            loss = statistics.fmean(held_out_losses(policy, text, [int(s) for s in seeds or "0"]))
            reference = reference or loss
            print(f"{name:16}held-out loss {loss:.4f}  gap {loss - reference:+.4f}", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
