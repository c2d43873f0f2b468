"""The config keys that a run takes from `init_from`: the model's shape, and the tokenizer."""

import dataclasses

from zoo.checkpoints import store, workdir
from zoo.config import Run
from zoo.data import tokenizers
from zoo.errors import UserError
from zoo.models import ModelConfig, weights
from zoo.models.config import TRAINING_KEYS
from zoo.pretrained import origins

# These may differ from the trained model's.
_OWN_KEYS = ("next_sentence", "labels", "pooling", "published_formats")


def with_model(run: Run, folder: str = "") -> Run:
    """`run` with the model's shape and the tokenizer taken from `init_from`, if that is set."""
    if not run.init_from:
        return run
    try:
        origin = origins.read(run.init_from)
    except UserError:
        if not (folder and store.steps(workdir.absolute(folder) / workdir.CHECKPOINTS)):
            raise
        origin = origins.read(folder)  # a run with its own checkpoint no longer needs `init_from`
    goes_on = run.takes_adapters_of(origin.run)
    return with_tokenizer(with_shape(run, origin.run.model if goes_on else origin.merged), origin)


def with_shape(run: Run, source: ModelConfig) -> Run:
    """`run` with the `model.*` keys of `source`. Refuses one that the run has set differently."""
    shape = {k: v for k, v in dataclasses.asdict(source).items() if k not in TRAINING_KEYS}
    for key in shape:
        asked, theirs = getattr(run.model, key), source.resolved(key)
        if key not in _OWN_KEYS and asked not in (getattr(ModelConfig, key), theirs):
            raise run.model.error(key, f"isn't the {theirs!r} of {run.init_from}; leave it out")
    shape["next_sentence"] &= run.model.next_sentence
    for key in ("labels", "pooling"):
        shape[key] = getattr(run.model, key) or shape[key]
    if run.model.balance_loss == ModelConfig.balance_loss:
        shape["balance_loss"] = source.balance_loss
    run = run.updated({"model": shape})

    def stays_quantized(name: str) -> bool:
        return not (run.trained.includes(name) or run.policy.propagates)

    kept = weights.published_formats(run.model, stays_quantized)
    return run.updated({"model": {"published_formats": kept}})


def with_tokenizer(run: Run, origin: origins.Origin) -> Run:
    """`run` with the tokenizer of `origin`, the model that its `init_from` names."""
    if not (own := origin.tokenizer):
        return run
    if run.data.tokenizer not in (tokenizers.BYTES, own):
        asked = tokenizers.load(run.data.tokenizer)
        if asked.digest != tokenizers.load(own).digest:
            raise run.data.error(
                "tokenizer", f"isn't the one that {run.init_from} has; leave it out"
            )
        if asked.chat_templates:  # as when a base model is tuned with its chat model's template
            return run
    return run.updated({"data": {"tokenizer": own}})
