"""The first weights of a run that starts from a trained model."""

from typing import Any

from policies.extend import is_frozen, routers
from zoo import data
from zoo.config import Run
from zoo.data import tokenizers
from zoo.data.readers import token_files
from zoo.errors import UserError
from zoo.models import lazy, lora, weights
from zoo.models.lazy import Lazy
from zoo.pretrained import narrowing, origins
from zoo.runs.trainer import RunTrainer
from zoo.runtime import hosts, terminal


def first_weights(trainer: RunTrainer, say: terminal.Say = lambda _: None) -> dict[str, Lazy]:
    """The weights of `init_from` for `RunTrainer.start`, on the mesh; none if that isn't set.

    A head that they lack is newly initialized. Trained ones are dithered if the run asks for that.
    Adapters come too if the run goes on with them, and are merged otherwise.
    """
    run = trainer.run
    if not run.init_from:
        if run.model.published_formats:
            raise run.model.error("published_formats", "comes from init_from; leave it out")
        return {}
    with hosts.together():
        origin = origins.read(run.init_from)
        note = origins.choice_note(run.init_from)
    goes_on = run.takes_adapters_of(origin.run)
    held = origins.held_weights(run.init_from, trainer.mesh, base=origins.OWN if goes_on else None)
    found = weights.regrouped(held.weights, run.model)
    adapters = {name: weight for name, weight in found.items() if lora.is_adapter(name)}
    if note:
        say(note)
    if origin.run.policy.serves and not run.policy.serves:
        say(
            f"{run.init_from} was trained for a served format, and this run starts from its "
            "unrounded weights; set serving to keep it fit for that format"
        )
    if goes_on:
        say(f"Going on with the adapters of {run.init_from}")
    elif adapters:
        say(f"To start, the adapters of {run.init_from} are merged into its weights")
    first, fresh = weights.transfer(found, origin.run.model, run.model, run.seed)
    taken = {name for name in first if first[name] is found.get(name)}
    if stuck := sorted(set(trainer.spec.frozen) & set(first) - taken):
        raise UserError(f"{run.init_from} has no {stuck[0]}, so it can't be frozen; train it first")
    if fresh:
        say(f"Not from {run.init_from}, so starting afresh: {', '.join(fresh)}")
    for name, weight in first.items():
        weight = weight.placed(trainer.spec.weight_shardings[name])
        if not goes_on:
            weight = lora.added_to(name, weight, adapters, origin.run.lora)
        if _is_frozen_in_bfloat16(trainer, name):
            weight = _unbiased(weight, run.seed, name, held.is_published)
        elif name in taken and run.dithers(name):
            weight = narrowing.dithered(weight, run.seed, name)
        first[name] = weight
    return first | lora.carried(adapters, origin.run.lora, run.lora) if goes_on else first


def check_tokenizer(run: Run, dataset: data.Data) -> None:
    """Refuses to read a text as bytes for a model whose ids mean something else."""
    if not run.init_from or run.data.tokenizer != tokenizers.BYTES:
        return
    origin = origins.read(run.init_from)
    if origin.tokenizer or origin.run.model.vocabulary == dataset.tokenizer.vocabulary:
        return
    if not (has_learned_bytes(origin) or _holds_ids(run.data.source)):
        raise UserError(
            f"{run.init_from} comes with no tokenizer, and its {origin.run.model.vocabulary:,} "
            "tokens aren't bytes; name its own with data.tokenizer"
        )


def has_learned_bytes(origin: origins.Origin) -> bool:
    """Whether a model that has no tokenizer was trained on text, and not on ready-made ids."""
    return not origin.published and not _holds_ids(origin.run.data.source)


def _holds_ids(source: str) -> bool:
    try:
        return bool(token_files.find(source))
    except UserError:  # The data of an earlier run may be gone.
        return source.endswith((".bin", ".idx"))


def _is_frozen_in_bfloat16(trainer: RunTrainer, name: str) -> bool:
    """Whether a weight is frozen unquantized, and is rounded to bfloat16 to be held or used."""
    if (like := trainer.spec.frozen.get(name)) is None or is_frozen(like):
        return False
    return "bfloat16" in (like.dtype, routers.settings(trainer.run.policy, name).compute_dtype)


def _unbiased(weight: Lazy, seed: int, name: str, is_published: bool) -> Lazy:
    """Each layer of a published stack is judged alone, so that its files are read only once."""
    if not (is_published and lazy.is_stack(weight)) or weight.dtype == "bfloat16":
        return narrowing.on_the_grid(weight, seed, name)

    def alone(part: Any, _: lazy.Layer) -> Any:
        return narrowing.on_the_grid(lazy.as_lazy(part), seed, name).astype("float32").read(0)

    return weight.map(alone)
