"""Flags that several commands share."""

import pathlib
from collections.abc import Mapping

from absl import flags

from zoo import config
from zoo.errors import UserError
from zoo.run import Run


def define_config(values: flags.FlagValues) -> None:
    flags.DEFINE_string(
        "config",
        None,
        "A config file, or a bundled config's name. Change a key with --config.KEY=VALUE.",
        flag_values=values,
    )


def read_config(values: flags.FlagValues, overrides: Mapping[str, str]) -> Run:
    if not values.config:
        raise UserError(
            f"--config is missing; give a file, or one of {', '.join(config.bundled())}"
        )
    return config.resolve(values.config, overrides)


def workdir(values: flags.FlagValues, suffix: str) -> str:
    """`--workdir`, or by default `runs/CONFIG-SUFFIX`."""
    return str(values.workdir or f"runs/{pathlib.Path(values.config).stem}-{suffix}")
