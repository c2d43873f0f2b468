"""Measures which matmuls or weights can stay narrow within a budget, and prints that policy.

It runs the config's `init_from` on training examples. It chooses for the policy's `serving`, or
else for its `frozen` if the run freezes weights, or else for its `fp8`.
"""

import dataclasses
import json
import shlex
from typing import Any

import policies
from zoo.commands import flag, options
from zoo.runs import calibrating
from zoo.runtime import terminal

FLAGS = [
    *options.CONFIG,
    flag.number("budget", 0.01, "The most that the loss may move, in nats.", 0),
    flag.enum("field", None, ("serving", "frozen", "fp8"), "What to choose, if several are set."),
    flag.integer("targets", 4096, "About how many targets to measure on.", 1),
    flag.boolean("json", False, "Print the policy's fields and its figures as JSON."),
]


def run(values: flag.Values, overrides: flag.Overrides) -> None:
    run = options.read_config(values, overrides)
    found = calibrating.calibrate(run, values.budget, values.field, values.targets)
    if values.json:
        figures = {key: getattr(found, key) for key in ("cost", "speedup", "bytes_per_weight")}
        print(json.dumps({"policy": found.policy.to_dict(), **figures}))
        return
    flag_text = f"--config.policy={shlex.quote(_readable(found.policy))}"
    if run.policy.serves and not found.policy.serves:  # A new policy alone would keep the format.
        flag_text += " --config.serving=none"
    terminal.say(terminal.console(), f"\n{found}\n\nTo train with it, add:\n{flag_text}")


def _readable(policy: policies.Policy) -> str:
    """A preset's name, or JSON with a line for each override."""
    if policy.name in policies.names():
        return policy.name
    return json.dumps(_without_defaults(policy)).replace('{"pattern"', '\n  {"pattern"')


def _without_defaults(value: Any) -> Any:
    if isinstance(value, tuple):
        return [_without_defaults(each) for each in value]
    if not dataclasses.is_dataclass(value):
        return value
    changed = (x.name for x in dataclasses.fields(value) if getattr(value, x.name) != x.default)
    return {name: _without_defaults(getattr(value, name)) for name in changed}
