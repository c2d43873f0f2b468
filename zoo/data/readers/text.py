"""Plain text, a file to a record."""

import pathlib
from collections.abc import Iterator

from zoo.data.config import DataConfig
from zoo.data.readers import conversations, files, records
from zoo.data.readers.records import Record, Tally
from zoo.errors import UserError


def read(path: pathlib.Path, config: DataConfig, tally: Tally) -> Iterator[Record]:
    if config.label_field or config.prompt_field or config.task == conversations.ONLY:
        missing = "labels" if config.label_field else "conversations"
        raise UserError(
            f"{path} is plain text and has no {missing}; give .csv, .tsv, .jsonl or .parquet"
        )
    pieces = records.pieces(files.chunks(path, tally))
    yield Record(next(pieces, ""), str(path), pieces)
