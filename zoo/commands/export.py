"""Writes a trained model as a folder that `transformers` loads."""

import contextlib
import dataclasses
from collections.abc import Iterator

from zoo.commands import flag, options
from zoo.config import Run
from zoo.data.config import PREFERENCE
from zoo.errors import UserError
from zoo.models import lazy, lora, weights
from zoo.models.lazy import Lazy
from zoo.pretrained import bases, export, huggingface, narrowing, origins
from zoo.pretrained.huggingface import adapter, configs
from zoo.runtime import atomic, terminal

_OWN = "run"
FLAGS = [
    *options.MODEL,
    flag.string("output", None, "A new folder."),
    flag.enum(
        "dtype",
        "float32",
        export.DTYPES,
        "float32 merges the low words in; bfloat16 rounds so that a small fine-tune survives.",
    ),
    flag.boolean("adapter", False, "Write a LoRA run's adapter for PEFT, and not the whole model."),
    flag.string(
        "base",
        "",
        f"Where a run's base model is now, if it has moved; or `{_OWN}`, to merge the adapters "
        "onto the run's own quantized copy of it.",
    ),
]


def run(values: flag.Values, overrides: flag.Overrides) -> None:
    name = options.model_name(values)
    options.check_overrides(overrides)
    target = options.output_folder(values)
    origin = origins.read(name)
    config = origin.run.model
    configs.architecture_of(config)
    text = export.text_files(name, config, values.tokenizer)

    base = _adapters_base(name, origin, values.base) if values.adapter else None
    with atomic.folder(target) as folder:
        if base:
            trained = _adapters(name, origin, base)
            adapter.write(
                folder, config, origin.run.lora, trained, values.dtype, base.name, base.model_type
            )
            notes = list(_adapter_notes(base))
        else:
            source = _frozen_source(name, origin, values.base)
            found = _whole(name, values.dtype, source)
            huggingface.write(folder, config, found, values.dtype, text.stated.token_ids)
            notes = [f"Its frozen weights are those of {source}, unquantized"] if source else []
            if values.dtype == "float32" and _is_lost_in_a_cast(origin.run):
                notes.append("A cast can undo its DPO; for bfloat16, use --dtype=bfloat16")
        text.write(folder, config)
    without = "" if text.tokenizer else ", without a tokenizer (--tokenizer adds one)"
    for line in (f"Wrote {values.output} in {values.dtype}{without}", *notes):
        terminal.say(terminal.console(), line)


def _is_lost_in_a_cast(run: Run) -> bool:
    """Whether DPO has left the weights so near their published values that they round back."""
    return run.data.task == PREFERENCE and bool(run.lora.rank or not run.is_dithered)


def _whole(name: str, dtype: str, source: str) -> dict[str, Lazy]:
    held = origins.held_weights(name, base=source)
    found = held.merged()
    if missing := sorted(set(weights.shapes(held.run.model)) - set(found)):
        raise UserError(f"{name} has no weights for {missing[0]}; train them with init_from")
    if dtype == "bfloat16":
        return {key: narrowing.in_bfloat16(held, key, weight) for key, weight in found.items()}
    return found


def _frozen_source(name: str, origin: origins.Origin, asked: str) -> str:
    """The model that a merged export takes frozen weights from, or `origins.OWN`."""
    base = None if origin.published else bases.of_run(name)
    if asked and not base:
        raise UserError(f"--base needs a run that froze weights of init_from, and {name} is none")
    if asked == _OWN or not base:
        return origins.OWN
    if asked:
        return origins.unquantized_base(base.moved_to(asked))
    return origins.unquantized_base(base) if origin.run.quantized else origins.OWN


def _adapters_base(name: str, origin: origins.Origin, asked: str) -> bases.Base:
    """The model that a run's adapters belong to, if they still do."""
    if not (base := bases.of_run(name) if origin.run.lora.rank else None):
        raise UserError(f"--adapter needs a run with lora.rank and init_from, and {name} is none")
    if asked == _OWN:
        raise UserError(f"an adapter holds no frozen weights; leave out --base={_OWN} or --adapter")
    if asked:
        base = base.moved_to(asked)
    elif base.has_changed():
        raise UserError(
            f"the base model {base.name} has changed since {name} was trained on it; "
            "put it back, give its place as --base, or export without --adapter"
        )
    with contextlib.suppress(UserError):  # A checkpoint of format 2 doesn't record the type.
        if not base.model_type and huggingface.is_published(base.name):
            return dataclasses.replace(base, model_type=huggingface.Published(base.name).model_type)
    return base


def _adapters(name: str, origin: origins.Origin, base: bases.Base) -> weights.Weights:
    """What `adapter.write` takes. Only the rows of `lora.tokens` need any frozen weight."""
    run, has_rows = origin.run, bool(origin.run.lora.token_ids)
    source = base.find() if has_rows else None
    held = origins.held_weights(name, base=source or origins.OWN).weights
    found = {key: weight for key, weight in held.items() if run.trained.includes(key)}
    for table in lora.token_tables(run.model) if has_rows else ():
        found[table] = lora.added_to(table, held[table], held, run.lora)
    return lazy.read_all(found)


def _adapter_notes(base: bases.Base) -> Iterator[str]:
    with contextlib.suppress(UserError):
        origins.locate(base.name)
        yield f"Its base {base.name} is a run, which PEFT can't load. Export that too, in float32."
