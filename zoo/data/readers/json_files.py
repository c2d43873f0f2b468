"""Records from JSON: objects one after another, as in JSON Lines, or in one array.

Either is read a record at a time, however it is laid out in lines.
"""

import json
import pathlib
import re
from collections.abc import Iterator
from typing import Any

from zoo.data.config import DataConfig
from zoo.data.readers import fields, files, records
from zoo.data.readers.records import Record, Tally
from zoo.errors import UserError

SUFFIXES = (".jsonl", ".ndjson", ".json")

_DECODER = json.JSONDecoder(strict=False)  # a string may hold a raw tab
_SPACE = re.compile(r"[\s\ufeff]*")  # concatenated files keep their byte-order marks
_LONGEST_TOKEN = len(r"\ud83d\ude00")  # but for strings and numbers


def read(path: pathlib.Path, config: DataConfig, tally: Tally) -> Iterator[Record]:
    cursor = _Cursor(path, files.chunks(path, tally))
    names: list[str] | None = None
    for place, row in _in_array(cursor) if cursor.take("[") else _in_sequence(cursor):
        if not isinstance(row, dict):
            raise UserError(f"{place}: no JSON object; give each record as one, with named fields")
        if list(row) != names:  # most rows have the fields of the last
            names = list(row)
            chosen = fields.choose(config, names, place)
        yield fields.record({role: row[names[column]] for role, column in chosen.items()}, place)


class _Cursor:
    """A position in a file's text, of which little more than one value is in memory."""

    def __init__(self, path: pathlib.Path, chunks: Iterator[str]) -> None:
        self._path, self._chunks = path, chunks
        self._text, self._at, self._line = "", 0, 1

    def place(self, record: int = 0) -> str:
        return f"{self._path}, {f'record {record}, ' * bool(record)}line {self._line}"

    def peek(self) -> str:
        """Skips white space, and gives the next character; none at the end of the file."""
        while True:
            if space := _SPACE.match(self._text, self._at):
                self._move(space.end())
            if self._at < len(self._text) or not self._read_more():
                return self._text[self._at : self._at + 1]

    def take(self, mark: str) -> bool:
        """Passes `mark`, if it comes next."""
        found = self.peek() == mark
        self._at += found
        return found

    def value(self, place: str) -> Any:
        while True:
            try:
                value, end = _DECODER.raw_decode(self._text, self._at)
            except json.JSONDecodeError as error:
                is_at_end = error.pos >= len(self._text) - _LONGEST_TOKEN
                if is_at_end or error.msg.startswith("Unterminated string"):
                    if len(self._text) - self._at > records.MAX_RECORD:
                        raise records.too_long(place) from None
                    if self._read_more():
                        continue
                found = error.doc[error.pos : error.pos + 20].partition("\n")[0]
                reason = f"{error.msg.removesuffix(' at')} at {found!r}"
                raise _broken(place, reason if found else "the record is cut short") from None
            except (ValueError, RecursionError) as error:  # a huge integer; deep nesting
                raise _broken(place, type(error).__name__) from None
            if end - self._at > records.MAX_RECORD:
                raise records.too_long(place)
            self._move(end)
            return value

    def _move(self, to: int) -> None:
        self._line += self._text.count("\n", self._at, to)
        self._at = to

    def _read_more(self) -> bool:
        """Doubles the unread text, so that a long record is parsed only a few times."""
        parts = [self._text[self._at :]]
        wanted = min(len(parts[0]), records.MAX_RECORD - len(parts[0]))
        for chunk in self._chunks:
            parts.append(chunk)
            if (wanted := wanted - len(chunk)) < 0:
                break
        self._text, self._at = "".join(parts), 0
        return len(parts) > 1


def _in_sequence(cursor: _Cursor) -> Iterator[tuple[str, Any]]:
    while cursor.peek():
        place = cursor.place()
        yield place, cursor.value(place)


def _in_array(cursor: _Cursor) -> Iterator[tuple[str, Any]]:
    """The items of an array whose `[` has been passed. They may all be on one line."""
    count = 0
    while not cursor.take("]"):
        if count and cursor.peek() and not cursor.take(","):
            raise _broken(cursor.place(), f"no comma after record {count}")
        if cursor.peek() == "]":
            raise _broken(cursor.place(), "a comma after the last record")
        if not cursor.peek():
            raise _broken(cursor.place(), "the file ends within its array")
        count += 1
        place = cursor.place(count)
        yield place, cursor.value(place)
    if cursor.peek():
        raise _broken(cursor.place(), "more follows the array")


def _broken(place: str, reason: str) -> UserError:
    return UserError(f"{place}: broken JSON ({reason}); give an object on each line, or one array")
