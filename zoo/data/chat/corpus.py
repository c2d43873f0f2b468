"""Tokenized conversations in three memory-mapped files. docs/data.md describes them."""

import array
import dataclasses
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

from zoo.data import packing
from zoo.data.chat.encoding import Encoded, Encoder
from zoo.data.config import DataConfig
from zoo.data.readers import conversations, sources
from zoo.data.readers.records import Record, Tally
from zoo.data.streams import Shard, Span, Stream
from zoo.data.tokenizers import Tokenizer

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

    @classmethod
    def of(cls, files: Iterable[IO[bytes]], vocabulary: int) -> "Corpus":
        """Maps the open `FILES`."""
        dtypes = (packing.dtype_for(vocabulary), np.uint8, np.uint32)
        shards = [Shard(f, dtype, str(f.name)) for f, dtype in zip(files, dtypes, strict=True)]
        ids, flags = ([Span(shard, 0, len(shard.ids))] for shard in shards[:2])
        return cls(Stream(ids, vocabulary), Stream(flags, 2), shards[2].ids.view(_ROW))

    def fingerprints(self) -> list[str]:
        """A hash of each of `FILES`."""
        return [self.tokens.fingerprint, self.is_target.fingerprint, f"{zlib.crc32(self.table):x}"]


def read(config: DataConfig, tally: Tally) -> Iterator[Record]:
    """The source's records. With `data.task`, each is a conversation even if it has a text."""
    told = dataclasses.replace(config, task=config.task and conversations.ONLY)
    return sources.read(told, tally)


def write(
    config: DataConfig,
    tokenizer: Tokenizer,
    files: Sequence[IO[bytes]],
    tally: Tally,
    on_progress: Callable[[], None] = lambda: None,
) -> Corpus:
    """Tokenizes into the open `FILES`. A hash of its text picks each conversation's split."""
    records, share = read(config, tally), config.held_out
    dtype, rows = packing.dtype_for(tokenizer.vocabulary), array.array("I")
    digests: list[int] = []  # of the first few, unless the source has picked their split
    for record, (ids, is_target) in _encoded(records, Encoder(tokenizer, config.day), on_progress):
        contents = ids.astype(dtype).tobytes(), is_target.tobytes()
        for file, content in zip(files, contents, strict=False):
            file.write(content)
        checksum = zlib.crc32(b"".join(contents))
        split = sources.is_held_out(record, share)
        rows.extend([len(ids), int(is_target.argmax()), checksum, _line(record), split])
        if record.held_out is None and len(digests) < packing.FEW_DOCUMENTS:
            digests.append(sources.digest(record))
        tally.documents += 1
        tally.unasked += bool(record.conversation and record.conversation.lacks_a_prompt)
        tally.tokens += len(ids)
    table = np.frombuffer(rows, np.uint32).astype("<u4", copy=False).view(_ROW)
    if share and 0 < len(digests) < packing.FEW_DOCUMENTS:
        # Among so few, the hash alone could hold out none: take the lowest hashes instead.
        distinct = sorted(set(digests))
        count = min(max(round(share * len(distinct)), 1), len(distinct) - 1)
        table["held_out"] = [digest < distinct[count] for digest in digests]
    files[2].write(table.data)
    for file in files:
        file.flush()
    return Corpus.of(files, tokenizer.vocabulary)


def _line(record: Record) -> int:
    """The number that ends a record's place; 0 if there is none."""
    last = record.place.rpartition(" ")[2]
    return int(last) % 2**32 if last.isdecimal() else 0


def _encoded(
    records: Iterable[Record], encoder: Encoder, on_progress: Callable[[], None]
) -> Iterator[tuple[Record, Encoded]]:
    for batch in packing.in_batches(records, _BATCH):
        yield from zip(batch, encoder.encode_all(batch), strict=True)
        on_progress()
