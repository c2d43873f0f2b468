"""The folder that holds a run."""

import contextlib
import fcntl
import json
import os
from collections.abc import Iterator
from typing import Any

from etils import epath

from zoo.errors import UserError

CHECKPOINTS, CONFIG, METRICS = "checkpoints", "config.json", "metrics.jsonl"
TOKENIZER = "tokenizer"


def absolute(name: str | os.PathLike[str]) -> epath.Path:
    """Orbax refuses a relative path."""
    text = os.fspath(name)
    return epath.Path(text if "://" in text else os.path.abspath(os.path.expanduser(text)))


def check(root: epath.Path) -> None:
    """Refuses a place where a run would overwrite something that isn't its own."""
    if root.exists() and not root.is_dir():
        raise UserError(f"--workdir={root} is a file; give a folder")
    for name in (CONFIG, METRICS):
        if (root / name).exists() and not (root / CHECKPOINTS).is_dir():
            raise UserError(f"{root} holds a {name} that no run wrote; use a new --workdir")


@contextlib.contextmanager
def locked(root: epath.Path) -> Iterator[None]:
    """Keeps other runs out of a folder. The system drops the lock when the process dies."""
    if "://" in str(root):  # object stores have no locks
        yield
        return
    descriptor = os.open(root, os.O_RDONLY)
    try:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise UserError(
                f"another run is using {root}; stop it, or use a new --workdir"
            ) from None
        except OSError:
            pass  # nor have some network file systems
        yield
    finally:
        os.close(descriptor)


def write_whole(path: epath.Path, content: str | bytes) -> None:
    """Replaces a file in one move, so that a kill leaves the old one or the new."""
    partial = path.parent / f".{path.name}.partial"
    partial.write_bytes(content.encode() if isinstance(content, str) else content)
    partial.replace(path)


def write_json(path: epath.Path, content: Any) -> None:
    write_whole(path, json.dumps(content, indent=2, allow_nan=False) + "\n")
