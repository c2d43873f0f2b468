"""Measures perplexity, masked-token or classification accuracy, or DPO's margin.

Change the data with --config.data.KEY=VALUE, --config.seq_len and --config.batch_size.
"""

import contextlib
import dataclasses
import json
import math
import os
import pathlib
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from flax import nnx
from jax.sharding import Mesh

import policies
from policies.extend import binding_of
from zoo import config, tasks
from zoo.checkpoints import locating, store
from zoo.commands import flag, options
from zoo.config.run import Run
from zoo.data import Batch, DataConfig, prepared
from zoo.data.readers import sources
from zoo.errors import UserError
from zoo.models import Model, sharding
from zoo.pretrained import bases, origins, served
from zoo.runs import imitation, metrics, serving
from zoo.runs.reference import ROLE
from zoo.runtime import terminal
from zoo.tasks import chat
from zoo.training.evaluation import Evaluator
from zoo.training.objective import Objective
from zoo.training.scoring import Scorer

DATA_FLAGS = [
    flag.enum(
        "part",
        None,
        ["held_out", "all"],
        "Of the data. By default all of a source or split that you name, unless it is the run's "
        "own, is prepared, or has a validation split.",
    ),
    flag.string("reference", "", "The model to compare with on pairs; a DPO run's own."),
]
FLAGS = [
    *options.MODEL,
    *options.POLICY,
    *DATA_FLAGS,
    flag.integer("batches", 0, "The most, evenly spread; 0: all.", 0),
    flag.boolean("json", False, "Print one JSON object."),
]
KEYS = ("data", "seq_len", "batch_size", "policy", "dpo")


class Measurement(NamedTuple):
    """What a model is to be measured on, and how.

    Attributes:
      run: the model's run, with the data and the sizes that were asked for.
      is_whole: whether all of the data counts, and not only its held-out part.
      reference: the model that pairs are compared with; otherwise empty.
      tokens: how many a batch has.
      batches: gives the batches. For pairs it loads the reference, and scores them. It takes
        the model's rounding, if it has any, since the reference is rounded alike.
    """

    run: Run
    policy: policies.Policy
    notes: Sequence[str]
    is_whole: bool
    reference: str
    tokens: int
    batches: Callable[[served.Rounding | None], Iterable[Batch]]


def run(values: flag.Values, overrides: flag.Overrides) -> None:
    name = options.model_name(values)
    options.check_overrides(overrides, *KEYS)
    asked, policy, notes, whole, reference, tokens, read = measurement(name, values, overrides)
    rounded = options.served_weights(name, values, overrides)
    batches = read(rounded.rounding if rounded else None)
    model = options.trained_model(name, values, overrides, asked, rounded=rounded, tokens=tokens)
    evaluator = evaluator_of(model, asked.task, sharding.one_device())
    means, count = evaluator(nnx.state(model), batches)
    unit = "pairs" if reference else "targets"
    figures = {**asked.task.figures(means), unit: round(count)}
    if values.json:
        print(json.dumps(metrics.finite(figures)))
        return
    out = terminal.console()
    part = "all of" if whole else "the held-out part of"
    what = f"{name} against {reference}" if reference else name
    if rounded:
        what += f" in {' and '.join(rounded.rounding.used)},"
    for line in (*notes, f"{what} under {policy.name}, on {part} {asked.data.source}"):
        terminal.say(out, line)
    for key, value in figures.items():
        shown = f"{value:,}" if key == unit else f"{value:.4f}"
        terminal.say(out, f"  {key.replace('_', ' ')}: {shown}")


