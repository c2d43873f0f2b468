"""Runs chat templates in a process of their own.

Jinja's sandbox keeps a template from files and from Python's internals, but it can't stop one that
loops for hours or doubles a string. The operating system can, if the template has its own process.
For one text it gets 3 seconds of CPU time and 512 MiB, and may write 4,194,304 characters.
"""

import atexit
import contextlib
import functools
import json
import signal
import subprocess
import sys
import threading
from typing import Any

from zoo.data.chat import rendering

_LOCK = threading.Lock()


def render(source: str, day: str, names: dict[str, Any]) -> dict[str, str]:
    """Gives the template's `text`, or else its `refusal`, a `limit`, or where it is `broken`."""
    request = json.dumps({"source": source, "day": day, "names": names}, default=str)
    with _LOCK:
        process, answer = _process(), b""
        assert process.stdin and process.stdout
        try:
            with contextlib.suppress(BrokenPipeError):
                process.stdin.write(f"{request}\n".encode())
                process.stdin.flush()
                answer = process.stdout.readline()
        finally:
            # Without a whole answer, the process has died or we were interrupted. In the second
            # case it would send this answer to the next request, so we replace it either way.
            if not answer.endswith(b"\n"):
                _process.cache_clear()
                _end(process)
    if answer.endswith(b"\n"):
        return dict(json.loads(answer))
    if process.returncode == -signal.SIGPROF:
        return {"limit": f"runs for over {rendering.SECONDS} seconds"}
    return {"limit": f"ends the process that renders it, with status {process.returncode}"}


@functools.cache
def _process() -> subprocess.Popen[bytes]:
    process = subprocess.Popen(
        [sys.executable, "-P", rendering.__file__],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        start_new_session=True,  # Ctrl-C must reach only the run, which may want to save.
    )
    atexit.register(_end, process)
    return process


def _end(process: subprocess.Popen[bytes]) -> None:
    with contextlib.suppress(BrokenPipeError), process:
        process.kill()
