"""Calibrates policies on some examples, and measures the gaps on others that it never saw.

With a file of conversations, the model is SmolLM2-135M-Instruct. Without one, it is a GPT of stock
Flax layers, which is first trained on Python's standard library. The presets that they compete
with come last, without a budget.
"""

import argparse
import dataclasses
import itertools
import sys
from collections.abc import Callable
from typing import Any

import numpy as np
import optax
from flax import nnx

import policies
import zoo
from benchmarks.support import stock
from policies.extend import calibration
from zoo import config
from zoo.runs import setup

# Each case has a preset, the field that is chosen, and a budget for SmolLM2 and for the GPT.
CASES = {
    "fp8": ("collage_fp8", "fp8", 0.01, 0.002),
    "nvfp4": ("collage_nvfp4", "fp8", 0.05, 0.01),
    "frozen": ("collage_qlora", "frozen", 0.09, 0.005),
}
UNIFORM = ("collage_int8", "collage_fp8", "collage_nvfp4", "collage_qlora")
Loss = Callable[[Any, Any], Any]


def smollm(source: str, count: int) -> tuple[Any, Loss, list[Any]]:
    run, dataset = setup.read_data(config.resolve("quality_135m", {"data.source": source}))
    batches = list(itertools.islice(dataset.train_batches(1, 0, 0), count))
    usual = np.mean([batch["weights"].sum() for batch in batches])
    print(f"A batch has {usual:.0f} targets")

    def loss(model: Any, batch: Any) -> Any:
        return run.task.loss(model, batch)[0] * batch["weights"].sum() / usual

    return zoo.from_pretrained(run.init_from), loss, batches


def stock_gpt(count: int, steps: int) -> tuple[Any, Loss, list[Any]]:
    run, dataset = setup.read_data(config.resolve("quality_3m", {"model.width": "128"}))
    shape = dataclasses.replace(dataset.complete(run.model), tied_head=False, remat="none")

    def loss(model: Any, batch: Any, _key: Any = None) -> Any:
        logits = model(batch["inputs"]).astype("float32")
        return optax.softmax_cross_entropy_with_integer_labels(logits, batch["targets"]).mean()

    model = stock.GPT(shape, "float32", False, nnx.Rngs(0))
    tx = optax.adamw(optax.warmup_cosine_decay_schedule(0, 3e-3, steps // 20, steps))
    trainer = zoo.Trainer(model, tx, policy="fp32", loss=loss)
    trainer.fit(dataset.train_batches(4, 0, 0), steps=steps, measure=lambda _: False)
    nnx.update(model, nnx.state(trainer.model))
    return model, loss, list(dataset.eval_batches(4, count))


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--source", help="a file of conversations")
    add("--cases", nargs="+", choices=CASES, default=list(CASES))
    add("--batches", type=int, default=24, help="to calibrate on; twice as many are unseen")
    add("--steps", type=int, default=1500, help="those of the GPT's training")


def main(args: argparse.Namespace) -> None:
    count = 3 * args.batches
    model, loss, batches = (
        smollm(args.source, count) if args.source else stock_gpt(count, args.steps)
    )
    seen, unseen = batches[::3], batches[1::3] + batches[2::3]

    def unseen_loss(policy: policies.Policy) -> float:
        held = policy.prepare(model, optax.sgd(0), wrt=nnx.Nothing(), dither=False)[0]
        run = nnx.jit(policy.transform(loss))
        return float(np.mean([run(held, batch) for batch in unseen]))

    wide = unseen_loss(policies.get("collage_plus"))
    print("| Policy | Budget | Cost | Unseen gap | Speedup | Bytes |\n" + "| --- " * 6 + "|")
    for preset, field, *budgets in map(CASES.get, args.cases):
        policy, budget = policies.get(preset), budgets[args.source is None]
        found = calibration(policy, loss, model, seen, budget, field, None, verbose=True)
        gain = f"| {found.bytes_per_weight:.3f}" if field == "frozen" else f"{found.speedup:.2f} |"
        gap = unseen_loss(found.policy) - wide
        print(f"| {preset} | {budget} | {found.cost:.4f} | {gap:+.4f} | {gain} |", flush=True)
        print(found.map, file=sys.stderr, flush=True)
    for preset in UNIFORM:
        policy, speedup = policies.get(preset), ""
        if policy.fp8 and not policy.fp8.wide_layers:  # Without a limit, these stay as they are.
            found = calibration(policy, loss, model, seen[:1], np.inf, None, None, verbose=False)
            speedup = f"{found.speedup:.2f}"
        print(f"| {preset} | | | {unseen_loss(policy) - wide:+.4f} | {speedup} | |", flush=True)
