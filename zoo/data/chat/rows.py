"""Rows of whole conversations, packed so that little is padding."""

import bisect
import hashlib
from collections.abc import Iterator, Sequence

import numpy as np

from zoo.data.batches import Batch, Numbers
from zoo.data.chat.corpus import Corpus
from zoo.data.readers import identity


class PackedRows:
    """The conversations numbered `chosen`, cut to `length`.

    `segments` numbers a row's conversations from 1, and is 0 at padding. The model keeps them
    apart by it. A pair goes by the number of its chosen side, and its rejected side is the next
    segment of the same row.
    """

    def __init__(self, corpus: Corpus, chosen: Numbers, length: int) -> None:
        self._corpus, self._chosen, self.length = corpus, chosen, length
        self._limits = corpus.limits(length)
        sizes = np.minimum(corpus.lengths, self._limits)[self._with_sides(chosen)].sum(axis=1)
        rows = best_fit(sizes, length)
        self._by_row = chosen[np.argsort(rows, kind="stable")]
        self._bounds = np.concatenate([[0], np.cumsum(np.bincount(rows))])
        self.padding = 1 - sizes.sum() / max(len(self) * length, 1)  # its share of the tokens

    def __len__(self) -> int:
        return len(self._bounds) - 1

    def batch(self, rows: Numbers, epochs: Numbers, seed: int) -> Batch:
        inputs, targets, segments = np.zeros((3, len(rows), self.length), np.int32)
        weights = np.zeros(inputs.shape, np.float32)
        for index, row in enumerate(rows):
            at, numbers = 0, self._by_row[slice(*self._bounds[row : row + 2])]
            for segment, number in enumerate(self._with_sides(numbers).flat, 1):
                # We read one token more than fits, so that a cut conversation's last input still
                # has a target.
                start, limit = self._corpus.offsets[number], self._limits[number]
                count = min(self._corpus.lengths[number], limit + 1)
                ids, size = self._corpus.tokens.read(start, start + count), min(count, limit)
                own, predicted = np.s_[index, at : at + size], np.s_[index, at : at + count - 1]
                inputs[own], segments[own], targets[predicted] = ids[:size], segment, ids[1:]
                weights[predicted] = self._corpus.is_target.read(start + 1, start + count)
                at += size
        return {"inputs": inputs, "targets": targets, "weights": weights, "segments": segments}

    def fingerprint(self) -> str:
        checksums = self._corpus.table["checksum"][self._with_sides(self._chosen)]
        return hashlib.sha256(checksums.tobytes()).hexdigest()

    def without(self, held_out: Sequence["PackedRows"]) -> tuple["PackedRows", int]:
        """Drops the conversations that overlap `held_out`. Returns the rest, and how many went."""
        by_text = all(rows._corpus.starts for rows in (self, *held_out))
        held = identity.HeldOut(each for rows in held_out for each in rows._identities(by_text))
        overlaps = np.array([held.overlaps(each) for each in self._identities(by_text)], bool)
        return PackedRows(self._corpus, self._chosen[~overlaps], self.length), int(overlaps.sum())

    def _with_sides(self, numbers: Numbers) -> Numbers:
        return numbers[:, None] + np.arange(self._corpus.sides)

    def _identities(self, by_text: bool) -> Iterator[Sequence[int]]:
        if by_text and (starts := self._corpus.starts):
            return (starts[number] for number in self._chosen)
        return self._corpus.starts_by_ids(self._chosen)


def best_fit(sizes: Numbers, capacity: int) -> Numbers:
    """Assigns each size a row. The largest goes first, into the fullest row that has room."""
    rows, count = np.zeros(len(sizes), np.int64), 0
    by_room: dict[int, list[int]] = {}  # the rows, by the room that they have left
    rooms: list[int] = []  # the keys of `by_room`, in order
    for index in np.argsort(-sizes, kind="stable"):
        size = int(sizes[index])
        if (place := bisect.bisect_left(rooms, size)) == len(rooms):
            room, row = capacity, count
            count += 1
        else:
            room, row = rooms[place], by_room[rooms[place]].pop()
            if not by_room[room]:
                del by_room[room], rooms[place]
        rows[index], left = row, room - size
        if left not in by_room:
            bisect.insort(rooms, left)
        by_room.setdefault(left, []).append(row)
    return rows
