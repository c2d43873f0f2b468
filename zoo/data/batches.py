"""Shuffled, resumable batches of packed tokens, through Grain."""

import dataclasses
import functools
import hashlib
from collections.abc import Iterator
from typing import Any

import grain
import numpy as np
from numpy.typing import NDArray

from zoo.data import sources
from zoo.data.config import DataConfig
from zoo.data.tokenizers import ByteTokenizer
from zoo.errors import UserError

# "inputs" and "targets" hold token ids, and "weights" is 1 where a target counts.
Batch = dict[str, Any]
Tokens = NDArray[np.integer]


@dataclasses.dataclass(frozen=True)
class Data:
    """Two streams of tokens, cut into examples of `length`."""

    tokenizer: ByteTokenizer
    train: Tokens
    held_out: Tokens
    length: int

    @functools.cached_property
    def fingerprint(self) -> str:
        """Differs when the training tokens do."""
        return hashlib.sha256(self.train.tobytes()).hexdigest()

    def train_batches(self, size: int, seed: int, start: int) -> Iterator[Batch]:
        """Endless batches, from the example numbered `start`. Each epoch has its own order."""
        order = grain.MapDataset.range(self._count(self.train)).shuffle(seed).repeat()[start:]
        batches = order.batch(size).map(lambda rows: self._batch(self.train, rows))
        return iter(
            batches.to_iter_dataset(grain.ReadOptions(num_threads=1, prefetch_buffer_size=8))
        )

    def eval_batches(self, size: int, most: int) -> Iterator[Batch]:
        """At most `most` batches, evenly spread. Rows of weight 0 fill the last one."""
        total = self._count(self.held_out)
        count = min(total, size * most)
        for first in range(0, count, size):
            slots = np.arange(first, first + size)
            batch = self._batch(self.held_out, slots % count * total // count)
            yield {**batch, "weights": batch["weights"] * (slots < count)[:, None]}

    def _count(self, tokens: Tokens) -> int:
        return (len(tokens) - 1) // self.length

    def _batch(self, tokens: Tokens, rows: NDArray[np.integer]) -> Batch:
        windows = tokens[rows[:, None] * self.length + np.arange(self.length + 1)].astype(np.int32)
        weights = np.ones((len(rows), self.length), np.float32)
        return {"inputs": windows[:, :-1], "targets": windows[:, 1:], "weights": weights}


def load(config: DataConfig, length: int) -> Data:
    tokenizer = ByteTokenizer()
    end = np.array([tokenizer.end_of_document], np.uint8)

    def pack(documents: list[str]) -> Tokens:
        return np.concatenate(
            [part for text in documents for part in (tokenizer.encode(text), end)]
        )

    if config.source == "stdlib":
        train, held_out = map(pack, sources.stdlib(config.held_out))
    else:
        tokens = pack([sources.text_file(config.source)])
        train, held_out = np.split(tokens, [round(len(tokens) * (1 - config.held_out))])
    if min(len(train), len(held_out)) <= length:
        raise UserError(
            f"data.source={config.source} gives {len(train)} tokens to train on and {len(held_out)} "
            f"held out, and each needs over seq_len={length}; use more text or a shorter seq_len"
        )
    return Data(tokenizer, train, held_out, length)
