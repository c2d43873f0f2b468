"""Picks a file's reader by its name."""

import pathlib
from collections.abc import Callable, Iterator

from zoo.data.config import DataConfig
from zoo.data.readers import files, json_files, parquet, tables, text
from zoo.data.readers.records import Record, Tally

Reader = Callable[[pathlib.Path, DataConfig, Tally], Iterator[Record]]

_BY_SUFFIX: dict[str, Reader] = {
    suffix: kind.read for kind in (json_files, tables, parquet) for suffix in kind.SUFFIXES
}


def read(path: pathlib.Path, config: DataConfig, tally: Tally) -> Iterator[Record]:
    """A record for each of the file's rows, in order, even if it has no text."""
    return _BY_SUFFIX.get(files.suffix(path), text.read)(path, config, tally)


def has_rows(path: pathlib.Path) -> bool:
    return files.suffix(path) in _BY_SUFFIX
