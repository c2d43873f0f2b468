"""Flags that several commands share."""

import contextlib
import pathlib
import sys

import jax

import policies
from policies.extend import KERNELS
from zoo import config
from zoo.checkpoints.workdir import absolute, is_remote
from zoo.commands import flag
from zoo.config import Run
from zoo.errors import UserError
from zoo.models import Model, rounding
from zoo.pretrained import export, loading, origins, served
from zoo.runtime import cluster, terminal
from zoo.state import as_policy

CONFIG = [
    flag.string(
        "config",
        None,
        "A config file, or a bundled config's name. Change a key with --config.KEY=VALUE.",
    )
]


def read_config(values: flag.Values, overrides: flag.Overrides) -> Run:
    if not values.config:
        raise UserError(
            f"--config is missing; give a file, or one of {', '.join(config.bundled())}"
        )
    return config.resolve(values.config, overrides)


KERNEL = [
    flag.enum(
        "update_kernel",
        "auto",
        KERNELS,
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


def launched(values: flag.Values) -> contextlib.AbstractContextManager[None]:
    """Sets up the compilation cache, and joins the run's other processes."""
    if values.compilation_cache:
        folder = absolute(values.compilation_cache)
        if folder.exists() and not folder.is_dir():
            raise UserError(f"--compilation_cache={folder} is a file; give a folder")
        jax.config.update("jax_compilation_cache_dir", str(folder))
    if is_remote(jax.config.jax_compilation_cache_dir or ""):
        # XLA's own caches, such as the GPU autotuner's, would take the URL for a local path.
        jax.config.update("jax_persistent_cache_enable_xla_caches", "none")
    given = cluster.Address(values.coordinator_address, values.num_processes, values.process_id)
    return cluster.joined(given)


def workdir(values: flag.Values, suffix: str) -> str:
    """`--workdir`, or by default `runs/CONFIG-SUFFIX`."""
    return str(values.workdir or f"runs/{pathlib.Path(values.config).stem}-{suffix}")


MODEL = [
    flag.string("model", None, "A run's workdir or checkpoint, or a Hugging Face name or folder."),
    flag.string("workdir", None, "The same as --model."),
    flag.string("tokenizer", "", "In place of the model's own."),
]


SERVING = [
    flag.enum(
        "serving",
        None,
        rounding.CHOICES,
        "The format to round the weights to, as export would; by default the run's own.",
    )
]
POLICY = [
    flag.string("policy", None, "A run's own by default; fp32 for QLoRA and other models."),
    *SERVING,
]


def model_name(values: flag.Values) -> str:
    if bool(values.model) == bool(values.workdir):
        raise UserError(
            "give one of --model and --workdir: a run, or a Hugging Face name or folder"
        )
    name = str(values.model or values.workdir)
    if note := origins.choice_note(name):
        print(terminal.one_line(note), file=sys.stderr)
    return name


def policy(values: flag.Values, overrides: flag.Overrides, run: Run) -> policies.Policy:
    """The policy to use a trained model under. `run` has had `overrides` applied.

    It has no `serving`, since the weights are rounded once, as they are loaded.
    A run that quantizes frozen weights defaults to fp32, which gives the model that it exports.
    """
    if values.policy:
        return as_policy(values.policy).without_serving
    if run.quantized and "policy" not in overrides:
        return policies.get("fp32")
    return run.inference_policy


def served_weights(
    name: str, values: flag.Values, overrides: flag.Overrides
) -> served.Served | None:
    """The weights of `name` in the format that a flag gives, or else in its own; or None."""
    given = as_policy(values.policy or overrides.get("policy") or "fp32")
    serving = values.serving or (given if given.serves else None)
    chosen = loading.rounding_for(origins.read(name).run, serving)
    return served.read(name, chosen) if chosen else None


def trained_model(
    name: str,
    values: flag.Values,
    overrides: flag.Overrides,
    run: Run,
    *,
    rounded: served.Served | None = None,
    as_exported: bool = False,
    tokens: int = 0,
) -> Model:
    """The model `name`, loaded for inference. With `as_exported`, the default policy is fp32.

    It has the `rounded` weights if there are any, and otherwise its wide ones.
    A default gives way to weights in bfloat16 where float32 ones wouldn't fit the device beside a
    batch of this many `tokens`.
    """
    is_default = not (values.policy or "policy" in overrides)
    chosen = policies.get("fp32") if as_exported and is_default else policy(values, overrides, run)
    if rounded:
        return loading.rounded_for_inference(run, rounded, chosen, is_default, tokens)
    return loading.for_inference(name, chosen, may_round=is_default, tokens=tokens)


def output_folder(values: flag.Values) -> pathlib.Path:
    """The path that `--output` names. Refuses one that isn't a new or empty local folder."""
    if not values.output:
        raise UserError("--output is missing; give a new folder")
    return export.new_folder(values.output)


def check_overrides(overrides: flag.Overrides, *allowed: str) -> None:
    """Refuses config keys that the command would ignore. `allowed` may name whole sections."""
    for key in overrides:
        if key not in allowed and key.partition(".")[0] not in allowed:
            usable = f"only {', '.join(allowed)} can be set" if allowed else "see --help"
            raise UserError(f"--config.{key} means nothing to this command; {usable}")
