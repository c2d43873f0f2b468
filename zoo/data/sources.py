"""Documents from the standard library or from a text file."""

import codecs
import os
import pathlib
import sysconfig
import zlib

from zoo.errors import UserError

_NOT_LIBRARY = {"site-packages", "dist-packages", "test", "tests", "idle_test", "__pycache__"}
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)


def stdlib(held_out: float) -> tuple[list[str], list[str]]:
    """The running Python's library, as training files and held-out files."""
    root = pathlib.Path(sysconfig.get_path("stdlib"))
    splits: tuple[list[str], list[str]] = ([], [])
    for folder, subfolders, names in os.walk(root):
        subfolders[:] = sorted(set(subfolders) - _NOT_LIBRARY)
        for path in (pathlib.Path(folder, name) for name in sorted(names) if name.endswith(".py")):
            draw = zlib.crc32(path.relative_to(root).as_posix().encode()) / 2**32
            if text := path.read_text("utf-8", errors="replace"):
                splits[draw < held_out].append(text)
    if not all(splits):
        raise UserError(f"too few source files in {root}; set --config.data.source=FILE")
    return splits


def text_file(name: str) -> str:
    """A file's text, whatever its byte-order mark and line ends, with a last newline."""
    path = pathlib.Path(name).expanduser()
    if not path.is_file():
        raise UserError(f"data.source={name} is no file; give a text file, or stdlib")
    raw = path.read_bytes()
    encoding = next((name for mark, name in _MARKS if raw.startswith(mark)), "utf-8-sig")
    try:
        text = raw.decode(encoding)
    except UnicodeDecodeError as error:
        line = raw.count(b"\n", 0, error.start) + 1
        raise UserError(f"{name}, line {line}, isn't UTF-8 text; save the file as UTF-8") from None
    if "\0" in text:
        raise UserError(f"{name} holds NUL bytes, so it is binary or UTF-16; save it as UTF-8 text")
    if not text.strip():
        raise UserError(f"data.source={name} is empty; give a file with text in it")
    return text.replace("\r\n", "\n").replace("\r", "\n").removesuffix("\n") + "\n"
