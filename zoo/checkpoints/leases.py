"""Keeping a second run out of a workdir."""

import contextlib
import socket
import threading
import time
import uuid
from collections.abc import Callable, Iterator

import filelock
from etils import epath

from zoo.checkpoints import workdir
from zoo.errors import UserError
from zoo.runtime import hosts

RENEW_SECONDS = 5.0
STALE_SECONDS = 30.0


@contextlib.contextmanager
def on_this_machine(folder: epath.Path, file: epath.Path | None = None) -> Iterator[bool]:
    """Holds a file lock, which ends if the process dies. Yields whether `folder` has locks."""
    with contextlib.ExitStack() as stack:
        has_locks, file = not workdir.is_remote(folder), file or folder / workdir.LOCAL_LOCK
        if has_locks:
            try:
                stack.enter_context(filelock.FileLock(file, blocking=False, fallback_to_soft=False))
            except filelock.Timeout:
                raise _in_use(folder) from None
            except (OSError, NotImplementedError):
                has_locks = False
            stack.callback(file.unlink, missing_ok=True)
        yield has_locks


class Lease:
    """A file that the first host keeps rewriting, for runs on other machines to see.

    Buckets have no locks, and a network file system's may hold for one machine only. A lease is
    stale once it stops changing, so no two clocks are compared.
    """

    def __init__(self, root: epath.Path) -> None:
        self._root, self._path = root, root / workdir.LOCK
        # Not a space: release 0.1 writes one, and takes another lock, so its lease is watched.
        self._holder = f"{socket.gethostname()}/{uuid.uuid4().hex}"
        self._stack, self._done = contextlib.ExitStack(), threading.Event()
        self._is_held = self._is_lost = False

    def take(self, say: Callable[[str], None]) -> None:
        if self._is_held:
            return
        has_locks = self._stack.enter_context(on_this_machine(self._root))
        seen = self._read()
        # If we hold the file lock, an earlier holder on this machine must be dead.
        if seen and not (has_locks and seen.startswith(f"{socket.gethostname()}/")):
            say(f"Waiting {STALE_SECONDS:.0f} s to see if another run still uses {self._root}")
            if _wait_for(lambda: self._read() != seen) and self._read():
                raise _in_use(self._root)
        self._write(0)
        self._is_held = True
        renewer = threading.Thread(target=self._renew, daemon=True)
        renewer.start()
        self._stack.callback(self._release, renewer)

    def check(self) -> None:
        if self._is_lost:
            raise UserError(f"another run has taken over {self._root}, so this one stops")

    def require_shared(self) -> None:
        """Refuses hosts that don't see the first one's lease. All hosts call it."""
        holder = hosts.gather(self._holder)[0]
        with hosts.together():
            if not _wait_for(lambda: self._read().startswith(holder)):
                raise UserError(
                    f"{self._root} isn't host 0's workdir; use a bucket or a shared file system"
                )

    def close(self) -> None:
        self._stack.close()

    def _renew(self) -> None:
        count = 0
        while not (self._is_lost or self._done.wait(RENEW_SECONDS)):
            with contextlib.suppress(Exception):  # the run's own writes report a failing store
                self._is_lost = self._is_taken_over()
                if not self._is_lost:
                    self._write(count := count + 1)

    def _release(self, renewer: threading.Thread) -> None:
        self._done.set()
        renewer.join()
        if not self._is_taken_over():
            self._path.unlink(missing_ok=True)

    def _is_taken_over(self) -> bool:
        return not (self._read() or self._holder).startswith(self._holder)

    def _read(self) -> str:
        try:
            return self._path.read_bytes().decode(errors="replace")
        except FileNotFoundError:
            return ""

    def _write(self, count: int) -> None:
        workdir.write_whole(self._path, f"{self._holder} {count}\n")


def _wait_for(condition: Callable[[], bool]) -> bool:
    deadline = time.monotonic() + STALE_SECONDS
    while not (holds := condition()) and time.monotonic() < deadline:
        time.sleep(RENEW_SECONDS / 5)
    return holds


def _in_use(folder: epath.Path) -> UserError:
    return UserError(f"another run is using {folder}; stop it, or use a new --workdir")
