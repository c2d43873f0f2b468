"""Writes a trained model as a folder that `transformers` loads."""

from zoo import pretrained
from zoo.commands import flag, folders, options
from zoo.errors import UserError
from zoo.models import weights
from zoo.pretrained import huggingface, narrowing, origins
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
    end = tokenizer.end_of_document if tokenizer else None
    ids = {"bos_token_id": end, "eos_token_id": end}
    if tokenizer and config.is_encoder:
        ids.update(bos_token_id=tokenizer.start, pad_token_id=tokenizer.padding)
    if origin.published:
        ids.update(origin.published.token_ids)

    # `narrowing` needs a run's history. A published model has none, so it is rounded to nearest.
    narrows = values.dtype == "bfloat16" and not origin.published
    found = narrowing.bfloat16_weights(name) if narrows else origins.saved_weights(name)
    if missing := sorted(set(weights.shapes(config)) - set(found)):
        raise UserError(f"{name} has no weights for {missing[0]}; train them with init_from")
    with folders.whole(values.output) as folder:
        huggingface.write(folder, config, found, values.dtype, ids)
        if tokenizer:
            tokenizer.save(folder, config.traits)
    without = "" if tokenizer else ", without a tokenizer (--tokenizer adds one)"
    terminal.say(terminal.console(), f"Wrote {values.output} in {values.dtype}{without}")
