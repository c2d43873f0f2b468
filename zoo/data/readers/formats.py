"""Picks a file's reader by its name."""

import pathlib
from collections.abc import Callable, Iterator

from zoo.data.config import PREFERENCE, DataConfig
from zoo.data.readers import arrow, files, json_files, parquet, records, tables, workbooks
from zoo.data.readers.records import Record, Tally
from zoo.errors import UserError

Reader = Callable[[pathlib.Path, DataConfig, Tally], Iterator[Record]]

_BY_SUFFIX: dict[str, Reader] = {
    suffix: kind.read
    for kind in (json_files, tables, parquet, arrow, workbooks)
    for suffix in kind.SUFFIXES
}
# What to do with a format that isn't read, by its suffixes.
_REMEDIES = {
    ".zip .tar .tgz .7z .rar .lz4 .lzma": "unpack it, and give what it holds",
    ".xls .xlsb .ods .numbers": "save it as .xlsx or .csv",
    ".pdf .doc .docx .odt .rtf .epub": "save its text as .txt",
    ".pkl .pickle .npy .npz .h5 .hdf5 .avro .orc .db .sqlite": "write it as .jsonl or .parquet",
    ".tfrecord .array_record": "give its set as tfds:NAME",
    ".bin .idx": "ids must be local, and are held out only beside other ids",
}


def read(path: pathlib.Path, config: DataConfig, tally: Tally) -> Iterator[Record]:
    """A record for each of the file's rows, in order, even if it has no text."""
    check_readable(path)
    return _BY_SUFFIX.get(files.suffix(path), _plain_text)(path, config, tally)


def check_readable(path: pathlib.Path) -> None:
    """Refuses a file whose name shows that it holds neither rows nor plain text."""
    suffix = files.suffix(path)
    for suffixes, remedy in _REMEDIES.items():
        if suffix in suffixes.split():
            raise UserError(f"{path} is a {suffix} file, which isn't read as text; {remedy}")


def has_rows(path: pathlib.Path) -> bool:
    return files.suffix(path) in _BY_SUFFIX


def _plain_text(path: pathlib.Path, config: DataConfig, tally: Tally) -> Iterator[Record]:
    """The whole file as one record."""
    if config.label_field or config.prompt_field or config.task in ("chat", PREFERENCE):
        missing = "labels" if config.label_field else "conversations"
        raise UserError(
            f"{path} is plain text and has no {missing}; give .csv, .tsv, .jsonl or .parquet"
        )
    pieces = records.pieces(files.chunks(path, tally))
    yield Record(next(pieces, ""), str(path), pieces)
