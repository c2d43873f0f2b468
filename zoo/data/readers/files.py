"""Finding users' files, and reading them as text, whatever their compression or byte order."""

import codecs
import contextlib
import glob
import gzip
import io
import os
import pathlib
import zlib
from collections.abc import Iterator
from typing import Any, TextIO

from zoo.data.readers import records
from zoo.data.readers.records import Tally
from zoo.errors import UserError

_BOMS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
_IGNORED = {"__macosx", "__pycache__", "thumbs.db", "desktop.ini"}


def find(source: str) -> list[pathlib.Path]:
    """The files that a path, folder or glob stands for, in order, each once."""
    if "://" in source:
        raise UserError(f"data.source={source} isn't on this machine; copy it here, or mount it")
    name = os.path.expanduser(source)
    found: dict[pathlib.Path, pathlib.Path] = {}
    for match in [name] if os.path.exists(name) else sorted(glob.glob(name, recursive=True)):
        for path in _walk(match) if os.path.isdir(match) else [pathlib.Path(match)]:
            found.setdefault(path.resolve(), path)
    if not found:
        raise UserError(
            f"data.source={source} matches no file; give a file, folder or glob, "
            "stdlib, or tfds:NAME"
        )
    return list(found.values())


def suffix(path: pathlib.Path) -> str:
    return pathlib.Path(path.name.lower().removesuffix(".gz")).suffix


def chunks(path: pathlib.Path, tally: Tally) -> Iterator[str]:
    """A file's text, a chunk at a time. A missing last newline is added."""
    line, last = 1, "\n"
    with _opened(path, tally) as file:
        while chunk := file.read(records.PIECE):
            _check(chunk, path, line)
            line, last = line + chunk.count("\n"), chunk[-1]
            yield chunk
    if last != "\n":
        yield "\n"


def lines(path: pathlib.Path, tally: Tally) -> Iterator[str]:
    """A file's lines. One that is too long is refused before the rest of it is read."""
    with _opened(path, tally) as file:
        for number, line in enumerate(iter(lambda: file.readline(records.MAX_RECORD + 1), ""), 1):
            if len(line) > records.MAX_RECORD:
                raise records.too_long(f"{path}, line {number}")
            _check(line, path, number)
            yield line.removeprefix("\ufeff")  # concatenated files keep their byte-order marks


def _walk(root: str) -> Iterator[pathlib.Path]:
    def visible(names: list[str]) -> list[str]:
        return sorted(n for n in names if not n.startswith(".") and n.lower() not in _IGNORED)

    def refuse(error: OSError) -> None:  # os.walk would skip a folder that it can't read
        raise error

    seen = set()
    for folder, subfolders, names in os.walk(root, onerror=refuse, followlinks=True):
        seen.add(os.path.realpath(folder))  # a link may lead back up
        subfolders[:] = (
            name
            for name in visible(subfolders)
            if os.path.realpath(os.path.join(folder, name)) not in seen
        )
        yield from (pathlib.Path(folder, name) for name in visible(names))


class _Counted(io.FileIO):
    """A file that adds the bytes read to a `Tally`, for the progress bar."""

    def __init__(self, path: pathlib.Path, tally: Tally) -> None:
        super().__init__(path)
        self._tally = tally

    def readinto(self, buffer: Any) -> int:
        count = super().readinto(buffer) or 0
        self._tally.done += count
        return count


@contextlib.contextmanager
def _opened(path: pathlib.Path, tally: Tally) -> Iterator[TextIO]:
    """Unzipped, decoded by its byte-order mark, and with every line end as a newline."""
    try:
        with io.BufferedReader(_Counted(path, tally), 2**16) as raw:
            stream: Any = gzip.GzipFile(fileobj=raw) if raw.peek(2)[:2] == b"\x1f\x8b" else raw
            start = stream.peek(4)
            encoding = next((name for bom, name in _BOMS if start.startswith(bom)), "utf-8-sig")
            # Bad bytes come through as surrogates, so that `_check` can name their line.
            yield io.TextIOWrapper(stream, encoding, errors="surrogateescape")
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise UserError(f"{path} is a broken gzip file ({error}); fetch it again") from None
    except UnicodeDecodeError as error:
        raise UserError(f"{path} is broken {error.encoding}; save it as UTF-8") from None


def _check(text: str, path: pathlib.Path, line: int) -> None:
    if "\0" in text:
        line += text.count("\n", 0, text.index("\0"))
        raise UserError(
            f"{path}, line {line}, holds NUL bytes, so the file is binary or UTF-16; "
            "save it as UTF-8 text"
        )
    try:
        text.isascii() or text.encode()
    except UnicodeEncodeError as error:
        line += text.count("\n", 0, error.start)
        raise UserError(f"{path}, line {line}, isn't UTF-8 text; save the file as UTF-8") from None
