"""Writes a trained model for `transformers`, vLLM or llama.cpp.

After rounding it to a format, it measures the held-out loss. Name other data as for `evaluate`.
"""

import contextlib
import dataclasses
from collections.abc import Iterator

from policies import PolicyError
from policies.extend import serving
from zoo.checkpoints import locating
from zoo.commands import evaluate, flag, options, rounding_cost
from zoo.config import Run
from zoo.data.config import PREFERENCE
from zoo.errors import UserError
from zoo.models import lazy, lora, weights
from zoo.models.rounding import NONE
from zoo.pretrained import bases, card, export, huggingface, origins, served
from zoo.pretrained.huggingface import adapter
from zoo.runtime import terminal

_OWN = "run"
_NOTABLE_COST = 0.02  # nats; eight bits cost less
FLAGS = [
    *options.MODEL,
    flag.string("output", None, f"A new folder, or a new FILE{export.SUFFIX}."),
    flag.string(
        "quantize",
        None,
        f"One of {', '.join(serving.FORMATS)}; a policy's JSON, for overrides; or `{NONE}`, "
        "for the wide weights. By default the run's `serving`.",
    ),
    flag.enum(
        "dtype",
        None,
        export.DTYPES,
        "Of the unrounded weights. float32 merges the low words in, and is the default for a "
        "folder without a format; bfloat16 rounds so that a small fine-tune survives.",
    ),
    flag.boolean("adapter", False, "Write a LoRA run's adapter for PEFT, and not the whole model."),
    flag.string(
        "base",
        "",
        f"Where a run's base model is now, if it has moved; or `{_OWN}`, to merge the adapters "
        "onto the run's own quantized copy of it.",
    ),
    flag.boolean("measure", True, "Measure the held-out loss before and after rounding."),
    *evaluate.DATA_FLAGS,
    flag.integer("batches", None, "The most to measure; 0: all. By default the run's, or 4.", 0),
]
KEYS = ("data", "seq_len", "batch_size", "dpo")


def run(values: flag.Values, overrides: flag.Overrides) -> None:
    name = options.model_name(values)
    options.check_overrides(overrides, *KEYS)
    if not values.output:
        raise UserError(f"--output is missing; give a new folder, or a new FILE{export.SUFFIX}")
    origin = origins.read(name)
    if values.adapter:
        _write_adapter(name, origin, values, overrides)
        return
    job = _job(name, origin, values, values.quantize)
    is_own = job.rounding.is_trained_for  # Its forward pass read the run's own frozen weights.
    source = _frozen_source(name, origin, values.base, is_own)
    # The user's own choice of data is checked first, since a mistake in it is theirs to mend.
    is_chosen = values.measure and bool(overrides or values.reference or values.part)
    asked = rounding_cost.measurement(name, values, overrides) if is_chosen else None
    found = served.read(name, job.rounding, job.dtype, source)
    job.write(found)

    notes = [f"Its frozen weights are those of {source}, unquantized"] if source else []
    if job.dtype == "float32" and not job.rounding.formats and _is_lost_in_a_cast(origin.run):
        notes.append("A cast can undo its DPO; for bfloat16, use --dtype=bfloat16")
    _report(job, values.output, notes)
    if asked or (values.measure and (job.rounding.formats or job.is_gguf)):
        try:
            asked = asked or rounding_cost.measurement(name, values, overrides)
            job.record(rounding_cost.losses(name, asked, found))
        except (UserError, PolicyError, OSError) as error:
            remedy = "" if asked else ". To measure it, export with --config.data.source=FILE"
            _say(f"The loss isn't measured: {terminal.one_line(str(error))}{remedy}")
        else:
            _say(*_loss_notes(job, asked))


def _job(name: str, origin: origins.Origin, values: flag.Values, quantize: str) -> export.Export:
    settings = {"quantize": quantize, "dtype": values.dtype, "tokenizer": values.tokenizer}
    job = export.Export(values.output, origin.run, name, **settings)
    if origin.published or job.rounding.formats or origin.run.policy.serves:
        return job
    if score := locating.manifest(name).data.get("held_out"):
        job.card = dataclasses.replace(job.card, losses={"run": score["loss"]})
    return job


def _write_adapter(
    name: str, origin: origins.Origin, values: flag.Values, overrides: flag.Overrides
) -> None:
    if values.quantize not in (None, NONE) or export.is_gguf(values.output):
        raise UserError(
            "an adapter is a folder of wide weights; leave out --adapter to merge and round it"
        )
    options.check_overrides(overrides)
    job, run = _job(name, origin, values, NONE), origin.run
    base, dtype = _adapters_base(name, origin, values.base), job.card.dtype
    job.card = dataclasses.replace(job.card, library=card.PEFT)
    trained = _adapters(name, origin, base)
    with job.folder() as folder:
        adapter.write(folder, run.model, run.lora, trained, dtype, base.name, base.model_type)
    _report(job, values.output, list(_adapter_notes(base)))


def _report(job: export.Export, output: str, notes: list[str]) -> None:
    held = " and ".join(job.rounding.used) or job.card.dtype
    without = "" if job.text.tokenizer else ", without a tokenizer (--tokenizer adds one)"
    beside = f", and beside it {', '.join(job.beside)}" if job.beside else ""
    _say(f"Wrote {output} in {held}{without}{beside}", *notes, *job.warnings)


def _loss_notes(job: export.Export, asked: evaluate.Measurement) -> Iterator[str]:
    before, after = job.card.losses["before"], job.card.losses["after"]
    part = "all of" if asked.is_whole else "the held-out part of"
    yield (
        f"Held-out loss: {before:.4f} before rounding and {after:.4f} after "
        f"({after - before:+.4f}), on {part} {asked.run.data.source}"
    )
    if job.rounding.is_trained_for:
        yield "The run trained through this rounding, so its own figures are those after it"
    elif job.rounding.formats and after - before > _NOTABLE_COST:
        yield f"Training with --config.serving={job.rounding.main} would win back much of that"


def _say(*lines: str) -> None:
    for line in lines:
        terminal.say(terminal.console(), line)


def _is_lost_in_a_cast(run: Run) -> bool:
    """Whether DPO has left the weights so near their published values that they round back."""
    return run.data.task == PREFERENCE and bool(run.lora.rank or not run.is_dithered)


def _frozen_source(name: str, origin: origins.Origin, asked: str, is_own: bool) -> str:
    """The model that a merged export takes frozen weights from, or `origins.OWN`."""
    base = None if origin.published else bases.of_run(name)
    if asked and not base:
        raise UserError(f"--base needs a run that froze weights of init_from, and {name} is none")
    if is_own or asked == _OWN or not base:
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
