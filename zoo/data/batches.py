"""Shuffled, resumable, prefetched batches, through Grain."""

import dataclasses
import functools
from collections.abc import Iterator

import grain
import numpy as np

from zoo.data.objectives import Batch, Examples
from zoo.data.tokenizers import Tokenizer
from zoo.models.config import ModelConfig

# Small batches are made several at a time: handing one between threads costs more than making it.
_BLOCK_TOKENS = 2**15


@dataclasses.dataclass(frozen=True)
class Data:
    """A run's examples of `length` tokens."""

    tokenizer: Tokenizer
    train: Examples
    held_out: Examples
    length: int
    vocabulary: int  # the tokenizer's, unless the ids came without one
    labels: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()  # what the user should know, such as records skipped

    @functools.cached_property
    def fingerprint(self) -> str:
        """Differs when the training tokens do."""
        return self.train.fingerprint()

    def complete(self, model: ModelConfig) -> ModelConfig:
        """`model` with all that it leaves to the data."""
        padding = self.tokenizer.padding or 0
        completed = model.completed(self.vocabulary, self.length, padding)
        if completed.family == "roberta" and completed.padding_id != padding:
            raise model.error("padding_id", f"must be the tokenizer's {padding}, or -1")
        return dataclasses.replace(completed, labels=self.labels)

    def train_batches(self, size: int, seed: int, start: int) -> Iterator[Batch]:
        """Endless batches, from the example numbered `start`. Each epoch has its own order."""
        count = len(self.train)
        block = size * max(min(_BLOCK_TOKENS // (size * self.length), 16), 1)

        def make(index: int) -> Batch:
            epochs, places = np.divmod(start + index * block + np.arange(block), count)
            # The order of `MapDataset.shuffle`, without a chain of calls for each example.
            rows = [
                grain.experimental.index_shuffle(
                    place, max_index=count - 1, seed=(seed + epoch) % 2**32, rounds=4
                )
                for place, epoch in zip(places.tolist(), epochs.tolist(), strict=True)
            ]
            return self.train.batch(np.array(rows), epochs, seed)

        blocks = grain.MapDataset.range(2**48).map(make)
        options = grain.ReadOptions(num_threads=1, prefetch_buffer_size=4)
        return (
            {name: array[first : first + size] for name, array in examples.items()}
            for examples in blocks.to_iter_dataset(options)
            for first in range(0, block, size)
        )

    def eval_batches(self, size: int, most: int) -> Iterator[Batch]:
        """At most `most` batches, evenly spread. Rows of weight 0 fill the last one."""
        examples = self.held_out
        count = min(len(examples), size * most)
        for first in range(0, count, size):
            slots = np.arange(first, first + size)
            batch = examples.batch(slots % count * len(examples) // count, np.zeros_like(slots), 0)
            batch["weights"][slots >= count] = 0
            yield batch
