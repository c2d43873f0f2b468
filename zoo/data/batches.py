"""Shuffled, resumable, prefetched batches, through Grain."""

import dataclasses
import functools
from collections.abc import Iterator
from typing import Any, Protocol

import grain
import numpy as np
from numpy.typing import NDArray

from zoo.data.tokenizers import Tokenizer
from zoo.models import ModelConfig

# Small batches are made several at a time: handing one between threads costs more than making it.
_BLOCK_TOKENS = 2**15

# "inputs" holds token ids, "targets" ids or classes, and "weights" is 1 where a target counts.
# For encoders there may be "mask" (0 at padding), "segments" and "next_sentence".
Batch = dict[str, Any]
Numbers = NDArray[np.integer]


class Examples(Protocol):
    def __len__(self) -> int: ...

    def batch(self, rows: Numbers, epochs: Numbers, seed: int) -> Batch:
        """Each example depends on its row, its epoch and the seed, and not on the others."""

    def fingerprint(self) -> str: ...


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

    def summary(self) -> dict[str, str]:
        """What two copies of the same data have in common."""
        return {
            "the number of training examples": f"{len(self.train):,}",
            "the training tokens' hash": self.fingerprint[:16],
            "the held-out tokens' hash": self.held_out.fingerprint()[:16],
            "the tokenizer's hash": self.tokenizer.digest[:16],
        }

    def complete(self, model: ModelConfig) -> ModelConfig:
        """`model` with all that it leaves to the data."""
        padding = self.tokenizer.padding or 0
        completed = model.completed(self.vocabulary, self.length, padding)
        if completed.traits.skips_padding and completed.padding_id != padding:
            raise model.error("padding_id", f"must be the tokenizer's {padding}, or -1")
        return dataclasses.replace(completed, labels=self.labels)

    def train_batches(
        self, size: int, seed: int, start: int, share: Numbers | None = None
    ) -> Iterator[Batch]:
        """Endless batches, from the example numbered `start`. Each epoch has its own order.

        With `share`, only those rows of each batch are read.
        """
        count, own = len(self.train), np.arange(size) if share is None else share
        batches = max(min(_BLOCK_TOKENS // (len(own) * self.length), 16), 1)
        offsets = (size * np.arange(batches)[:, None] + own).ravel()

        def make(index: int) -> Batch:
            epochs, places = np.divmod(start + index * batches * size + offsets, count)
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
            {name: array[first : first + len(own)] for name, array in examples.items()}
            for examples in blocks.to_iter_dataset(options)
            for first in range(0, len(offsets), len(own))
        )

    def eval_batches(self, size: int, most: int, share: Numbers | None = None) -> Iterator[Batch]:
        """At most `most` batches, evenly spread. Rows of weight 0 fill the last one."""
        examples = self.held_out
        count = min(len(examples), size * most)
        for first in range(0, count, size):
            slots = first + (np.arange(size) if share is None else share)
            batch = examples.batch(slots % count * len(examples) // count, np.zeros_like(slots), 0)
            batch["weights"][slots >= count] = 0
            yield batch
