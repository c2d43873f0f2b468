"""Measures perplexity, masked-token accuracy or classification accuracy.

Change the data with --config.data.KEY=VALUE, --config.seq_len and --config.batch_size.
"""

import dataclasses
import json
from collections.abc import Iterable
from typing import Any

import jax
from flax import nnx

import policies
from zoo import config, data, pretrained
from zoo.commands import flag, options
from zoo.config.run import as_policy
from zoo.data import prepared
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


def run(values: flag.Values, overrides: flag.Overrides) -> None:
    name = options.model_name(values)
    options.check_overrides(overrides, *KEYS)
    origin = origins.read(name)
    asked = config.override({**origin.run.to_dict(), "microbatches": 1}, overrides)
    if "batch_size" not in overrides:  # the run's own batch size was for all its devices
        asked = dataclasses.replace(asked, batch_size=min(asked.batch_size, 16))
    tokenizer = values.tokenizer or overrides.get("data.tokenizer") or origin.tokenizer
    if not tokenizer and origin.published:
        raise UserError(f"{name} comes with no tokenizer; name one with --tokenizer")
    changes = {"tokenizer": tokenizer or asked.data.tokenizer}

    own = origin.run.data
    is_other = (asked.data.source, asked.data.split) != (own.source, own.split)
    if is_other:  # the run's held-out source doesn't belong to another dataset
        keys = ("held_out_source", "held_out_split")
        changes.update({key: overrides.get(f"data.{key}", "") for key in keys})
    asked = asked.updated({"data": changes})
    has_own_split = prepared.exists(asked.data.source) or asked.data.held_out_config
    whole = values.part == "all" if values.part else is_other and not has_own_split
    dataset = data.load(asked.data, asked.seq_len, asked.model, whole=whole)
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
