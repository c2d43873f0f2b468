"""Gives the held-out margin that DPO at 5e-7 reaches under each preset, as a share of `fp32`'s.

SmolLM2-135M-Instruct takes one pair a step. The pairs are generated: each prefers the bare result
of a sum to the same result in filler. `usual_mixed` is `mixed_bf16` without dither, and `trl` is
TRL's `DPOTrainer` with bfloat16 weights, on the same tokens in the same order.

The margin is given as the run logs it, and after `export --dtype=bfloat16`. Float32 weights are
also rounded to nearest, as by a plain cast. Those two are measured against the published model,
with float32 arithmetic on both sides. The same command goes on from the results in `--workdir`.
"""

import argparse
import functools
import json
import pathlib
import random
import shutil
import statistics
import time
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp

import policies
from benchmarks.support import flags
from zoo import commands, config
from zoo.data import Data
from zoo.models import weights
from zoo.pretrained import origins
from zoo.runs import feeding, loop, metrics, setup
from zoo.runs.trainer import RunTrainer
from zoo.runtime import allocator, terminal
from zoo.training.evaluation import Evaluator
from zoo.training.scoring import Scorer

SETTINGS = {
    "steps": "30",
    "batch_size": "1",
    "seq_len": "64",
    "eval_every": "0",
    "eval_batches": "12",
    "log_edq": "false",
    "model.remat": "none",
    "data.held_out": "0.2",
    "optimizer.learning_rate": "5e-7",
    "optimizer.schedule": "constant",
    "optimizer.warmup_steps": "0",
}
PRESETS = "fp32 collage_plus collage_6byte bf16 usual_mixed collage_8bit collage_5byte trl".split()
KEYS = {"usual_mixed": {"policy": "mixed_bf16", "init_dither": "false"}, "trl": {"policy": "bf16"}}
COLUMNS = {"run": "In the run", "export": "Exported in bfloat16", "cast": "Cast to bfloat16"}
FILLERS = (
    "Great question! {}",
    "Sure thing! {}",
    "Well, I think {}",
    "{} Hope that helps!",
    "{} Anything else?",
    "{} Thanks for asking!",
)


def write_pairs(path: pathlib.Path) -> None:
    """A short system prompt replaces the template's own, so that a pair fits in 64 tokens."""
    rng, lines = random.Random(0), []
    for a, b in rng.sample([(a, b) for a in range(10, 50) for b in range(1, 10)], 100):
        turns = [("system", "Help."), ("user", f"What is {a}+{b}?")]
        record = {
            "prompt": [{"role": role, "content": text} for role, text in turns],
            "chosen": f"{a + b}.",
            "rejected": rng.choice(FILLERS).format(f"{a + b}."),
        }
        lines.append(json.dumps(record) + "\n")
    path.write_text("".join(lines))


class Judge:
    """Measures the margin of any weights against the published ones, both in float32."""

    def __init__(self, trainer: RunTrainer, dataset: Data) -> None:
        run, fp32 = trainer.run, policies.get("fp32")
        build = functools.partial(weights.into_model, run.model)
        (batch,) = dataset.eval_batches(run.eval_batches * run.batch_size, 1)
        reference = Scorer(build, fp32, trainer.mesh)(self._wide(run.init_from), batch)
        self._batch = batch | {"reference": reference}
        self._evaluator = Evaluator(build, trainer.objective, fp32, trainer.mesh)

    def margin(self, model: str | Mapping[str, Any]) -> float:
        return self._evaluator(self._wide(model), [self._batch]).means["margin"]

    def _wide(self, model: str | Mapping[str, Any]) -> dict[str, jax.Array]:
        if isinstance(model, str):
            model = {k: w.whole() for k, w in origins.held_weights(model).merged().items()}
        return {name: jnp.asarray(weight, jnp.float32) for name, weight in model.items()}


