"""Loads a trained model or its tokenizer, from the Hugging Face Hub, a folder or a run."""

import dataclasses
import os
from collections.abc import Sequence
from typing import Any

import policies
from zoo import models
from zoo.config.run import as_policy
from zoo.data import tokenizers
from zoo.errors import UserError
from zoo.models import weights
from zoo.pretrained import origins


def from_pretrained(
    name: str | os.PathLike[str], policy: Any = "fp32", *, labels: Sequence[str] = (), seed: int = 0
) -> models.Model:
    """Loads a trained model, ready to call under a precision policy.

    Args:
      name: a Hugging Face name or folder, a run's workdir, or one of its checkpoints.
      policy: a `Policy` or a preset's name. To train, load under `fp32` and call
        `policy.prepare`, so that the low words keep the bits that rounding would drop.
      labels: class names, which make an encoder a classifier. It gets a new head, unless it has
        one for these classes.
      seed: seeds that new head.

    Returns:
      The model, with `policy` applied. Under a run's own policy, it has the weights that the run
        computed with. Quantized frozen weights stay so, since the model may not fit otherwise. A
        run's adapters are merged only under `fp32`, into unquantized weights.

    Examples:
      >>> import zoo
      >>> model = zoo.from_pretrained("openai-community/gpt2", "bf16")  # doctest: +SKIP
      >>> model.config.layers  # doctest: +SKIP
      12

      A name that stands for no model is an error:

      >>> zoo.from_pretrained("./no-such-run")
      Traceback (most recent call last):
      zoo.errors.UserError: ./no-such-run holds no checkpoint; ...
    """
    policy, name = as_policy(policy), os.fspath(name)
    run = origins.read(name).run
    # Rounding a merged weight would undo a small fine-tune.
    rounds_adapters = run.lora.rank and policy != policies.get("fp32")
    is_same = tuple(labels) in ((), run.model.labels)
    if rounds_adapters and not is_same:
        raise UserError(
            f"a new head needs the adapters of {name} merged, which would round them away; "
            "load it under fp32, and give that model to policy.prepare"
        )
    if (run.quantized or rounds_adapters) and is_same:
        spec, state = origins.load(name, weights_only=True)
        return policy.apply(weights.filled(spec.fresh, spec.held_weights(state, policy)))
    source = run.model
    target = dataclasses.replace(source, labels=labels) if labels else source
    found, fresh = weights.transfer(origins.saved_weights(name, policy), source, target, seed)
    if fresh and not labels:
        raise UserError(
            f"{name} has no weights for its {' or '.join(fresh)}; train them with init_from, "
            "or give from_pretrained labels= for a new classifier"
        )
    return policy.apply(weights.into_model(target, found))


def tokenizer(name: str, instead: str = "") -> tokenizers.Tokenizer:
    """Loads the tokenizer of a trained model, and checks that its ids fit the model.

    Args:
      name: the model, named as for `from_pretrained`.
      instead: a tokenizer to use in place of the model's own: `bytes`, a `tokenizer.json`, a
        folder or a Hugging Face name.

    Returns:
      The tokenizer, which has `encode` and `decode`.

    Examples:
      >>> from zoo import pretrained
      >>> tokenizer = pretrained.tokenizer("openai-community/gpt2")  # doctest: +SKIP
      >>> tokenizer.encode("Hello world").tolist()  # doctest: +SKIP
      [15496, 995]
    """
    origin = origins.read(name)
    if not (instead or origin.tokenizer):
        raise UserError(f"{name} comes with no tokenizer; name one with --tokenizer")
    found = tokenizers.of(
        dataclasses.replace(origin.run.data, tokenizer=instead or origin.tokenizer)
    )
    if found.vocabulary > origin.run.model.vocabulary:
        raise UserError(
            f"the tokenizer {found.name} has {found.vocabulary} tokens and {name} only "
            f"{origin.run.model.vocabulary}; name the model's own with --tokenizer"
        )
    return found
