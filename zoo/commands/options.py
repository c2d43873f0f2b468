"""Flags that several commands share."""

import contextlib
import pathlib
from collections.abc import Mapping

import jax
from absl import flags

from policies.optimizers import kernels
from zoo import config
from zoo.checkpoints.workdir import absolute
from zoo.commands import flag
from zoo.config.run import Run
from zoo.errors import UserError
from zoo.runtime import cluster

CONFIG = [
    flag.string(
        "config",
        None,
        "A config file, or a bundled config's name. Change a key with --config.KEY=VALUE.",
    )
]


def read_config(values: flags.FlagValues, overrides: Mapping[str, str]) -> Run:
    if not values.config:
        raise UserError(
            f"--config is missing; give a file, or one of {', '.join(config.bundled())}"
        )
    return config.resolve(values.config, overrides)


KERNEL = [
    flag.enum(
        "update_kernel",
        "auto",
        kernels.NAMES,
        "What updates block formats. auto takes Pallas on a chip where it agrees with XLA.",
    )
]


LAUNCH = [
    flag.string(
        "coordinator_address",
        None,
        "HOST:PORT of process 0, for several processes outside Cloud TPU and Slurm.",
    ),
    flag.integer("num_processes", None, "How many there are.", 1),
    flag.integer("process_id", None, "Which this is, from 0.", 0),
    flag.string(
        "compilation_cache",
        None,
        "A folder or gs:// prefix that keeps compiled programs for later runs.",
    ),
]


def launched(values: flags.FlagValues) -> contextlib.AbstractContextManager[None]:
    """Sets JAX up as the flags of `define_launch` say."""
    if values.compilation_cache:
        folder = absolute(values.compilation_cache)
        if folder.exists() and not folder.is_dir():
            raise UserError(f"--compilation_cache={folder} is a file; give a folder")
        jax.config.update("jax_compilation_cache_dir", str(folder))
    given = cluster.Address(values.coordinator_address, values.num_processes, values.process_id)
    return cluster.joined(given)


def workdir(values: flags.FlagValues, suffix: str) -> str:
    """`--workdir`, or by default `runs/CONFIG-SUFFIX`."""
    return str(values.workdir or f"runs/{pathlib.Path(values.config).stem}-{suffix}")
