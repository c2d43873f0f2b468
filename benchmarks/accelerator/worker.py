"""A process that holds the device and runs one function at a time.

A kernel that faults spoils its process, and a compile can't be interrupted. So the command itself
never opens the device, and replaces its worker after either.
"""

import gc
import multiprocessing
import traceback
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Any

from benchmarks.accelerator.parts import Figures, UnsupportedError
from benchmarks.accelerator.results import Outcome, Status

_SECONDS_TO_EXIT = 5


class Worker:
    """Its process starts with the first call, and again with the first after `close`."""

    def __init__(self) -> None:
        self._process: Any = None

    def call(self, fn: Callable[[], Figures], seconds: float) -> Outcome:
        if self._process is None:
            context = multiprocessing.get_context("spawn")
            self._pipe, theirs = context.Pipe()
            self._process = context.Process(target=_serve, args=(theirs,), daemon=True)
            self._process.start()
            theirs.close()
        try:
            self._pipe.send(fn)
            if not self._pipe.poll(seconds):
                self.close(wait=0)
                return Outcome(Status.NO_TIME, {}, f"stopped after {seconds:.0f} s")
            outcome: Outcome = self._pipe.recv()
        except (EOFError, OSError):
            return Outcome(Status.ERROR, {}, f"the process ended with status {self.close()}")
        if outcome.status in (Status.ERROR, Status.NO_MEMORY):
            self.close()
        return outcome

    def close(self, wait: float = _SECONDS_TO_EXIT) -> int | None:
        """Frees the device, and gives the process's exit status."""
        process, self._process = self._process, None
        if process is None:
            return None
        self._pipe.close()
        process.join(wait)
        process.kill()
        process.join()
        return process.exitcode


def _serve(pipe: Connection) -> None:
    while True:
        try:
            fn = pipe.recv()
        except EOFError:
            return
        pipe.send(_attempt(fn))
        gc.collect()  # frees the arrays that cycles hold


def _attempt(fn: Callable[[], Figures]) -> Outcome:
    try:
        figures = fn()
    except UnsupportedError as error:
        return Outcome(Status.UNSUPPORTED, {}, str(error))
    except Exception as error:
        note = f"{type(error).__name__}: {error}".splitlines()[0][:300]
        # A kernel that outgrows a TPU's VMEM is a fault, whatever the device's size.
        is_full = "RESOURCE_EXHAUSTED" in note and "vmem" not in note.lower()
        if is_full or isinstance(error, MemoryError):
            return Outcome(Status.NO_MEMORY, {}, note)
        return Outcome(Status.ERROR, {}, note, traceback.format_exc())
    status = Status.OK if figures.pop("passed", True) else Status.FAILED
    return Outcome(status, figures, figures.pop("note", ""))
