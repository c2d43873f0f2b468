"""Output folders that appear whole or not at all."""

import contextlib
import pathlib
import shutil
import signal
import sys
import threading
from collections.abc import Iterator

from zoo.checkpoints import leases, workdir
from zoo.errors import UserError


def check_new(name: str | None) -> pathlib.Path:
    """The path that `--output` names. Refuses one that isn't a new or empty local folder."""
    if not name:
        raise UserError("--output is missing; give a new folder")
    if workdir.is_remote(name):
        raise UserError(f"--output={name} must be a local folder; copy it there afterwards")
    target = pathlib.Path(name).expanduser().resolve()
    if target.exists() and not (target.is_dir() and not any(target.iterdir())):
        raise UserError(f"{name} already exists; give a new --output, or delete it")
    return target


@contextlib.contextmanager
def whole(name: str) -> Iterator[pathlib.Path]:
    """Yields a hidden folder to fill, and renames it to `name` only if the block succeeds."""
    target = check_new(name)
    partial = target.with_name(f".{target.name}.partial")
    partial.mkdir(parents=True, exist_ok=True)
    lock = workdir.absolute(target.with_name(f".{target.name}.lock"))
    with leases.on_this_machine(workdir.absolute(partial), lock), exit_on_sigterm():
        try:
            for leftover in partial.iterdir():  # of a process that was killed outright
                shutil.rmtree(leftover) if leftover.is_dir() else leftover.unlink()
            yield partial
            partial.replace(target)
        finally:
            shutil.rmtree(partial, ignore_errors=True)


@contextlib.contextmanager
def exit_on_sigterm() -> Iterator[None]:
    """Turns SIGTERM into `SystemExit`, so that `finally` blocks run."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    previous = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, previous)
