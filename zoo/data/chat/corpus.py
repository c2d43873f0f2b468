"""Tokenized conversations in three memory-mapped files.

- `tokens.bin` holds the conversations' ids, end to end and uncut.
- `targets.bin` holds a byte for each id, which is 1 for a target.
- `conversations.bin` holds five little-endian uint32 for each conversation: its length, the place
  of its first target, a CRC-32 of its ids and targets, its line in the source, and 1 if it is held
  out.

A pair of preferences is two conversations in a row: the chosen side, and then the rejected one.
"""

import array
import dataclasses
import functools
import hashlib
import zlib
from collections.abc import Iterable, Iterator, Sequence
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

from zoo.data import packing
from zoo.data.chat.encoding import Encoded, Encoder
from zoo.data.chat.holding_out import Starts
from zoo.data.config import PREFERENCE, DataConfig
from zoo.data.readers import identity, sources
from zoo.data.readers.records import Record, Tally
from zoo.data.streams import Shard, Span, Stream
from zoo.data.tokenizers import Tokenizer
from zoo.errors import UserError

FILES = ("tokens.bin", "targets.bin", "conversations.bin")
_COLUMNS = ("length", "first_target", "checksum", "line", "held_out")
_ROW = np.dtype([(name, "<u4") for name in _COLUMNS])
_BATCH = 2**18  # characters


@dataclasses.dataclass(frozen=True)
class Corpus:
    """Conversations end to end, uncut, so that they serve any `seq_len`."""

    tokens: Stream
    is_target: Stream
    table: NDArray[Any]  # a row of `_COLUMNS` for each conversation
    sides: int  # the conversations that are trained together: 2 for pairs, and otherwise 1
    starts: Starts | None = None  # These hash the text, so a prepared folder has none.

    @classmethod
    def from_files(
        cls, files: Iterable[IO[bytes]], vocabulary: int, config: DataConfig
    ) -> "Corpus":
        """Maps the open `FILES`."""
        dtypes = (packing.dtype_for(vocabulary), np.uint8, np.uint32)
        shards = [Shard(f, dtype, str(f.name)) for f, dtype in zip(files, dtypes, strict=True)]
        ids, flags = ([Span(shard, 0, len(shard.ids))] for shard in shards[:2])
        sides = 2 if config.task == PREFERENCE else 1
        return cls(Stream(ids, vocabulary), Stream(flags, 2), shards[2].ids.view(_ROW), sides)

    @functools.cached_property
    def lengths(self) -> NDArray[np.int64]:
        return self.table["length"].astype(np.int64)

    @functools.cached_property
    def offsets(self) -> NDArray[np.int64]:
        """Where each conversation starts in `tokens`."""
        return np.cumsum(self.lengths) - self.lengths

    def limits(self, length: int) -> NDArray[np.int64]:
        """How many inputs each conversation may have in a row of `length`.

        Both sides of a pair have the same limit: the largest under which they fit together.
        """
        if self.sides == 1:
            return np.full(len(self.table), length)
        shorter = self.lengths.reshape(-1, 2).min(axis=1)
        return np.repeat(np.maximum(length // 2, length - shorter), 2)

    def fingerprints(self) -> list[str]:
        """A hash of each of `FILES`."""
        return [self.tokens.fingerprint, self.is_target.fingerprint, f"{zlib.crc32(self.table):x}"]

    def starts_by_ids(self, numbers: Iterable[int]) -> Iterator[list[int]]:
        """As `identity.starts`, but it hashes the ids. The last target is the end-of-turn token."""
        for number in numbers:
            start, stop = self.offsets[number], self.offsets[number] + self.lengths[number]
            if self.sides > 1:  # A pair is known by its prompt.
                prompt = self.tokens.read(start, start + self.table["first_target"][number])
                yield [int.from_bytes(hashlib.sha256(prompt.data).digest()[:8])]
                continue
            last_target = np.flatnonzero(self.is_target.read(start, stop))[-1]
            ids = self.tokens.read(start, start + last_target + 1)
            running, found = hashlib.sha256(), []
            for turn in np.split(ids, np.flatnonzero(ids[:-1] == ids[-1]) + 1):
                running.update(turn.data)
                found.append(int.from_bytes(running.digest()[:8]))
            yield found


def write(
    config: DataConfig, tokenizer: Tokenizer, files: Sequence[IO[bytes]], tally: Tally
) -> Corpus:
    """Tokenizes into the open `FILES`. A hash of its text picks each conversation's split."""
    records, share = _answered(sources.read(config, tally), config, tally), config.held_out
    dtype, rows = packing.dtype_for(tokenizer.vocabulary), array.array("I")
    starts, encoder = Starts(), Encoder(tokenizer, config.day)
    for record, sequences in _encoded(records, encoder, tally):
        split, own_starts = bool(record.held_out), identity.starts(record)
        for ids, is_target in sequences:
            contents = ids.astype(dtype).tobytes(), is_target.tobytes()
            for file, content in zip(files[:2], contents, strict=True):
                file.write(content)
            checksum = zlib.crc32(b"".join(contents))
            rows.extend([len(ids), int(is_target.argmax()), checksum, _line(record), split])
            starts.append(own_starts)  # A record's sequences all land in one split.
            tally.tokens += len(ids)
        tally.documents += 1
        if record.conversation and record.conversation.lacks_a_prompt:
            tally.unasked += 1
    for remark in encoder.remarks:
        tally.remark(remark)
    table = np.frombuffer(rows, np.uint32).astype("<u4", copy=False).view(_ROW)
    if record.held_out is None:  # A source picks the split of all its records, or of none.
        table["held_out"] = starts.held_out(share)
    files[2].write(table.data)
    for file in files:
        file.flush()
    written = Corpus.from_files(files, tokenizer.vocabulary, config)
    return dataclasses.replace(written, starts=starts)


def _answered(records: Iterable[Record], config: DataConfig, tally: Tally) -> Iterator[Record]:
    """Leaves out, and counts, the pairs in which a side has no answer to the prompt."""
    found = False
    for record in records:
        if record.lacks_an_answer:
            tally.unanswered.append(_line(record))
        else:
            found = True
            yield record
    if not found:
        raise UserError(f"every pair in data.source={config.source} lacks an answer; give both")


def _line(record: Record) -> int:
    """The number that ends a record's place; 0 if there is none."""
    last = record.place.rpartition(" ")[2]
    return int(last) % 2**32 if last.isdecimal() else 0


def _encoded(
    records: Iterable[Record], encoder: Encoder, tally: Tally
) -> Iterator[tuple[Record, list[Encoded]]]:
    for batch in packing.in_batches(records, _BATCH):
        yield from zip(batch, encoder.encode_all(batch), strict=True)
        tally.on_progress()
