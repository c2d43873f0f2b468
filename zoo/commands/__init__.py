"""`python -m zoo COMMAND`: a module for each, with a list `FLAGS` and `run(flags, overrides)`.

A command that takes only some config keys names them, or their sections, in `KEYS`.
"""

import importlib
import os
import sys
from collections.abc import Sequence

from absl import flags, logging

from policies import EmulationWarning, PolicyError
from policies.extend import unknown
from zoo.errors import UserError
from zoo.runtime import allocator, buckets, gpu_memory, memory, terminal

__all__ = ["main"]

COMMANDS = {
    "train": "train a model, or resume its run",
    "compare": "train several policies from the same weights and batches",
    "plan": "compile a run for TPUs or GPUs, and see whether it fits",
    "calibrate": "measure which matmuls or weights can stay narrow, and print that policy",
    "preview": "show rows of data as they are trained, with the targets marked",
    "prepare": "tokenize a source once, into memory-mapped shards",
    "evaluate": "measure a model's perplexity or accuracy",
    "predict": "label each row of a file with a classifier",
    "sample": "continue a prompt, or a file of them",
    "export": "write a model for transformers, vLLM or llama.cpp, quantized or not",
}
_HELP = {"-h", "--help", "--helpfull", "help"}
_OVERRIDE = "--config."
_LESS_MEMORY = "close other programs, or give it a smaller model, batch or length"


def main(argv: Sequence[str]) -> int:
    """Runs a command in this process, as `python -m zoo` does.

    A mistake that the user can fix is printed to stderr as one line, and isn't raised. JAX chooses
    its devices and its compilation cache once in a process.

    Args:
      argv: the command's name and its flags, without the program's name.

    Returns:
      The exit status. It is 0 for success, 1 for an error, 2 if no command is given, and 128
        plus the signal's number if a signal stopped the command.

    Examples:
      >>> from zoo.commands import main
      >>> status = main(["--help"])
      usage: python -m zoo COMMAND [--help]
      ...
      >>> status
      0
    """
    try:
        with buckets.as_user_errors(), memory.as_user_error("the command", _LESS_MEMORY):
            return _dispatch(list(argv))
    except (UserError, PolicyError, flags.Error, OSError) as error:
        print("error:", terminal.one_line(str(error)), file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130


def _dispatch(argv: list[str]) -> int:
    if not argv or argv[0] in _HELP:
        print("usage: python -m zoo COMMAND [--help]\n")
        print(*(f"  {name:10}{summary}" for name, summary in COMMANDS.items()), sep="\n")
        return 0 if argv else 2
    if argv[0] not in COMMANDS:
        raise UserError(unknown("command", argv[0], COMMANDS))
    allocator.keep_freed_memory()
    buckets.use_gcsfs()
    buckets.silence()
    _silence_xla()
    command = importlib.import_module(f"{__name__}.{argv[0]}")
    from zoo.commands import usage  # noqa: PLC0415 (it loads JAX, which the list above doesn't need)
    from zoo.runtime import hub  # noqa: PLC0415

    values = flags.FlagValues()
    for define in command.FLAGS:
        define(flag_values=values)
    if _HELP & set(argv[1:]):
        print(usage.help_text(command, values))
        return 0
    rest, overrides = _take_overrides(argv)
    try:
        extra = values(rest)[1:]
    except flags.UnrecognizedFlagError as error:
        if key := usage.key_for(error.flagname, command, values):
            raise UserError(
                f"--{error.flagname} is no flag; did you mean --config.{key}?"
            ) from None
        raise
    if extra:
        raise UserError(f"unexpected argument {extra[0]!r}; flags look like --name=value")
    # Grain and Orbax read absl's global flags, and log tracebacks of errors that they raise too.
    flags.FLAGS.mark_as_parsed()
    logging.set_verbosity(logging.FATAL)
    gpu_memory.reserve()
    with hub.own_commits(), terminal.warning_once(EmulationWarning):
        return command.run(values, overrides) or 0


def _silence_xla() -> None:
    """XLA logs pages about a program that doesn't fit, where the user needs our one line.

    `TF_CPP_MIN_LOG_LEVEL=0` brings its log back. A 1 doesn't, since JAX sets that by itself.
    """
    if os.environ.get("TF_CPP_MIN_LOG_LEVEL", "1") == "1":
        os.environ["TF_CPP_MIN_LOG_LEVEL"] = "3"


def _take_overrides(argv: list[str]) -> tuple[list[str], dict[str, str]]:
    """Separates the `--config.KEY=VALUE` overrides from the arguments that absl parses."""
    rest, overrides = [], {}
    while argv:
        argument = argv.pop(0)
        if not argument.startswith(_OVERRIDE):
            rest.append(argument)
            continue
        key, equals, text = argument.removeprefix(_OVERRIDE).partition("=")
        if not equals:
            text = argv.pop(0) if argv and not argv[0].startswith("--") else "true"
        overrides[key] = text
    return rest, overrides
