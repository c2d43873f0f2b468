"""Trains several policies from the same weights and batches, and compares them.

Writes summary.json and comparison.png. The same command again goes on where it stopped.
"""

from collections.abc import Mapping

from absl import flags

from zoo.commands import options
from zoo.comparison import experiment
from zoo.errors import UserError


def define(values: flags.FlagValues) -> None:
    options.define_config(values)
    flags.DEFINE_list(
        "policies",
        "mixed_bf16,bf16,collage_light,collage_plus",
        "Presets, or names from the config's variants.",
        flag_values=values,
    )
    flags.DEFINE_string(
        "reference",
        None,
        "What gap and drift are measured from; mixed_bf16 if listed, or else the first.",
        flag_values=values,
    )
    flags.DEFINE_list(
        "seeds", None, "Seeds to average over; the config's by default.", flag_values=values
    )
    flags.DEFINE_string(
        "workdir",
        None,
        "Where the runs are kept; runs/CONFIG-compare by default.",
        flag_values=values,
    )
    options.define_launch(values)


def run(values: flags.FlagValues, overrides: Mapping[str, str]) -> int:
    base = options.read_config(values, overrides)
    try:
        seeds = [int(seed) for seed in values.seeds or [base.seed]]
    except ValueError:
        raise UserError(
            f"--seeds={','.join(values.seeds)} must be whole numbers, as in 0,1,2"
        ) from None
    with options.launched(values):
        return experiment.compare(
            base, values.policies, values.reference, seeds, options.workdir(values, "compare")
        )
