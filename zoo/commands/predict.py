"""Labels each row of a file with a classifier, and writes a line of JSON for each.

The fields are those that the run trained on. Change them with --config.data.KEY=VALUE.
"""

import itertools
import json
import re

from zoo import config, pretrained
from zoo.commands import flag, options, row_files
from zoo.config import Run
from zoo.data import tokenizers
from zoo.data.readers.records import Tally
from zoo.errors import UserError
from zoo.pretrained import origins
from zoo.pretrained.classifying import classify
from zoo.runtime import atomic, terminal
from zoo.tasks.labels import Layout

FLAGS = [
    *options.MODEL,
    *options.POLICY,
    flag.string("input", None, "A file of rows, such as .csv or .jsonl; or a text on each line."),
    flag.string("output", None, "A file for the JSON Lines: new, or from an earlier predict."),
]
KEYS = ("data", "seq_len", "batch_size", "policy")

_KEPT = ("text_field", "pair_field", "split_special_tokens")  # the rest was about the run's files
_PREDICTION = re.compile(rb'\{("row": 1, )?"label": ".*", "scores": \{')
_PUBLISHED_LENGTH = 512  # a longer one can take more memory than a small machine has


def run(values: flag.Values, overrides: flag.Overrides) -> None:
    name = options.model_name(values)
    options.check_overrides(overrides, *KEYS)
    source, target = row_files.paths(values.input, values.output, _PREDICTION, "predictions")
    asked = _config(name, overrides)
    own = pretrained.tokenizer(name, values.tokenizer or overrides.get("data.tokenizer", ""))
    tokenizer = tokenizers.load(own.name, split_special_tokens=asked.data.split_special_tokens)
    layout, tally = Layout(asked.data, tokenizer, asked.model, asked.seq_len), Tally()
    records = row_files.records(source, asked.data, tally)
    if not (first := list(itertools.islice(records, 1))):  # before the model, which is slow to load
        raise UserError(f"--input={values.input} has no rows; give a file with text in it")

    labels, count, cut = asked.model.labels, 0, 0
    tokens = asked.batch_size * asked.seq_len
    rounded = options.served_weights(name, values, overrides)
    model = options.trained_model(name, values, overrides, asked, rounded=rounded, tokens=tokens)
    with atomic.file(target) as written, written.open("w", encoding="ascii") as file:
        for each in classify(model, layout, itertools.chain(first, records), asked.batch_size):
            count, cut = count + 1, cut + each.is_cut
            scores = dict(zip(labels, each.scores, strict=True))
            line = {"row": count, "label": max(scores, key=scores.__getitem__), "scores": scores}
            file.write(json.dumps(line) + "\n")
    notes, noun = tally.notes(), "predictions" if count > 1 else "prediction"
    if cut:
        notes.append(f"Texts cut to seq_len={asked.seq_len}: {cut:,}")
    for note in (*notes, f"Wrote {count:,} {noun} to {values.output}"):
        terminal.say(terminal.console(), note)


def _config(name: str, overrides: flag.Overrides) -> Run:
    """The model's run, with the keys that suit another file."""
    origin = origins.read(name)
    trained = origin.run
    if not trained.model.labels:
        raise UserError(
            f"{name} is a {trained.model.family} with no classes, and predict needs a classifier; "
            "train one with --config=finetune_classifier"
        )
    for key in ("data.source", "data.label_field"):
        if key in overrides:
            raise UserError(f"--config.{key} means nothing to predict, which labels --input")
    values = trained.to_dict()
    values.update(microbatches=1, batch_size=min(trained.batch_size // trained.microbatches, 16))
    values["data"] = {key: values["data"][key] for key in _KEPT} | {"task": "labels"}
    if origin.published:
        values["seq_len"] = min(trained.model.max_length, _PUBLISHED_LENGTH)
    return config.override(values, overrides)
