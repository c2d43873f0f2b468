"""Gives the held-out margin that DPO at 5e-7 reaches under each preset, as a share of `fp32`'s.

SmolLM2-135M-Instruct takes one pair a step. The pairs are generated: each prefers the bare result
of a sum to the same result in filler. `usual_mixed` is `mixed_bf16` without dither, and `trl` is
TRL's `DPOTrainer` with bfloat16 weights, on the same tokens in the same order.

The margin is given in the run, under its own policy, and with the weights that
`export --dtype=bfloat16` writes. Float32 weights are also rounded to nearest, as by a plain cast.
Those two are measured against the published model, with float32 arithmetic on both sides. The same
command goes on from the results in `--workdir`.
"""

import argparse
import functools
import json
import pathlib
import random
import statistics
import tempfile
import time
from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp

import policies
from benchmarks.support import flags
from zoo import config
from zoo.config import Run
from zoo.data import Batch, Data
from zoo.models import lazy, weights
from zoo.models.lazy import Lazy
from zoo.pretrained import narrowing, origins
from zoo.runs import init_from, setup
from zoo.runs.trainer import RunTrainer
from zoo.runtime import allocator
from zoo.training.scoring import Scorer

SETTINGS = {
    "steps": "12",
    "batch_size": "1",
    "seq_len": "64",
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
HELD_OUT = 12  # pairs
OPENINGS = ("That is a really great question!", "What a really good question that is!")
ENDINGS = ("I hope that this helps you a lot!", "I hope that this is helpful to you!")
# This is the model's own template without its system prompt. A pair then has about 64 tokens.
TEMPLATE = (
    "{% for m in messages %}{{ '<|im_start|>' + m.role + '\\n' + m.content + '<|im_end|>\\n' }}"
    "{% endfor %}{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
)


def write_pairs(path: pathlib.Path) -> None:
    rng, lines = random.Random(0), []
    for a, b in rng.sample([(a, b) for a in range(10, 50) for b in range(1, 10)], 200):
        filled = f"{rng.choice(OPENINGS)} It is {a + b}. {rng.choice(ENDINGS)}"
        record = {"prompt": f"What is {a}+{b}?", "chosen": f"It is {a + b}.", "rejected": filled}
        lines.append(json.dumps(record) + "\n")
    path.write_text("".join(lines))


def margin(run: Run, sums: Any, reference: Any) -> float:
    """The mean margin of rows that each hold one pair."""
    chosen, rejected = (sums - reference)[:, 0].T
    return run.dpo.beta * float((chosen - rejected).mean())


class Judge:
    """Measures the margin of any weights against the published ones, both in float32."""

    def __init__(self, trainer: RunTrainer, dataset: Data) -> None:
        self._run, (self.held_out,) = trainer.run, dataset.eval_batches(HELD_OUT, 1)
        build = functools.partial(weights.into_model, self._run.model)
        self._scorer = Scorer(build, policies.get("fp32"), trainer.mesh)
        self._reference = self._score(origins.held_weights(self._run.init_from).weights)

    def margin(self, model: Mapping[str, Lazy]) -> float:
        return margin(self._run, self._score(model), self._reference)

    def _score(self, model: Mapping[str, Lazy]) -> Any:
        wide = {name: jnp.asarray(weight.whole(), jnp.float32) for name, weight in model.items()}
        return self._scorer(wide, self.held_out)


def in_the_zoo(trainer: RunTrainer, pairs: Batch, judge: Judge, _: pathlib.Path) -> Any:
    run = trainer.run
    trainer.state = trainer.start(run.seed, init_from.first_weights(trainer))
    pairs, held_out = trainer.with_reference([pairs, judge.held_out])
    trainer.fit(
        ({name: x[step : step + 1] for name, x in pairs.items()} for step in range(run.steps)),
        measure=lambda _: False,
    )
    sums = trainer.scorer(trainer.state, judge.held_out)
    found = {"run": margin(run, sums, held_out["reference"])}
    trained = trainer.spec.held_weights(trainer.state)
    high_words = {name: lazy.as_lazy(trainer.state[f"model/{name}"]) for name in trained}
    held = origins.Held(run, trained, high_words)
    if run.policy.param_dtype == "float32":
        found["cast"] = judge.margin({k: w.astype(jnp.bfloat16) for k, w in trained.items()})
    exported = {name: narrowing.in_bfloat16(held, name, w) for name, w in trained.items()}
    return found | {"export": judge.margin(exported)}


def in_trl(trainer: RunTrainer, pairs: Batch, judge: Judge, folder: pathlib.Path) -> Any:
    import transformers  # noqa: PLC0415

    from benchmarks.support import trl_dpo  # noqa: PLC0415

    run, load = trainer.run, transformers.AutoModelForCausalLM.from_pretrained
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        theirs = trl_dpo.Trainer(
            *(load(run.init_from, dtype="bfloat16") for _ in ("model", "reference")),
            trl_dpo.pairs_of([pairs]),
            scratch,
            beta=run.dpo.beta,
            learning_rate=run.optimizer.learning_rate,
            lr_scheduler_type="constant",
            max_steps=run.steps,
            per_device_train_batch_size=1,
            per_device_eval_batch_size=HELD_OUT,
            train_sampling_strategy="sequential",
        )
        with trl_dpo.WideMatmuls():
            theirs.train()
            logged = theirs.evaluate(trl_dpo.pairs_of([judge.held_out]))
        theirs.model.save_pretrained(export := f"{scratch}/export")
        exported = judge.margin(origins.held_weights(export).weights)
    return {"run": logged["eval_rewards/margins"], "export": exported}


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
    (template := args.workdir / "template.jinja").write_text(TEMPLATE)
    keys = SETTINGS | {"data.source": str(source), "data.chat_template": str(template)}
    keys |= dict(args.set)
    results = json.loads(saved.read_text()) if saved.exists() else {"keys": keys}
    if results["keys"] != keys:
        raise SystemExit(f"{saved} has the results of other settings; use a new --workdir")

    @functools.cache
    def set_up(name: str) -> tuple[RunTrainer, Data]:
        return setup.set_up(config.resolve("finetune_dpo", keys | KEYS.get(name, {"policy": name})))

    names, judge = list(dict.fromkeys(["fp32", *args.presets])), Judge(*set_up("fp32"))
    print(*set_up("fp32")[1].notes, sep="\n", flush=True)
    for seed in args.seeds:
        for name in (name for name in names if f"{name}/{seed}" not in results):
            began, (trainer, dataset) = time.process_time(), set_up(name)
            pairs = next(dataset.train_batches(trainer.run.steps, seed, 0))
            train = in_trl if name == "trl" else in_the_zoo
            found = train(trainer.with_start(seed=seed), pairs, judge, args.workdir)
            results[f"{name}/{seed}"] = found
            saved.write_text(json.dumps(results, indent=2))
            print(f"{name}, seed {seed}: {found}; {time.process_time() - began:.0f} s", flush=True)
    show(results, names, args.seeds)
