"""Tokenizes a source once, into a folder to give as data.source.

Say what to read with --config.data.KEY=VALUE, alone or on top of --config.
"""

import contextlib
import functools

from rich import progress

from zoo import config, tasks
from zoo.commands import flag, options
from zoo.data import prepared, tokenizers
from zoo.data.config import PREFERENCE
from zoo.data.readers import token_files
from zoo.data.readers.records import Tally
from zoo.pretrained import origins
from zoo.runs import inherited
from zoo.runtime import atomic, terminal

FLAGS = [*options.CONFIG, flag.string("output", None, "A new folder.")]
KEYS = ("data", "init_from")


def run(values: flag.Values, overrides: flag.Overrides) -> None:
    options.check_overrides(overrides, *KEYS)
    target = options.output_folder(values)
    keys = config.load(values.config).to_dict() if values.config else {}
    run = config.override(keys, overrides)
    model = run.model
    if run.init_from:
        origin = origins.read(run.init_from)
        run, model = inherited.with_tokenizer(run, origin), origin.run.model
    data = run.data
    if data.weights:
        raise data.error("weights", "can't be prepared; prepare each source, and mix the folders")
    if data.label_field:
        raise data.error("label_field", "can't be prepared; train on the labelled source itself")
    if prepared.exists(data.source) or token_files.find(data.source):
        raise data.error("source", "holds token ids already; train on it as it is")
    tokenizer = tokenizers.from_config(data)
    has_pairs = data.task == PREFERENCE
    is_chat = has_pairs or tasks.has_chat(data, model)
    names_model = values.config or run.init_from
    for_encoder = model.is_encoder if names_model else tokenizer.suits_encoders
    write_text = functools.partial(prepared.write, for_encoder=for_encoder)
    write = prepared.write_conversations if is_chat else write_text

    out, tally = terminal.console(), Tally()
    bar = progress.Progress(
        progress.BarColumn(),
        progress.TaskProgressColumn(),
        progress.TextColumn("{task.description}", markup=False),
        progress.TimeRemainingColumn(),
        console=out,
        transient=True,
    )
    task = bar.add_task("", total=None)
    tenths = 0

    def show() -> None:
        nonlocal tenths
        status = f"{tally.tokens:,} tokens"
        bar.update(task, total=tally.total, completed=tally.done, description=status)
        now = 10 * tally.done // max(tally.total, 1)
        if not out.is_terminal and tenths < now < 10:
            tenths = now
            terminal.say(out, f"{10 * now}%  {status}")

    tally.on_progress = show
    shown = bar if out.is_terminal else contextlib.nullcontext()
    with shown, atomic.folder(target) as folder:
        train, held_out = write(folder, data, tokenizer, tally)
    for note in tally.notes():
        terminal.say(out, note)
    kind = "pair" if has_pairs else "conversation" if is_chat else "document"
    if tally.documents > 1:
        kind += "s"
    terminal.say(
        out,
        f"Wrote {values.output}: {tally.documents:,} {kind}, "
        f"{train:,} tokens to train on and {held_out:,} held out",
    )
