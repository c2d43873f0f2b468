"""Tries a kernel on the actual device before its first use, even in the middle of a trace."""

import concurrent.futures
from collections.abc import Callable, Hashable

_faults: dict[Hashable, str | None] = {}


def fault(key: Hashable, trial: Callable[[], str | None]) -> str | None:
    """What `trial` finds wrong, or how it fails; None if all is well. It runs once for each key."""
    if key not in _faults:
        # A thread of its own puts the trial outside the caller's trace and mesh.
        with concurrent.futures.ThreadPoolExecutor(1) as thread:
            outcome = thread.submit(trial)
        if error := outcome.exception():
            first_line = str(error).partition("\n")[0][:200]
            _faults[key] = f"it failed with {type(error).__name__}: {first_line}"
        else:
            _faults[key] = outcome.result()
    return _faults[key]
