"""Trains a model. The same command again resumes it."""

from collections.abc import Mapping

from absl import flags

import policies
from zoo.commands import options
from zoo.training import loop


def define(values: flags.FlagValues) -> None:
    options.define_config(values)
    flags.DEFINE_string(
        "workdir", None, "Where the run is kept; runs/CONFIG-POLICY by default.", flag_values=values
    )


def run(values: flags.FlagValues, overrides: Mapping[str, str]) -> int:
    run = options.read_config(values, overrides)
    name = run.policy.name if run.policy.name in policies.names() else "custom"
    return loop.train(run, options.workdir(values, name)).exit_status
