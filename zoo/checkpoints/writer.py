"""Saves checkpoints in the background, reads each one back, and only then deletes older ones."""

import concurrent.futures
import contextlib
import re
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import jax
import orbax.checkpoint as ocp
from etils import epath

from zoo.checkpoints import ocdbt, store, transfers, workdir
from zoo.checkpoints.checksums import checksum_of_chunks
from zoo.checkpoints.store import FROZEN, Manifest, key_of
from zoo.errors import UserError
from zoo.runtime import hosts

_COMMIT_FILE = "commit_success.txt"  # In a bucket, Orbax marks a finished checkpoint with this.
_LEFTOVER = re.compile(r"(\d+|frozen)\.(expired|orbax-checkpoint-tmp.*)")


class Writer:
    """Saves in the background. A checkpoint counts only once every host has written its part."""

    def __init__(
        self, folder: epath.Path, keep: int, frozen: Collection[str] = (), copies: bool = True
    ) -> None:
        """The `frozen` arrays never change, so they are written only with the first checkpoint.

        Unless it `copies` the state to the host, it writes a few arrays at a time, and waits.
        """
        self._folder, self._keep, self._step, self._frozen = folder, keep, 0, sorted(frozen)
        self._evicts = False  # whether the save in progress is to delete older checkpoints
        self._spared: Collection[int] = ()  # the steps that it must not delete
        self._copies, self._orbax = copies, transfers.checkpointer(copies)
        self._background = concurrent.futures.ThreadPoolExecutor(max_workers=1)
        self._saving: concurrent.futures.Future[None] | None = None

    def save(
        self,
        arrays: Mapping[str, jax.Array],
        evicts: bool = True,
        spared: Collection[int] = (),
        **fields: Any,
    ) -> None:
        """Starts a save, and returns once `arrays` may be donated. `fields` are `Manifest`'s.

        If it `evicts`, all but the newest `keep` and the `spared` are deleted once it is whole and
        has been read back.
        """
        self._finish()
        described = store.describe(arrays)
        manifest = Manifest(arrays=described, frozen=self._frozen, **fields)
        changing = {key_of(name): array for name, array in arrays.items()}
        frozen = {key_of(name): changing.pop(key_of(name)) for name in self._frozen}
        items = ocp.args.Composite(
            state=transfers.by_layer(changing),
            manifest=ocp.args.JsonSave(manifest.as_stored()),
        )
        self._step = manifest.step
        with self._as_user_error():
            if frozen and hosts.gather(not store.steps(self._folder))[0]:
                once = ocp.args.Composite(state=transfers.by_layer(frozen))
                self._orbax.save(self._folder / FROZEN, args=once, force=True)
                # No checkpoint may exist without them, so this save isn't left to the background.
                self._confirm(self._folder / FROZEN, {n: described[n] for n in self._frozen})
            self._orbax.save(path := self._folder / str(manifest.step), args=items)
            if not self._copies:
                self._orbax.wait_until_finished()
        own = {name: array for name, array in described.items() if key_of(name) in changing}
        self._saving = self._background.submit(self._confirm, path, own)
        self._evicts, self._spared = evicts, spared

    def close(self) -> None:
        try:
            self._finish()
        except BaseException:
            # The failed save's other writes fail too, but the first error names the cause.
            with contextlib.suppress(Exception):
                self._orbax.close()
            raise
        finally:
            self._background.shutdown()
        self._orbax.close()

    def _confirm(self, path: epath.Path, described: Mapping[str, Mapping[str, Any]]) -> None:
        """Waits until `path` is written. The first host, which evicts, then reads it back."""
        self._orbax.wait_until_finished()
        if hosts.is_first():
            _read_back(path, described)
            if path.name != FROZEN:
                store.read_manifest(path)

    def _finish(self) -> None:
        """Waits for the save in progress, and deletes old and unfinished checkpoints."""
        evicts, self._evicts = self._evicts, False
        saving, self._saving = self._saving, None
        if saving:
            with self._as_user_error():
                saving.result()
        if not hosts.is_first():
            return
        older = store.steps(self._folder)[: -self._keep] if evicts and self._keep else []
        for step in sorted(set(older) - set(self._spared)):
            # Invalidate it before deleting it, so that a kill can't leave half a checkpoint.
            if workdir.is_remote(path := self._folder / str(step)):
                (path / _COMMIT_FILE).unlink()
            else:
                path.rename(self._folder / f"{step}.expired")
        for path in _leftovers(self._folder):
            path.rmtree()

    @contextlib.contextmanager
    def _as_user_error(self) -> Iterator[None]:
        try:
            yield
        except (OSError, ValueError) as error:  # TensorStore raises `ValueError`, as do we.
            raise UserError(
                f"step {self._step} couldn't be saved in {self._folder} "
                f"({store.reason_for(error)}); "
                "the earlier checkpoints are whole, and the same command resumes"
            ) from error


def _read_back(path: epath.Path, described: Mapping[str, Mapping[str, Any]]) -> None:
    """Checks the arrays of a new save. It reads a chunk at a time, and uses no device."""
    with store.as_damage(path):
        ocdbt.merge_parts(path / "state")
        found = {
            name: checksum_of_chunks(ocdbt.chunks(path / "state", key_of(name)), array["shape"])
            for name, array in described.items()
        }
    store.check_sums(path, found, described)


def _leftovers(folder: epath.Path) -> list[epath.Path]:
    """Expired checkpoints, and what killed saves left."""
    found = folder.iterdir() if folder.is_dir() else ()
    return store.unfinished(folder) + [path for path in found if _LEFTOVER.fullmatch(path.name)]
