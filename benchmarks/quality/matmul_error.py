"""What each recipe's forward pass costs SmolLM2-135M-Instruct as published, without training.

It gives the gap in the loss and the KL divergence from float32, on the conversations that
finetune_135m holds out. The divergence is the steadier of the two.
"""

import argparse
import dataclasses

import jax
import numpy as np
from flax import nnx

import policies
import zoo
from benchmarks.support import flags
from zoo import config
from zoo.models import losses
from zoo.runs import feeding, setup
from zoo.tasks.base import masks


def changed(preset: str, **fields: object) -> policies.Policy:
    policy = policies.get(preset)
    return policy.replace(fp8=dataclasses.replace(policy.fp8, **fields))


POLICIES = {
    "bf16": policies.get("bf16"),
    "int8": changed("collage_int8", scaling="int8"),
    "collage_int8": policies.get("collage_int8"),
    "current_with_head": changed("collage_fp8", scaling="current", head=True),
    "current": changed("collage_fp8", scaling="current"),
    "current_by_row": changed("collage_fp8", scaling="current", granularity="row"),
    "block": changed("collage_fp8", scaling="block"),
    "collage_fp8": policies.get("collage_fp8"),
    "scalify_fp8": policies.get("scalify_fp8"),
    "collage_scalify": policies.get("collage_scalify"),
    "collage_nvfp4": policies.get("collage_nvfp4"),
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("source", help="a file of conversations")
    flags.add_names(parser, "rows", POLICIES)


def main(args: argparse.Namespace) -> None:
    run, dataset = setup.read_data(config.resolve("quality_135m", {"data.source": args.source}))
    batches, model = list(feeding.eval_batches(dataset, run)), zoo.from_pretrained(run.init_from)
    weights = np.stack([batch["weights"] for batch in batches])
    forward = nnx.jit(lambda model, batch: model(batch["inputs"], **masks(batch)))
    exact = [forward(model, batch) for batch in batches]

    @jax.jit
    def figures(logits: jax.Array, exact: jax.Array, targets: jax.Array) -> list[jax.Array]:
        gap = losses.cross_entropy(logits, targets) - losses.cross_entropy(exact, targets)
        return [gap, losses.kl_divergence(logits, exact)]

    print(f"{weights.sum():,.0f} targets\n| Policy | Gap | KL |\n| --- | --- | --- |")
    for name in args.rows:
        narrow, pairs = POLICIES[name].apply(model), zip(batches, exact, strict=True)
        found = [figures(forward(narrow, batch), wide, batch["targets"]) for batch, wide in pairs]
        gap, kl = (np.average(each, weights=weights) for each in zip(*found, strict=True))
        print(f"| {name} | {gap:+.4f} | {kl:.4f} |", flush=True)
