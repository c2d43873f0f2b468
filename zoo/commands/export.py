"""Writes a trained model as a folder that `transformers` loads."""

import contextlib
import json
from collections.abc import Iterator

import jax

from zoo import pretrained
from zoo.commands import flag, folders, options
from zoo.data.chat import templates
from zoo.data.chat.encoding import Encoder
from zoo.errors import UserError
from zoo.models import weights
from zoo.pretrained import bases, generation, huggingface, narrowing, origins
from zoo.pretrained.huggingface import adapter, configs
from zoo.runtime import terminal

FLAGS = [
    *options.MODEL,
    flag.string("output", None, "A new folder."),
    flag.enum(
        "dtype",
        "float32",
        ["float32", "bfloat16"],
        "float32 merges the low words in; bfloat16 rounds so that a small fine-tune survives.",
    ),
    flag.boolean("adapter", False, "Write a LoRA run's adapter for PEFT, and not the whole model."),
]


def run(values: flag.Values, overrides: flag.Overrides) -> None:
    name = options.model_name(values)
    options.check_overrides(overrides)
    folders.check_new(values.output)
    origin = origins.read(name)
    config = origin.run.model
    configs.architecture_of(config)
    has_tokenizer = values.tokenizer or origin.tokenizer
    tokenizer = pretrained.tokenizer(name, values.tokenizer) if has_tokenizer else None
    stated, template = generation.read(name), ""
    if tokenizer:
        stated = stated.completed(tokenizer, config.is_encoder)
    if tokenizer and stated.learned_chat:  # a base model may have said nothing of chat
        stated = stated.stopping_at(Encoder(tokenizer).end_of_turn)
        template = templates.default(tokenizer)

    if base := _base(name, origin) if values.adapter else "":
        found = jax.device_get(origins.trained_weights(name))
    else:
        found = _whole(name, origin, values.dtype)
    with folders.whole(values.output) as folder:
        if values.adapter:
            adapter.write(folder, config, origin.run.lora, found, values.dtype, base)
        else:
            huggingface.write(folder, config, found, values.dtype, stated.token_ids)
        if stated.config:
            (folder / generation.THEIR_FILE).write_text(json.dumps(stated.config, indent=2) + "\n")
        if tokenizer:
            tokenizer.save(folder, config.traits, template)
    without = "" if tokenizer else ", without a tokenizer (--tokenizer adds one)"
    terminal.say(terminal.console(), f"Wrote {values.output} in {values.dtype}{without}")
    for note in _adapter_notes(base, origin) if values.adapter else ():
        terminal.say(terminal.console(), note)


def _whole(name: str, origin: origins.Origin, dtype: str) -> weights.Weights:
    # `narrowing` needs a run's history. A published model has none, so it is rounded to nearest.
    narrows = dtype == "bfloat16" and not origin.published
    found = narrowing.bfloat16_weights(name) if narrows else origins.saved_weights(name)
    if missing := sorted(set(weights.shapes(origin.run.model)) - set(found)):
        raise UserError(f"{name} has no weights for {missing[0]}; train them with init_from")
    return found


def _base(name: str, origin: origins.Origin) -> str:
    """The model that a run's adapters belong to, if they still do."""
    if not (base := bases.of_run(name) if origin.run.lora.rank else None):
        raise UserError(f"--adapter needs a run with lora.rank and init_from, and {name} is none")
    if base.has_changed():
        raise UserError(
            f"the base model {base.name} has changed since {name} was trained on it; "
            "put it back, or export without --adapter"
        )
    return base.name


def _adapter_notes(base: str, origin: origins.Origin) -> Iterator[str]:
    if held := " and ".join(origin.run.quantized):
        yield (
            f"It was trained on {base} in {held}, and gives other logits on the "
            "unquantized weights. An export without --adapter gives the run's own."
        )
    with contextlib.suppress(UserError):
        origins.locate(base)
        yield f"Its base {base} is a run, which PEFT can't load. Export that too, in float32."
