"""A short fine-tune of a model that was published in bfloat16, with and without dither.

SmolLM2-135M takes 60 steps of 96 tokens at 2e-5 on worked arithmetic answers. Few weights move by
half a bfloat16 cell, so without dither the forward pass sees little of it. The same command again
goes on from the runs that have finished.

python -m benchmarks.short_finetune [--workdir=DIR] [--policies=A,B] [--seeds=0,1]
"""

import argparse
import json
import pathlib
import random
import sys

from zoo import commands

UNDITHERED = "mixed_bf16_no_dither"
POLICIES = f"fp32,collage_plus,collage_8bit,collage_6byte,mixed_bf16,{UNDITHERED}"
SETTINGS = {
    "batch_size": 1,
    "seq_len": 96,
    "eval_every": 0,
    "checkpoint.every": 0,
    "optimizer.learning_rate": 2e-5,
    "optimizer.warmup_steps": 5,
    "variants": json.dumps({UNDITHERED: {"policy": "mixed_bf16", "init_dither": False}}),
}


def worked_answer(rng: random.Random) -> str:
    a, b = rng.randrange(12, 100), rng.randrange(12, 100)
    tens, ones = b - b % 10, b % 10
    word, sign, verb, first, result = rng.choice(
        [
            ("plus", "+", "add", a + tens, a + b),
            ("minus", "-", "take away", a - tens, a - b),
            ("times", "*", "multiply by", a * tens, a * b),
        ]
    )
    second = f"{first} {sign} {ones} = {result}"
    if sign == "*":
        second = f"{a} * {ones} = {a * ones}. Together: {first} + {a * ones} = {result}"
    return (
        f"Question: What is {a} {word} {b}?\nAnswer: Split {b} into {tens} and {ones}. "
        f"First {verb} the tens: {a} {sign} {tens} = {first}. Then the ones: {second}. "
        f"So the answer is {result}."
    )


def write_text(path: pathlib.Path) -> None:
    rng = random.Random(0)
    answers = dict.fromkeys(worked_answer(rng) for _ in range(2000))
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps({"text": answer}) + "\n" for answer in answers))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--workdir", type=pathlib.Path, default="runs/short_finetune")
    parser.add_argument("--policies", default=POLICIES, help="fp32, the reference, always runs")
    parser.add_argument("--seeds", default="0")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--steps", type=int, default=60)
    parser.add_argument("--eval_batches", type=int, default=24)
    given = parser.parse_args()

    folder = given.workdir.expanduser().resolve()
    write_text(text := folder / "arithmetic.jsonl")
    settings = {**SETTINGS, "init_from": given.model, "data.source": text}
    # Only a logged step measures EDQ, which costs a second update.
    settings.update(steps=given.steps, log_every=given.steps, eval_batches=given.eval_batches)
    flags = [f"--config.{key}={value}" for key, value in settings.items()]
    flags += [f"--policies=fp32,{given.policies}", "--reference=fp32", f"--seeds={given.seeds}"]
    return commands.main(["compare", "--config=finetune", f"--workdir={folder}", *flags])


if __name__ == "__main__":
    sys.exit(main())
