"""Reads the records of any source, and decides which are held out."""

import hashlib
import itertools
import os
import pathlib
import sysconfig
import zlib
from collections.abc import Iterator

from zoo.data.config import DataConfig
from zoo.data.readers import folders, formats, tfds
from zoo.data.readers.records import Record, Tally
from zoo.errors import UserError

STDLIB = "stdlib"
_NOT_LIBRARY = {"site-packages", "dist-packages", "test", "tests", "idle_test", "__pycache__"}


def is_local(source: str) -> bool:
    return source != STDLIB and not source.startswith(tfds.PREFIX)


def read(config: DataConfig, tally: Tally) -> Iterator[Record]:
    """The records that have text. Those of a separate held-out source come first.

    A training record that is in the held-out source too is dropped.
    """
    records = _read(config, tally)
    if not (other := config.held_out_config):
        yield from records
        return
    held_out = set()
    for record in _read(other, tally):
        held_out.add(digest(record))
        yield record._replace(held_out=True)
    kept = 0
    for record in records:
        if digest(record) in held_out:
            tally.overlapping += 1
        else:
            kept += 1
            yield record._replace(held_out=False)
    if not kept:
        raise UserError(
            f"all of data.source={config.source} is in the held-out data too; hold out other data"
        )


def digest(record: Record) -> int:
    """A 64-bit hash of the text alone, so that duplicates land in the same split."""
    content = f"{record.text.strip()}\0{record.pair.strip()}".encode()
    return int.from_bytes(hashlib.sha256(content).digest()[:8])


def is_held_out(record: Record, share: float) -> bool:
    """The source's choice, if it made one. Otherwise a hash holds out `share` of all texts."""
    return digest(record) < share * 2**64 if record.held_out is None else record.held_out


def _read(config: DataConfig, tally: Tally) -> Iterator[Record]:
    if config.source == STDLIB:
        if config.label_field:
            raise UserError("data.source=stdlib has no labels; give .csv, .tsv, .jsonl or tfds:")
        return _stdlib(config.held_out, tally)
    if config.source.startswith(tfds.PREFIX):
        return _with_text(tfds.read(config, tally), config, tally)
    paths = folders.data_files(config, tally)
    tally.total += sum(path.stat().st_size for path in paths)
    every = itertools.chain.from_iterable(formats.read(path, config, tally) for path in paths)
    return _with_text(every, config, tally)


def _with_text(records: Iterator[Record], config: DataConfig, tally: Tally) -> Iterator[Record]:
    found = False
    for record in records:
        if not (record.text.strip() or record.pair.strip()):
            # A long file may only begin with white space.
            text = next((piece for piece in record.rest if piece.strip()), "")
            if not text:
                tally.empty += 1
                continue
            record = record._replace(text=text)
        found = True
        yield record
    if not found:
        raise UserError(f"data.source={config.source} is empty; give a file with text in it")


def _stdlib(held_out: float, tally: Tally) -> Iterator[Record]:
    """The running Python's standard library. A hash of each file's name picks its split."""
    root = pathlib.Path(sysconfig.get_path("stdlib"))
    paths: list[pathlib.Path] = []
    for folder, subfolders, names in os.walk(root):
        subfolders[:] = sorted(set(subfolders) - _NOT_LIBRARY)
        paths += (pathlib.Path(folder, name) for name in sorted(names) if name.endswith(".py"))
    if not paths:
        raise UserError(f"no source files in {root}; set --config.data.source=FILE")
    tally.total += sum(path.stat().st_size for path in paths)
    for path in paths:
        tally.done += path.stat().st_size
        draw = zlib.crc32(path.relative_to(root).as_posix().encode()) / 2**32
        if text := path.read_text("utf-8", errors="replace"):
            yield Record(text, str(path), held_out=draw < held_out)
