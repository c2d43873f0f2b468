"""Shows a run's first rows of data as they are trained, with the targets marked ⟦like this⟧."""

import numpy as np

from zoo.commands import flag, options
from zoo.data import previews
from zoo.runs import setup
from zoo.runtime import terminal

FLAGS = [*options.CONFIG, flag.integer("rows", 3, "How many to show.", 1)]


def run(values: flag.Values, overrides: flag.Overrides) -> None:
    run, dataset = setup.read_data(options.read_config(values, overrides))
    out, count = terminal.console(), min(values.rows, len(dataset.train))
    for note in dataset.notes:
        terminal.say(out, note)
    batches = dataset.train_batches(1, run.seed, 0)
    for number, batch in zip(range(1, count + 1), batches, strict=False):
        row = {name: array[0] for name, array in batch.items()}
        targets = np.count_nonzero(row["weights"])
        terminal.say(
            out,
            f"\n=== Row {number} of {len(dataset.train):,}: {dataset.length:,} tokens, "
            f"with {targets:,} ⟦targets⟧ ===",
        )
        terminal.say(out, previews.marked(row, dataset, run.model.is_encoder, has_pairs=run.is_dpo))
