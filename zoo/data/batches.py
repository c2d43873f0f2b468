"""Shuffled, resumable, prefetched batches, through Grain."""

import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any, Protocol

import grain
import numpy as np
from numpy.typing import NDArray

from zoo.data.streams import Stream
from zoo.data.tokenizers import Tokenizer
from zoo.models import ModelConfig

# Small batches are made several at a time: handing one between threads costs more than making it.
_BLOCK_TOKENS = 2**15

Batch = dict[str, Any]
"""Arrays by name: `inputs` (token ids), `targets` (ids or classes) and `weights` (1 where a target
counts). For encoders there may be `mask` (0 at padding), `segments` and `next_sentence`."""
Numbers = NDArray[np.integer]


class Examples(Protocol):
    def __len__(self) -> int: ...

    def batch(self, rows: Numbers, epochs: Numbers, seed: int) -> Batch:
        """The examples numbered `rows`. Each depends only on its row, its epoch and the seed."""

    def fingerprint(self) -> str: ...


@dataclasses.dataclass(frozen=True)
class Data:
    """A run's training and held-out examples, as `load` returns them.

    Attributes:
      tokenizer: the tokenizer that made the ids.
      train: the training examples. Like `held_out`, it has a length, `batch(rows, epochs, seed)`
        and `fingerprint()`.
      held_out: the examples to evaluate on.
      length: the tokens in an example.
      vocabulary: the number of ids. It is the tokenizer's, unless the ids came without one.
      labels: a classifier's class names.
      notes: messages for the user, such as how many records were skipped.
      provenance: what a checkpoint records of the files and keys that the examples came from.
    """

    tokenizer: Tokenizer
    train: Examples
    held_out: Examples
    length: int
    vocabulary: int
    labels: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()
    provenance: dict[str, Any] = dataclasses.field(default_factory=dict)

    @functools.cached_property
    def fingerprint(self) -> str:
        """A hash of the training tokens."""
        return self.train.fingerprint()

    def summary(self) -> dict[str, str]:
        """Counts and hashes, by which hosts check that they have the same data."""
        return {
            "the number of training examples": f"{len(self.train):,}",
            "the training tokens' hash": self.fingerprint[:16],
            "the held-out tokens' hash": self.held_out.fingerprint()[:16],
            "the tokenizer's hash": self.tokenizer.digest[:16],
        }

    def complete(self, model: ModelConfig) -> ModelConfig:
        """`model` with its vocabulary, length, padding id and labels filled in from the data."""
        padding = self.tokenizer.padding or 0
        vocabulary = self.vocabulary
        if vocabulary == self.tokenizer.vocabulary and self.tokenizer.fits(model.vocabulary):
            vocabulary = model.vocabulary
        completed = model.completed(vocabulary, self.length, padding)
        if completed.traits.skips_padding and completed.padding_id != padding:
            raise model.error("padding_id", f"must be the tokenizer's {padding}, or -1")
        return dataclasses.replace(completed, labels=self.labels)

    def train_batches(
        self, size: int, seed: int, start: int, share: Numbers | None = None
    ) -> Iterator[Batch]:
        """Endless shuffled batches. Each epoch has its own order.

        Args:
          size: the examples in a batch.
          seed: seeds the order, and any masking.
          start: how many examples to skip, which a resumed run has seen already.
          share: the rows of each batch that this host reads; all by default.

        Returns:
          An iterator of batches of NumPy arrays.
        """
        count, own = len(self.train), np.arange(size) if share is None else share
        batches = max(min(_BLOCK_TOKENS // (len(own) * self.length), 16), 1)
        offsets = (size * np.arange(batches)[:, None] + own).ravel()

        def make(index: int) -> Batch:
            epochs, places = np.divmod(start + index * batches * size + offsets, count)
            # This gives the order of `MapDataset.shuffle`, without its overhead for each example.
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
        """At most `most` batches, spread evenly over `held_out`. Rows of weight 0 pad the last."""
        examples = self.held_out
        count = min(len(examples), size * most)
        for first in range(0, count, size):
            slots = first + (np.arange(size) if share is None else share)
            batch = examples.batch(slots % count * len(examples) // count, np.zeros_like(slots), 0)
            batch["weights"][slots >= count] = 0
            yield batch


@dataclasses.dataclass(frozen=True, kw_only=True)
class Documents(Data):
    """Data that was cut from a stream of documents.

    A mix may take documents out of `train_tokens`, and then calls `cut` to make the examples again.
    """

    train_tokens: Stream
    held_out_tokens: Stream
    cut: Callable[[Stream], Examples]
