"""Writes a trained model as a folder that `transformers` loads."""

import json

from zoo import pretrained
from zoo.commands import flag, folders, options
from zoo.data.chat import templates
from zoo.data.chat.encoding import Encoder
from zoo.errors import UserError
from zoo.models import weights
from zoo.pretrained import generation, huggingface, narrowing, origins
from zoo.pretrained.huggingface import configs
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

    # `narrowing` needs a run's history. A published model has none, so it is rounded to nearest.
    narrows = values.dtype == "bfloat16" and not origin.published
    found = narrowing.bfloat16_weights(name) if narrows else origins.saved_weights(name)
    if missing := sorted(set(weights.shapes(config)) - set(found)):
        raise UserError(f"{name} has no weights for {missing[0]}; train them with init_from")
    with folders.whole(values.output) as folder:
        huggingface.write(folder, config, found, values.dtype, stated.token_ids)
        if stated.config:
            (folder / generation.THEIR_FILE).write_text(json.dumps(stated.config, indent=2) + "\n")
        if tokenizer:
            tokenizer.save(folder, config.traits, template)
    without = "" if tokenizer else ", without a tokenizer (--tokenizer adds one)"
    terminal.say(terminal.console(), f"Wrote {values.output} in {values.dtype}{without}")