def in_the_zoo(trainer: RunTrainer, dataset: Data, folder: pathlib.Path, judge: Judge) -> Any:
    run, export = str(folder / "run"), str(folder / "export")
    trained = loop.train(trainer, dataset, run, terminal.console(quiet=True)).trainer
    records = metrics.read(folder / "run")
    found = {"first_loss": records[1]["loss"], "run": records[-1]["eval_margin"]}
    if trained.policy.param_dtype == "float32":
        cast = {k: w.astype(jnp.bfloat16) for k, w in trained.weights(trained.state).items()}
        del trained
        found["cast"] = judge.margin(cast)
    if commands.main(["export", f"--model={run}", f"--output={export}", "--dtype=bfloat16"]):
        raise SystemExit(1)
    return found | {"export": judge.margin(export)}


def in_trl(trainer: RunTrainer, dataset: Data, folder: pathlib.Path, judge: Judge) -> Any:
    import transformers  # noqa: PLC0415

    from benchmarks.support import trl_dpo  # noqa: PLC0415

    run, export = trainer.run, str(folder / "export")
    batches = dataset.train_batches(run.batch_size, run.seed, 0)
    load = transformers.AutoModelForCausalLM.from_pretrained
    theirs = trl_dpo.Trainer(
        *(load(run.init_from, dtype="bfloat16") for _ in ("model", "reference")),
        trl_dpo.pairs_of(next(batches) for _ in range(run.steps)),
        str(folder),
        beta=run.dpo.beta,
        learning_rate=run.optimizer.learning_rate,
        lr_scheduler_type="constant",
        max_steps=run.steps,
        per_device_train_batch_size=run.batch_size,
        train_sampling_strategy="sequential",
    )
    with trl_dpo.WideMatmuls():
        theirs.train()
        held_out = trl_dpo.pairs_of(feeding.eval_batches(dataset, run))
        theirs.args.per_device_eval_batch_size = len(held_out)
        margin = theirs.evaluate(held_out)["eval_rewards/margins"]
    theirs.model.save_pretrained(export)
    return {"run": margin, "export": judge.margin(export)}


def show(results: Mapping[str, Any], names: list[str], seeds: list[int]) -> None:
    """Each cell has the share for each seed. `fp32`'s margin in the run is 100%."""
    print(f"| | {' | '.join(COLUMNS.values())} |\n{'| --- ' * (len(COLUMNS) + 1)}|")
    whole = [results[f"fp32/{seed}"]["run"] for seed in seeds]
    for name in names:
        runs = list(zip((results[f"{name}/{seed}"] for seed in seeds), whole, strict=True))
        cells = (", ".join(f"{r[key] / x:.0%}" for r, x in runs if key in r) for key in COLUMNS)
        print(f"| `{name}` | {' | '.join(cells)} |")
    print(f"fp32's margin is {statistics.fmean(whole):.3f} on average")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    flags.add_names(parser, "presets", [*policies.names(), *KEYS], PRESETS)
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1])
    parser.add_argument("--workdir", type=pathlib.Path, default="runs/dpo_135m")
    flags.add_keys(parser)


def main(args: argparse.Namespace) -> None:
    allocator.keep_freed_memory()
    args.workdir.mkdir(parents=True, exist_ok=True)
    source, saved = args.workdir / "pairs.jsonl", args.workdir / "results.json"
    write_pairs(source)
    keys = SETTINGS | {"data.source": str(source)} | dict(args.set)
    results = json.loads(saved.read_text()) if saved.exists() else {"keys": keys}
    if results["keys"] != keys:
        raise SystemExit(f"{saved} has the results of other settings; use a new --workdir")

    @functools.cache
    def set_up(name: str) -> tuple[RunTrainer, Data]:
        return setup.set_up(config.resolve("finetune_dpo", keys | KEYS.get(name, {"policy": name})))

    names, judge = list(dict.fromkeys(["fp32", *args.presets])), Judge(*set_up("fp32"))
    for seed in args.seeds:
        for name in (name for name in names if f"{name}/{seed}" not in results):
            began, (trainer, dataset) = time.process_time(), set_up(name)
            folder, train = args.workdir / "scratch", in_trl if name == "trl" else in_the_zoo
            shutil.rmtree(folder, ignore_errors=True)
            found = train(trainer.with_start(seed=seed), dataset, folder, judge)
            results[f"{name}/{seed}"] = found
            saved.write_text(json.dumps(results, indent=2))
            shutil.rmtree(folder)
            print(f"{name}, seed {seed}: {found}; {time.process_time() - began:.0f} s", flush=True)
    show(results, names, args.seeds)
