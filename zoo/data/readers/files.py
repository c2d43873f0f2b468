"""Finding users' files, and reading them as text, whatever their compression or byte order."""

import codecs
import contextlib
import glob
import gzip
import io
import os
import pathlib
import re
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
_COMPRESSED_NAME = re.compile(r"\.(gz|zstd?)$|(?<=\.parquet)\.(gzip|snappy)$")
_GZIP = b"\x1f\x8b"
_ZSTD = re.compile(rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18")  # a frame, or a skippable one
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
            "stdlib, or tfds:NAME" + ". To mix several, set data.weights" * ("," in source)
        )
    return list(found.values())


def suffix(path: pathlib.Path) -> str:
    """What the name says of a file's format, as `.jsonl` for `a.JSONL.zst`."""
    return pathlib.Path(_COMPRESSED_NAME.sub("", path.name.lower())).suffix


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


class _Zstd(io.RawIOBase):
    """Decompresses all frames of a zstd file, and refuses one that was cut short."""

    def __init__(self, raw: Any, path: pathlib.Path) -> None:
        import pyarrow  # noqa: PLC0415 (slow to import)

        self._stream, self._path = pyarrow.CompressedInputStream(raw, "zstd"), path

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        try:
            return int(self._stream.readinto(buffer))
        except OSError as error:
            if "too much memory" in str(error):
                raise UserError(
                    f"{self._path} has a zstd window over 128 MiB; unpack it with zstd -d --long=31"
                ) from None
            raise UserError(
                f"{self._path} is a broken zstd file ({error}); fetch it again"
            ) from None


def _decompressed(raw: Any, path: pathlib.Path) -> Any:
    start = raw.peek(4)
    if start.startswith(_GZIP):
        return gzip.GzipFile(fileobj=raw)
    return io.BufferedReader(_Zstd(raw, path), 2**16) if _ZSTD.match(start) else raw


@contextlib.contextmanager
def _opened(path: pathlib.Path, tally: Tally) -> Iterator[TextIO]:
    """Decompressed, decoded by its byte-order mark, and with every line end as a newline."""
    try:
        with io.BufferedReader(_Counted(path, tally), 2**16) as raw:
            stream = _decompressed(raw, path)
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
