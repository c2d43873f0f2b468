"""Records from Parquet, read a page at a time and only in the columns that are needed."""

import json
import pathlib
from collections.abc import Iterator
from typing import Any

from zoo.data.config import DataConfig
from zoo.data.readers import fields
from zoo.data.readers.records import Record, Tally
from zoo.errors import UserError

SUFFIXES = (".parquet", ".parq", ".pq")

_BATCH_BYTES, _BATCH_ROWS = 2**22, 256


def read(path: pathlib.Path, config: DataConfig, tally: Tally) -> Iterator[Record]:
    import pyarrow.parquet  # noqa: PLC0415 (slow to import)

    try:
        # By default a row group's column is loaded whole, and one row group may be the whole file.
        with pyarrow.parquet.ParquetFile(
            path, buffer_size=2**20, pre_buffer=False, page_checksum_verification=True
        ) as file:
            yield from _records(file, path, config, tally)
    except PermissionError:
        raise
    except (pyarrow.ArrowException, OSError, UnicodeDecodeError) as error:
        reason = ascii(str(error).partition("\n")[0][:200])[1:-1]
        raise UserError(
            f"{path} is a broken Parquet file ({reason}); fetch it again, with Git LFS if it is "
            "from a clone"
        ) from None


def _records(file: Any, path: pathlib.Path, config: DataConfig, tally: Tally) -> Iterator[Record]:
    present = file.schema_arrow.names
    names = {role: present[n] for role, n in fields.choose(config, present, str(path)).items()}
    classes = _class_names(file.schema_arrow, names["label"]) if "label" in names else {}
    size, count, number = path.stat().st_size, file.metadata.num_rows, 0
    columns = list(dict.fromkeys(names.values()))
    for batch in file.iter_batches(_batch_rows(file.metadata), columns=columns, use_threads=False):
        tally.done += size * (number + len(batch)) // count - size * number // count
        for cells in zip(*(batch.column(name) for name in names.values()), strict=True):
            number += 1
            place = f"{path}, row {number}"
            values = {role: _value(cell, place) for role, cell in zip(names, cells, strict=True)}
            if isinstance(label := values.get("label"), int):
                values["label"] = classes.get(label, label)
            yield fields.record(values, place)
    if number != count:
        raise OSError(f"it has {number:,} of its {count:,} rows")


def _value(cell: Any, place: str) -> Any:
    try:
        return cell.as_py()
    except UnicodeDecodeError:
        raise UserError(f"{place} isn't UTF-8 text; fetch or write the file again") from None
    except (ValueError, OverflowError):  # such as a time in nanoseconds
        raise UserError(f"{place} holds a {cell.type}, not text; name another field") from None


def _batch_rows(metadata: Any) -> int:
    """Fewer rows at a time where they are long."""
    size = sum(metadata.row_group(n).total_byte_size for n in range(metadata.num_row_groups))
    return int(min(max(_BATCH_BYTES * metadata.num_rows // max(size, 1), 1), _BATCH_ROWS))


def _class_names(schema: Any, column: str) -> dict[int, str]:
    """The names of a `ClassLabel` from Hugging Face's `datasets`, in which -1 is no label."""
    try:
        names = json.loads(schema.metadata[b"huggingface"])["info"]["features"][column]["names"]
        return {-1: "", **dict(enumerate(map(str, names)))}
    except (KeyError, TypeError, ValueError, RecursionError):
        return {}
