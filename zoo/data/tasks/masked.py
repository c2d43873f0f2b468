"""Examples from a stream of tokens: for next tokens, masked tokens and next sentences."""

import dataclasses
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from zoo.data.streams import Stream
from zoo.data.tokenizers import Tokenizer
from zoo.errors import UserError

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
class NextTokens:
    tokens: Stream
    length: int

    def __len__(self) -> int:
        return max(len(self.tokens) - 1, 0) // self.length

    def batch(self, rows: Numbers, epochs: Numbers, seed: int) -> Batch:
        windows = self.tokens.windows(rows * self.length, self.length + 1)
        weights = np.ones((len(rows), self.length), np.float32)
        return {"inputs": windows[:, :-1], "targets": windows[:, 1:], "weights": weights}

    def fingerprint(self) -> str:
        return self.tokens.fingerprint


@dataclasses.dataclass(frozen=True)
class Marks:
    """The special tokens that an encoder needs."""

    start: int
    separator: int
    mask: int
    padding: int

    @classmethod
    def of(cls, tokenizer: Tokenizer) -> "Marks":
        ids = {field.name: getattr(tokenizer, field.name) for field in dataclasses.fields(cls)}
        if missing := [name for name, found in ids.items() if found is None]:
            raise UserError(
                f"the tokenizer {tokenizer.name} has no {' or '.join(missing)} token, which an "
                "encoder needs; set data.tokenizer to bytes, or to BERT's or RoBERTa's"
            )
        return cls(**ids)


@dataclasses.dataclass(frozen=True)
class MaskedTokens:
    """Of the chosen tokens, 80% become the mask, 10% a random token, and 10% stay."""

    tokens: Stream
    length: int
    marks: Marks
    rate: float
    dynamic: bool  # whether each epoch masks other tokens
    next_sentence: bool

    def __post_init__(self) -> None:
        if self._text_length < 2:
            raise UserError(
                f"seq_len={self.length} has no room beside an encoder's marks; raise it"
            )

    @property
    def _text_length(self) -> int:
        return self.length - 2 - self.next_sentence

    def __len__(self) -> int:
        return len(self.tokens) // self._text_length

    def batch(self, rows: Numbers, epochs: Numbers, seed: int) -> Batch:
        size, marks = self._text_length, self.marks
        draws = [
            np.random.default_rng([seed, row, epoch * self.dynamic])
            for row, epoch in zip(rows.tolist(), epochs.tolist(), strict=True)
        ]
        texts = self.tokens.windows(rows * size, size)
        extras: Batch = {}
        if self.next_sentence:
            texts, extras = self._pairs(texts, rows, draws)
        targets = np.pad(texts, ((0, 0), (1, 1)), constant_values=(marks.start, marks.separator))

        order, fate, stranger = np.stack([rng.random((3, self.length)) for rng in draws], axis=1)
        special = np.unique(dataclasses.astuple(marks))
        plain = ~np.isin(targets, special)
        counts = np.maximum(np.rint(self.rate * plain.sum(1, keepdims=True)), 1)
        chosen = plain & (np.where(plain, order, 2).argsort(1).argsort(1) < counts)
        others = (stranger * (self.tokens.vocabulary - len(special))).astype(np.int32)
        for mark in special:
            others += others >= mark
        changed = np.where(fate < 0.8, marks.mask, np.where(fate < 0.9, others, targets))
        inputs = np.where(chosen, changed, targets)
        return {
            "inputs": inputs,
            "targets": targets,
            "weights": chosen.astype(np.float32),
            **extras,
        }

    def fingerprint(self) -> str:
        return self.tokens.fingerprint

    def _pairs(self, texts: Any, rows: Numbers, draws: list[Any]) -> tuple[Any, Batch]:
        """Cuts each text in two. For half of them, the second part comes from another row."""
        size, count = self._text_length, len(self)
        cuts, swapped, ahead = np.array(
            [rng.integers([1, 0, 1], [size, 1 + (count > 1), max(count, 2)]) for rng in draws]
        ).T
        seconds = self.tokens.windows((rows + swapped * ahead) % count * size, size)
        places, cuts = np.arange(size + 1), cuts[:, None]
        firsts, seconds = np.pad(texts, ((0, 0), (0, 1))), np.pad(seconds, ((0, 0), (1, 0)))
        joined = np.where(places < cuts, firsts, seconds)
        joined[places == cuts] = self.marks.separator
        segments = (np.arange(self.length) > cuts + 1).astype(np.int32)
        return joined, {"segments": segments, "next_sentence": swapped.astype(np.int32)}
