"""Flags of the commands that take a trained model."""

from collections.abc import Mapping

from absl import flags

from zoo.commands import flag
from zoo.errors import UserError

MODEL = [
    flag.string("model", None, "A run's workdir or checkpoint, or a Hugging Face name or folder."),
    flag.string("workdir", None, "The same as --model."),
    flag.string("tokenizer", "", "In place of the model's own."),
]


POLICY = [flag.string("policy", None, "A run's own by default, or else fp32.")]


def model_name(values: flags.FlagValues) -> str:
    if bool(values.model) == bool(values.workdir):
        raise UserError(
            "give one of --model and --workdir: a run, or a Hugging Face name or folder"
        )
    return str(values.model or values.workdir)


def check_overrides(overrides: Mapping[str, str], *allowed: str) -> None:
    """Refuses config keys that the command would ignore. `allowed` may name whole sections."""
    for key in overrides:
        if key.partition(".")[0] not in allowed:
            usable = f"only {', '.join(allowed)} can be set" if allowed else "see --help"
            raise UserError(f"--config.{key} means nothing to this command; {usable}")
