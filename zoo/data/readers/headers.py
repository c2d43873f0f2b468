"""A table's delimiter and its columns' names, from its first lines or from `data.columns`."""

import contextlib
import csv
import itertools
import pathlib
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from zoo.data.config import DataConfig
from zoo.data.readers import fields, files, records
from zoo.errors import UserError

_WITHIN = 20  # lines; a spreadsheet may have a title above its header
_DELIMITERS = ",;\t|"


class Header(NamedTuple):
    names: list[str]
    delimiter: str
    line: int  # from 1; 0 if the file has no header


def first_lines(lines: Iterator[str]) -> list[str]:
    """The lines among which a header may be; none if the file is blank."""
    for blank, line in enumerate(lines):
        if line.strip():
            return [*["\n"] * blank, line, *itertools.islice(lines, _WITHIN - 1)]
    return []


def find(head: list[str], path: pathlib.Path, config: DataConfig) -> Header:
    """The first line of `head` that names the config's fields, or else the first of all."""
    delimiters = "\t" * (files.suffix(path) == ".tsv") + _DELIMITERS
    if config.columns:
        return _named(head, delimiters, path, config)
    first = doubtful = None
    for number, line in enumerate(head, 1):
        if not line.strip():
            continue
        readings = [Header(_first_row([line], each, config), each, number) for each in delimiters]
        first = first or _widest(readings)
        if usable := [each for each in readings if fields.has(config, each.names)]:
            found = _widest(usable)
            if len(found.names) > 1 or fields.has_text(config, found.names):
                return found
            doubtful = doubtful or found  # "Messages" may be a title
    assert first
    return doubtful or first


def rows(
    lines: Iterable[str], delimiter: str, *, quoted: bool, strict: bool
) -> Iterator[list[str]]:
    quoting: Any = csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE
    return csv.reader(
        lines, delimiter=delimiter, quoting=quoting, skipinitialspace=True, strict=strict
    )


def fits(row: list[str], names: list[str]) -> bool:
    """Whether a row has a cell for each name, and nothing after them."""
    return len(row) >= len(names) and not any(cell.strip() for cell in row[len(names) :])


def _named(head: list[str], delimiters: str, path: pathlib.Path, config: DataConfig) -> Header:
    names = [name.strip() for name in config.columns.split(",")]
    blank = len(list(itertools.takewhile(str.isspace, head)))

    def whole_rows(delimiter: str) -> int:
        return sum(fits(row, names) for row in _split(head[blank:], delimiter, config))

    # With one column any delimiter would fit, and a second column would pass as more text.
    delimiter = delimiters[0] if len(names) == 1 else max(delimiters, key=whole_rows)
    first = _first_row(head[blank:], delimiter, config)
    if sorted(map(records.normalized, first)) == sorted(map(records.normalized, names)):
        return Header(first, delimiter, blank + 1)  # it has a header after all
    # A row with quotation marks can't be judged yet: they may be text, or close after `head`.
    if not (fits(first, names) or '"' in head[blank]):
        raise UserError(
            f"{path}, line {blank + 1}: {len(first)} fields for the {len(names)} in "
            f"data.columns={config.columns}; name each column, in order"
        )
    return Header(names, delimiter, 0)


def _first_row(lines: list[str], delimiter: str, config: DataConfig) -> list[str]:
    return [cell.strip() for cell in next(_split(lines, delimiter, config), [])]


def _split(lines: list[str], delimiter: str, config: DataConfig) -> Iterator[list[str]]:
    """Leniently, since the lines may be a title, or end within a cell."""
    with contextlib.suppress(csv.Error):  # a cell past the limit, which is named as it is read
        yield from rows(lines, delimiter, quoted=config.quoted, strict=False)


def _widest(readings: list[Header]) -> Header:
    return max(readings, key=lambda header: len(header.names))
