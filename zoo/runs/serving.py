"""What a run checks, and says, before it trains through a served format."""

import dataclasses

import jax.numpy as jnp

from policies.extend import is_frozen
from zoo import data
from zoo.config import Run
from zoo.errors import UserError
from zoo.models import sharding
from zoo.models.lazy import Lazy
from zoo.pretrained import compressed, export, gguf, origins, served
from zoo.runs import init_from
from zoo.runs.trainer import RunTrainer

_EIGHT_BITS = ("int8", "q8_0", "fp8")


def check(run: Run, dataset: data.Data | None = None) -> None:
    """Refuses a run that no file could hold. Its model must be completed."""
    if not run.policy.serves:
        return
    try:
        export.check(run)
        if not set(served.rounding(run).used) <= set(compressed.FORMATS):
            # For ready-made ids, the tokenizer is named only when the model is exported.
            if dataset and dataset.vocabulary == dataset.tokenizer.vocabulary:
                gguf.check(run.model, dataset.tokenizer)
            else:
                gguf.check_model(run.model)
    except UserError as error:
        raise UserError(
            f"no file could hold what this run serves: {error.cause}; "
            "change serving, or leave it out"
        ) from None


def notes(run: Run) -> list[str]:
    """The served and the frozen formats, and any warnings."""
    if not run.policy.serves:
        return []
    rounding = served.rounding(run)
    if not rounding.formats:
        return ["warning: serving rounds none of this model's weights"]
    line = f"Serving: {' and '.join(rounding.used)}"
    if run.quantized:
        line += f", on frozen weights in {' and '.join(run.quantized)}"
    found = [line]
    if narrow := [name for name in run.quantized if name not in (*_EIGHT_BITS, *rounding.used)]:
        found.append(
            f"warning: the served file keeps the error of the frozen weights in {narrow[0]}, and "
            "adds its own; hold them in int8 if that fits"
        )
    return found


def at_start(run: Run, source: str, rounding: served.Rounding) -> served.Served:
    """The served weights that `run` began with. `source` has what its `init_from` had then.

    Rounding `source` itself would give other codes wherever the run has cast or dithered a weight,
    and that noise can be larger than all that DPO has changed.
    """
    run = dataclasses.replace(run, init_from=source, offload="none")
    trainer = RunTrainer(run, sharding.one_device())
    likes = trainer.spec.held_weights(trainer.spec.shapes, run.policy)

    def as_stored(name: str, weight: Lazy) -> Lazy:
        if not is_frozen(like := likes[name].like):
            return weight.astype(like.dtype)
        if is_frozen(weight.like):
            return weight
        wide = weight.astype(jnp.float32)
        return wide.map(lambda part, _: run.policy.freeze({name: part})[name][...])

    first = {name: as_stored(name, x) for name, x in init_from.first_weights(trainer).items()}
    return served.from_held(origins.Held(run, first, {}), rounding)
