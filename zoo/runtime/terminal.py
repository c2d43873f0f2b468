"""Printing to the terminal, with no markup or control codes taken from users' text."""

import contextlib
import functools
import sys
import unicodedata
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence

from rich import box
from rich.console import Console
from rich.segment import Segment, Segments
from rich.table import Table
from rich.text import Text

Say = Callable[[str], None]  # shows a line to the user

_LONGEST = 4000  # characters in an error


def printable(text: str) -> str:
    """`text` with control characters spelled out, so that it can't drive a terminal."""
    return "".join(
        char.encode("unicode_escape").decode()
        if unicodedata.category(char) in ("Cc", "Cs") and char not in "\n\t"
        else char
        for char in text
    )


def one_line(text: str) -> str:
    """`text` as a printable line. One that quotes a huge input loses its middle."""
    if len(text) > _LONGEST:
        text = f"{text[:400]} ... {text[-600:]}"
    return printable(" ".join(text.splitlines()))


def size(count: int) -> str:
    """A number of bytes, for people."""
    return f"{count / 2**30:,.2f} GiB" if count >= 2**27 else f"{count / 2**20:.2f} MiB"


def console(*, quiet: bool = False) -> Console:
    return Console(markup=False, highlight=False, emoji=False, soft_wrap=True, quiet=quiet)


def say(out: Console, text: str) -> None:
    out.print(_encodable(out, text))


def write(out: Console, text: str) -> None:
    """Shows a piece of a text at once. Unlike `say`, it keeps tabs and doesn't end the line."""
    out.print(Segments([Segment(_encodable(out, text))]), end="")


def _encodable(out: Console, text: str) -> str:
    return printable(text).encode(out.encoding, "backslashreplace").decode(out.encoding)


def warn(text: str) -> None:
    print("warning:", one_line(text), file=sys.stderr)


@contextlib.contextmanager
def warning_once(category: type[Warning]) -> Iterator[None]:
    """Shows each Python warning of `category` as `warn` does, and only the first time."""
    once = functools.cache(warn)
    with warnings.catch_warnings():
        show = warnings.showwarning
        warnings.showwarning = lambda message, kind, *where: (  # type: ignore[assignment, misc]
            once(str(message)) if issubclass(kind, category) else show(message, kind, *where)
        )
        yield


def table(header: Sequence[str], rows: Iterable[Sequence[str]], labels: int = 1) -> Table:
    """The first `labels` columns hold names, and the others numbers."""
    result = Table(box=box.SIMPLE_HEAD)
    for index, title in enumerate(header):
        result.add_column(title, justify="left" if index < labels else "right", overflow="fold")
    for row in rows:
        result.add_row(*(Text(printable(cell)) for cell in row))
    return result