def measurement(name: str, values: flag.Values, overrides: flag.Overrides) -> Measurement:
    """Reads the data that the flags name for the model `name`. It loads no model."""
    origin = origins.read(name)
    if values.reference:
        overrides = {"data.task": tasks.Preference.name, **overrides}
    asked, is_other = _asked(origin.run, overrides)
    reference = _reference(name, origin.run, asked, values.reference)
    tokenizer = values.tokenizer or overrides.get("data.tokenizer") or origin.tokenizer
    if not tokenizer and origin.published:
        raise UserError(f"{name} comes with no tokenizer; name one with --tokenizer")
    asked = asked.updated({"data": {"tokenizer": tokenizer or asked.data.tokenizer}})
    if is_other and values.part != "all":
        asked, is_other = _apart_from_training(asked, origin, overrides, values.part)
    asked = _sized(asked, overrides, is_new_data=is_other or bool(origin.published))

    whole = values.part == "all" if values.part else is_other and not _has_own_split(asked.data)
    dataset = tasks.load(asked.data, asked.seq_len, asked.model, whole=whole)
    if whole and not (values.part or origin.published) and dataset.fingerprint == _trained_on(name):
        # It is a copy of the run's data, or the run's path to it started from another folder.
        whole, dataset = False, tasks.load(asked.data, asked.seq_len, asked.model)
    if not len(dataset.held_out):
        raise UserError(f"none of {asked.data.source} is held out; name other data, or --part=all")
    if dataset.complete(asked.model).labels != asked.model.labels:
        raise UserError(
            f"the data has the labels {', '.join(dataset.labels[:12])}, and {name} knows "
            f"{', '.join(asked.model.labels[:12]) or 'none'}; train on them with init_from"
        )

    size = asked.batch_size
    if "batch_size" not in overrides:  # The device may have room for only the run's microbatch.
        size = min(size, origin.run.batch_size // origin.run.microbatches)
    rows = values.batches * asked.batch_size if values.batches else len(dataset.held_out)

    if reference and "policy" not in overrides:
        # The reference may be a fine-tune itself, which rounding to the run's dtype would undo.
        asked = dataclasses.replace(asked, policy="fp32", log_fp8=False)
    policy = options.policy(values, overrides, asked)
    if reference and origin.run.quantized and policy.frozen in origin.run.quantized:
        raise UserError(f"{policy.name} quantizes {name} and not its reference; leave out --policy")

    tokens = size * asked.seq_len

    def read(rounding: served.Rounding | None) -> Iterable[Batch]:
        batches = dataset.eval_batches(size, math.ceil(rows / size))
        if not reference:
            return batches
        rounded = None
        if rounding and rounding.is_trained_for and not values.reference:
            rounded = serving.at_start(origin.run, reference, rounding)
        elif rounding:
            alike = served.rounding(origins.read(reference).run, rounding.policy)
            rounded = served.read(reference, alike)
        model = options.trained_model(
            reference, values, overrides, asked, rounded=rounded, tokens=tokens
        )
        return _with_reference(model, batches)

    return Measurement(asked, policy, dataset.notes, whole, reference, tokens, read)


def evaluator_of(model: Any, task: tasks.Task, mesh: Mesh) -> Evaluator:
    """Evaluates the arrays of `model` under its policy. On a mesh, attention is as in training."""
    graphdef, policy = nnx.graphdef(model), binding_of(model).policy
    assert isinstance(policy, policies.Policy)
    objective = Objective(task, model, mesh)
    return Evaluator(lambda arrays: nnx.merge(graphdef, arrays), objective, policy, mesh)


def _reference(name: str, own: Run, asked: Run, given: str) -> str:
    """The name of the model to compare with; empty unless the data are pairs."""
    if not asked.is_dpo:
        if given:
            raise UserError(f"--reference is for pairs, and data.task={asked.data.task} has none")
        return ""
    found = given or _own_reference(name, own)
    if origins.read(found).run.model.vocabulary != own.model.vocabulary:
        raise UserError(f"{found} has another vocabulary than {name}; give another --reference")
    return found


def _own_reference(name: str, own: Run) -> str:
    """The model that a DPO run began from. Its `init_from` may name other weights by now."""
    path = locating.locate(name) if own.is_dpo else None
    base = bases.in_role(store.read_manifest(path), ROLE) if path else None
    if not (path and base):
        raise UserError(f"pairs need a model to compare {name} with; give it as --reference")
    if not (found := base.find(str(path.parent.parent / imitation.FOLDER))):
        raise UserError(
            f"{name} began from {base.name}, which is gone or has changed; put it back, or give "
            "its place as --reference"
        )
    return found


def _with_reference(reference: Model, batches: Iterable[Batch]) -> list[Batch]:
    """Scores all batches at once, so that the two models never share the device."""
    (graphdef, arrays), policy = nnx.split(reference), binding_of(reference).policy
    assert isinstance(policy, policies.Policy)
    score = Scorer(lambda arrays: nnx.merge(graphdef, arrays), policy, sharding.one_device())
    return [score.attached(arrays, batch) for batch in batches]


def _asked(own: Run, overrides: flag.Overrides) -> tuple[Run, bool]:
    """The run with `overrides`, and whether they name other data than it trained on."""
    values = {**own.to_dict(), "microbatches": 1}
    named = {key: getattr(own.data, key) for key in ("source", "split")}
    if all(overrides.get(f"data.{key}", value) == value for key, value in named.items()):
        return config.override(values, overrides), False
    values["data"] |= {"held_out_source": "", "held_out_split": ""}
    if overrides.get("data.source", own.data.source) != own.data.source:
        values["data"] |= {"columns": "", "weights": ""}
        if prepared.exists(overrides["data.source"]):
            values["data"] |= {key: getattr(DataConfig, key) for key in prepared.FIXED_KEYS}
    asked = config.override(values, overrides)
    # A run that was told to read conversations may be given plain text now.
    if own.data.task and own.task is chat.CHAT and "data.task" not in overrides:
        with contextlib.suppress(UserError):
            if chat.holds_conversations(asked.data):
                return asked, True
        asked = asked.updated({"data": {"task": ""}})
    return asked, True


def _apart_from_training(
    asked: Run, origin: origins.Origin, overrides: flag.Overrides, part: str | None
) -> tuple[Run, bool]:
    """As `_asked`, but files that the run trained on are split as they were, under any path."""
    own, named = origin.run.data, _files(asked.data)
    if origin.published or asked.data.split != own.split or not named & _files(own):
        return asked, True
    for known in (own, *(each for each, _ in own.parts)):
        if named == _files(known):
            keys = [key.removeprefix("data.") for key in overrides if key.startswith("data.")]
            given = {key: getattr(asked.data, key) for key in (*keys, "tokenizer")}
            given |= {key: getattr(known, key) for key in ("source", "weights")}
            return dataclasses.replace(asked, data=dataclasses.replace(known, **given)), False
    if not (part or _has_own_split(asked.data)):
        raise UserError(
            f"the run trained on files of {asked.data.source}; leave data.source out for its "
            "held-out data, or give --part=all"
        )
    return asked, True


def _files(config: DataConfig) -> set[tuple[int, int]]:
    """The device and the inode of each local file that `config` gives to train on."""
    found: list[pathlib.Path] = []
    for each, _ in config.parts:
        if sources.is_local(each.source):
            with contextlib.suppress(UserError):  # A run's files may be gone.
                found += sources.paths(each)
    return {(stat.st_dev, stat.st_ino) for stat in map(os.stat, found)}


def _has_own_split(config: DataConfig) -> bool:
    parts = [each for each, _ in config.parts]
    return all(prepared.exists(x.source) or sources.has_held_out_split(x) for x in parts)


def _trained_on(name: str) -> str:
    """The fingerprint of a run's training tokens."""
    return str(locating.manifest(name).data["fingerprint"])


def _sized(run: Run, overrides: flag.Overrides, *, is_new_data: bool) -> Run:
    """With a length and a batch size that suit one device, where no flag sets them.

    A batch is the run's, up to 16 rows, and is read a microbatch at a time. Conversations that the
    run didn't train on get 2 rows, and a length that follows them.
    """
    sizes = {"batch_size": min(run.batch_size, 16)}
    if is_new_data and tasks.has_chat(run.data, run.model):
        sizes = {"batch_size": 2, "seq_len": 0}  # The run's length may cut these conversations.
    return run.updated({key: size for key, size in sizes.items() if key not in overrides})
