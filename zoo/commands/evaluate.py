"""Measures perplexity, masked-token accuracy or classification accuracy.

Change the data with --config.data.KEY=VALUE, --config.seq_len and --config.batch_size.
"""

import contextlib
import json
from collections.abc import Iterable
from typing import Any

import jax
from flax import nnx

import policies
from zoo import config, data, pretrained
from zoo.commands import flag, options
from zoo.config.run import Run, as_policy
from zoo.data import prepared, tasks
from zoo.data.tasks import chat
from zoo.errors import UserError
from zoo.pretrained import origins
from zoo.runtime import terminal
from zoo.training import metrics

FLAGS = [
    *options.MODEL,
    *options.POLICY,
    flag.enum(
        "part",
        None,
        ["held_out", "all"],
        "Of the data. By default all of a source or split that you name, unless it is the run's "
        "own or a prepared folder.",
    ),
    flag.integer("batches", 0, "The most, evenly spread; 0: all.", 0),
    flag.boolean("json", False, "Print one JSON object."),
]
KEYS = ("data", "seq_len", "batch_size", "policy")
_CHAT_LENGTH = 2048  # a published model has no seq_len, and the default would cut most chats


def run(values: flag.Values, overrides: flag.Overrides) -> None:
    name = options.model_name(values)
    options.check_overrides(overrides, *KEYS)
    origin = origins.read(name)
    asked, is_other = _asked(origin.run, overrides)
    tokenizer = values.tokenizer or overrides.get("data.tokenizer") or origin.tokenizer
    if not tokenizer and origin.published:
        raise UserError(f"{name} comes with no tokenizer; name one with --tokenizer")
    asked = asked.updated({"data": {"tokenizer": tokenizer or asked.data.tokenizer}})
    asked = _sized(asked, overrides, is_published=bool(origin.published))

    has_own_split = prepared.exists(asked.data.source) or asked.data.held_out_config
    whole = values.part == "all" if values.part else is_other and not has_own_split
    dataset = data.load(asked.data, asked.seq_len, asked.model, whole=whole)
    if not len(dataset.held_out):
        raise UserError(f"none of {asked.data.source} is held out; name other data, or --part=all")
    if dataset.complete(asked.model).labels != asked.model.labels:
        raise UserError(
            f"the data has the labels {', '.join(dataset.labels[:12])}, and {name} knows "
            f"{', '.join(asked.model.labels[:12]) or 'none'}; train on them with init_from"
        )

    policy = as_policy(values.policy or asked.policy)
    batches = dataset.eval_batches(asked.batch_size, values.batches or len(dataset.held_out))
    model = pretrained.from_pretrained(name, policy)
    figures = asked.task.figures(_means(asked.task, model, policy, batches))
    if values.json:
        print(json.dumps(metrics.finite(figures)))
        return
    out = terminal.console()
    part = "all of" if whole else "the held-out part of"
    for line in (*dataset.notes, f"{name} under {policy.name}, on {part} {asked.data.source}"):
        terminal.say(out, line)
    for key, value in figures.items():
        shown = f"{value:,}" if key == "targets" else f"{value:.4f}"
        terminal.say(out, f"  {key.replace('_', ' ')}: {shown}")


def _asked(own: Run, overrides: flag.Overrides) -> tuple[Run, bool]:
    """The run with `overrides`, and whether they name other data than it trained on."""
    values = {**own.to_dict(), "microbatches": 1}
    named = {key: getattr(own.data, key) for key in ("source", "split")}
    if all(overrides.get(f"data.{key}", value) == value for key, value in named.items()):
        return config.override(values, overrides), False
    values["data"] |= {"held_out_source": "", "held_out_split": ""}
    if overrides.get("data.source", own.data.source) != own.data.source:
        values["data"] |= {"columns": "", "weights": ""}
    asked = config.override(values, overrides)
    # A run that was told to read conversations may be given plain text now.
    if own.data.task and own.task is chat.CHAT and "data.task" not in overrides:
        with contextlib.suppress(UserError):
            if chat.holds_conversations(asked.data):
                return asked, True
        asked = asked.updated({"data": {"task": ""}})
    return asked, True


def _sized(run: Run, overrides: flag.Overrides, *, is_published: bool) -> Run:
    """With a length and a batch size that suit one device, where no flag sets them."""
    sizes = {"batch_size": min(run.batch_size, 16)}
    if is_published and tasks.has_chat(run.data, run.model):
        sizes = {"batch_size": 2, "seq_len": min(_CHAT_LENGTH, run.model.max_length)}
    return run.updated({key: size for key, size in sizes.items() if key not in overrides})


def _means(
    task: data.Task, model: nnx.Module, policy: policies.Policy, batches: Iterable[data.Batch]
) -> dict[str, float]:
    graphdef, state = nnx.split(model)

    @jax.jit
    def measure(state: Any, batch: data.Batch) -> Any:
        return policy.transform(task.sums)(nnx.merge(graphdef, state), batch)

    totals: dict[str, float] = {}
    for batch in batches:
        for key, value in jax.device_get(measure(state, batch)).items():
            totals[key] = totals.get(key, 0) + float(value)
    count = round(totals.pop("targets"))
    return {**{key: total / max(count, 1) for key, total in totals.items()}, "targets": count}
