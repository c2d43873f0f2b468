"""Measures what training through a served format wins back, against rounding afterwards.

The runs are ordinary workdirs of `quality_135m`, and of `finetune_qlora` at the same size, with the
defaults of `serving`. The data is that of finetune_135m. Each model is evaluated in float32, with
the weights that its file holds. A run takes about half an hour on one core.

The same command again goes on where it stopped, since the losses are kept in --workdir too. So
several processes can share the work through --runs, and the last to end prints every row.
"""

import argparse
import functools
import json
import pathlib
from collections.abc import Callable, Iterator
from typing import NamedTuple

import policies
import zoo
from benchmarks.support import flags
from zoo import commands, config
from zoo.checkpoints import workdir
from zoo.commands import usage
from zoo.errors import UserError
from zoo.models import weights
from zoo.models.rounding import NONE
from zoo.runs import feeding, setup
from zoo.runtime import allocator
from zoo.training.evaluation import Evaluator
from zoo.training.objective import Objective

CONFIG = "quality_135m"
STEPS = 100  # A run through a 4-bit format first takes as many again, to imitate its start.
SIZES = ("batch_size", "seq_len", "eval_batches", "model.remat", "checkpoint.every")
LEAST_WON_BACK, LEAST_KEPT, MOST_8_BIT_COST = 0.6, 0.9, 0.01


class Model(NamedTuple):
    config: str  # empty for the published model
    keys: dict[str, str]
    formats: tuple[str, ...]  # those that it is evaluated in


MODELS = {
    "published": Model("", {}, (NONE, "q4_0", "nvfp4")),
    "wide": Model(CONFIG, {}, (NONE, "q4_0", "nvfp4", "q8_0", "fp8", "int4")),
    "q4_0": Model(CONFIG, {"serving": "q4_0"}, ("q4_0",)),
    "nvfp4": Model(CONFIG, {"serving": "nvfp4"}, ("nvfp4",)),
    "lora": Model("finetune_qlora", {"policy": "collage_plus"}, (NONE, "q4_0")),
    "lora_q4_0": Model("finetune_qlora", {"serving": "q4_0"}, ("q4_0",)),
}
Losses = dict[str, dict[str, float]]  # by model, and then by format


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("source", help="a file of conversations")
    parser.add_argument("--workdir", default="runs/serving_135m", help="by default %(default)s")
    text = "what to train and evaluate now; by default all"
    parser.add_argument("--runs", nargs="*", choices=list(MODELS), default=list(MODELS), help=text)
    parser.add_argument("--wide", help="a finished wide run of as many steps, to use as it is")
    flags.add_keys(parser)


def main(args: argparse.Namespace) -> int:
    allocator.keep_freed_memory()
    sizes = config.resolve(CONFIG, {}).by_key()
    keys = {key: usage.as_typed(sizes[key]) for key in SIZES}
    keys |= {"data.source": args.source, "steps": str(STEPS), "eval_every": "0"} | dict(args.set)
    run, root = config.resolve(CONFIG, keys), pathlib.Path(args.workdir)
    evaluator = functools.cache(lambda: _evaluator(run))
    for name in args.runs:
        model, found = MODELS[name], _losses(root, name)
        if not (missing := [each for each in model.formats if each not in found]):
            continue
        source = args.wide if name == "wide" else None
        source = source or (_trained(model, keys, root / name) if model.config else run.init_from)
        root.mkdir(parents=True, exist_ok=True)
        for each in missing:
            found[each] = evaluator()(source, each)
            workdir.write_json(workdir.absolute(str(root / f"{name}.json")), found)
            print(f"{name}, rounded to {each}: {found[each]:.4f}", flush=True)

    losses, formats = {name: _losses(root, name) for name in MODELS}, MODELS["wide"].formats
    print(f"\n| Held-out loss, rounded to | {' | '.join(formats)} |")
    print("| --- " * (1 + len(formats)) + "|")
    for name, found in losses.items():
        cells = (f"{found[each]:.4f}" if each in found else "" for each in formats)
        print(f"| {name} | {' | '.join(cells)} |")
    rows = list(_figures(losses))
    print("\n| What | Measured | Target |\n| --- | --- | --- |")
    for what, measured, target, is_met in rows:
        print(f"| {what} | {measured} | {target}{'' if is_met else ', missed'} |")
    return 0 if all(is_met for *_, is_met in rows) else 1


def _losses(root: pathlib.Path, name: str) -> dict[str, float]:
    path = root / f"{name}.json"
    return json.loads(path.read_text()) if path.exists() else {}


def _trained(model: Model, keys: dict[str, str], folder: pathlib.Path) -> str:
    given = [f"--config.{key}={value}" for key, value in (model.keys | keys).items()]
    if commands.main(["train", f"--config={model.config}", f"--workdir={folder}", *given]):
        raise UserError(f"{folder} isn't finished")
    return str(folder)


def _evaluator(run: config.Run) -> Callable[[str, str], float]:
    """Gives the loss of a model in a format. All models share one compiled program."""
    run, dataset = setup.read_data(run)
    shape, batches = dataset.complete(run.model), list(feeding.eval_batches(dataset, run))
    objective = Objective(run.task, weights.abstract(shape))
    build = functools.partial(weights.into_model, shape)
    evaluate = Evaluator(build, objective, policies.get("fp32"))

    def loss(name: str, serving: str) -> float:
        model = zoo.from_pretrained(name, serving=serving)
        return evaluate(weights.parameters(model), batches).means["loss"]

    return loss


def _figures(losses: Losses) -> Iterator[tuple[str, str, str, bool]]:
    """The rows whose losses are all there: a name, a figure, its target, and whether it is met."""
    done = {name for name, model in MODELS.items() if set(model.formats) <= losses[name].keys()}
    wide, published = losses["wide"], losses["published"]
    for name in ("q4_0", "nvfp4"):
        if {"wide", name} <= done:
            share = (wide[name] - losses[name][name]) / (wide[name] - wide[NONE])
            target = f"≥ {LEAST_WON_BACK:.0%}"
            yield f"Won back in {name}", f"{share:.0%}", target, share >= LEAST_WON_BACK
    for name in ("q8_0", "fp8") if "wide" in done else ():
        cost = wide[name] - wide[NONE]
        yield f"Cost of {name}", f"{cost:+.4f}", f"≤ {MOST_8_BIT_COST}", cost <= MOST_8_BIT_COST
    if not {"published", "lora"} <= done:
        return
    gain = published[NONE] - losses["lora"][NONE]
    for name, how in (("lora", "rounded afterwards"), ("lora_q4_0", "trained through q4_0")):
        for start, label in ((NONE, "wide"), ("q4_0", "rounded")) if name in done else ():
            share = (published[start] - losses[name]["q4_0"]) / gain
            what = f"LoRA's gain kept, {how}, from the {label} published model"
            if name == "lora":
                yield what, f"{share:.0%}", "", True
            else:
                yield what, f"{share:.0%}", f"≥ {LEAST_KEPT:.0%}", share >= LEAST_KEPT
