"""A trained model by name: on the Hugging Face Hub, in such a folder, or in one of our runs."""

import dataclasses
import os
from collections.abc import Sequence
from typing import Any

from zoo import models
from zoo.config.run import as_policy
from zoo.data import tokenizers
from zoo.errors import UserError
from zoo.models import weights
from zoo.pretrained import origins


def from_pretrained(
    name: str | os.PathLike[str], policy: Any = "fp32", *, labels: Sequence[str] = (), seed: int = 0
) -> models.Model:
    """The model called `name`, ready to call under `policy`.

    Args:
      name: a Hugging Face name or folder, a run's workdir, or one of its checkpoints.
      policy: a `Policy` or a preset's name. To train, load under `fp32` and call
        `policy.prepare`, so that the low words keep what rounding takes.
      labels: makes an encoder a classifier of these classes, with a new head unless it has them.
      seed: for that new head.
    """
    policy, name = as_policy(policy), os.fspath(name)
    source = origins.read(name).run.model
    target = dataclasses.replace(source, labels=labels) if labels else source
    found, fresh = weights.transfer(origins.saved_weights(name), source, target, seed)
    if fresh and not labels:
        raise UserError(
            f"{name} has no weights for its {' or '.join(fresh)}; train them with init_from, "
            "or give from_pretrained labels= for a new classifier"
        )
    return policy.apply(weights.into_model(target, found))


def tokenizer(name: str, instead: str = "") -> tokenizers.Tokenizer:
    """The tokenizer of the model called `name`, or the one called `instead`."""
    origin = origins.read(name)
    if not (instead or origin.tokenizer):
        raise UserError(f"{name} comes with no tokenizer; name one with --tokenizer")
    found = tokenizers.load(instead or origin.tokenizer)
    if found.vocabulary > origin.run.model.vocabulary:
        raise UserError(
            f"the tokenizer {found.name} has {found.vocabulary} tokens and {name} only "
            f"{origin.run.model.vocabulary}; name the model's own with --tokenizer"
        )
    return found
