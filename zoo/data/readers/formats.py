"""Records from plain text, JSON Lines, CSV and TSV."""

import csv
import itertools
import json
import pathlib
from collections.abc import Iterator
from typing import Any

from zoo.data.config import DataConfig
from zoo.data.readers import fields, files, records
from zoo.data.readers.records import Record, Tally
from zoo.errors import UserError

_DELIMITERS = ",;\t|"
_HEADER_WITHIN = 20  # lines; a spreadsheet may have a title above its header


def read(path: pathlib.Path, config: DataConfig, tally: Tally) -> Iterator[Record]:
    match files.suffix(path):
        case ".jsonl" | ".ndjson" | ".json":
            return _json_lines(path, config, tally)
        case ".csv" | ".tsv":
            return _table(path, config, tally)
    if config.label_field:
        raise UserError(f"{path} is plain text and has no labels; give .csv, .tsv or .jsonl")
    return _text(path, tally)


def _text(path: pathlib.Path, tally: Tally) -> Iterator[Record]:
    pieces = records.pieces(files.chunks(path, tally))
    yield Record(next(pieces, ""), str(path), pieces)


def _json_lines(path: pathlib.Path, config: DataConfig, tally: Tally) -> Iterator[Record]:
    for number, line in enumerate(files.lines(path, tally), 1):
        if not line.strip():
            continue
        place = f"{path}, line {number}"
        try:
            content = json.loads(line, strict=False)
        except (ValueError, RecursionError) as error:
            reason = getattr(error, "msg", type(error).__name__)
            raise UserError(f"{place}: broken JSON ({reason}); put one object on a line") from None
        if not isinstance(content, dict):
            raise UserError(f"{place}: no JSON object; put one on each line, with no list around")
        chosen, values = fields.choose(config, list(content), place), list(content.values())
        yield fields.record({role: values[column] for role, column in chosen.items()}, place)


def _table(path: pathlib.Path, config: DataConfig, tally: Tally) -> Iterator[Record]:
    csv.field_size_limit(max(csv.field_size_limit(), records.MAX_RECORD))
    lines = files.lines(path, tally)
    head: list[str] = []
    for line in lines:
        head.append(line)
        if _header(line, path, config, required=True) or len(head) == _HEADER_WITHIN:
            break
    if not any(line.strip() for line in head):
        return
    above = len(head)
    if not (found := _header(head[-1], path, config, required=True)):
        above = next(n for n, line in enumerate(head, 1) if line.strip())
        found = _header(head[above - 1], path, config, required=False)
    delimiter, header = found or (",", [])
    columns = {
        role: records.find_field(role, name, header, f"{path}, line {above}")
        for role, name in records.wanted_fields(config).items()
    }
    reader = csv.reader(lines, strict=True, **_dialect(delimiter, config))
    while True:
        place = f"{path}, line {above + reader.line_num + 1}"
        try:
            row = [cell.strip() for cell in next(reader)]
        except StopIteration:
            return
        except csv.Error as error:
            if "field limit" in str(error):
                raise records.too_long(place) from None
            raise UserError(
                f"{place}: a quotation mark is out of place ({error}); mend it, or set "
                "data.quoted=false if this file's quotation marks are part of its text"
            ) from None
        if not any(row) or row == header:
            continue
        if any(row[len(header) :]) or len(row) <= max(columns.values()):
            raise UserError(
                f"{place}: {len(row)} fields under a header of {len(header)}; give each row all "
                f"its fields, and quote any that holds {delimiter!r} or a line break"
            )
        yield fields.record({role: row[column] for role, column in columns.items()}, place)


def _header(
    line: str, path: pathlib.Path, config: DataConfig, *, required: bool
) -> tuple[str, list[str]] | None:
    """Splits `line` by the delimiter that gives the most cells, and returns both.

    If `required`, the cells must include the config's fields, or the result is None.
    """
    wanted = {records.normalized(name) for name in records.wanted_fields(config).values()}
    options = []
    for delimiter in itertools.chain("\t" * (files.suffix(path) == ".tsv"), _DELIMITERS):
        cells = [c.strip() for c in next(csv.reader([line], **_dialect(delimiter, config)), [])]
        if not required or wanted <= set(map(records.normalized, cells)):
            options.append((delimiter, cells))
    return max(options, key=lambda option: len(option[1]), default=None)


def _dialect(delimiter: str, config: DataConfig) -> dict[str, Any]:
    quoting = csv.QUOTE_MINIMAL if config.quoted else csv.QUOTE_NONE
    return {"delimiter": delimiter, "quoting": quoting, "skipinitialspace": True}
