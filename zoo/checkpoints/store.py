"""Checkpoints: Orbax for the arrays, and a manifest that says what they must be.

Orbax reads a flipped bit back as a wrong value, and casts to whatever dtype it is asked for,
both in silence. The manifest's dtypes and checksums are what catch those.
"""

import contextlib
import dataclasses
import hashlib
import itertools
import json
import os
import re
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import jax
import orbax.checkpoint as ocp
from etils import epath

from zoo.checkpoints import workdir
from zoo.checkpoints.checksums import checksums
from zoo.errors import UserError
from zoo.runtime import hosts, jsons

FORMAT_VERSION = 2
PLAIN_VERSION = 1  # for a checkpoint without frozen arrays, so that older releases still open it
FROZEN = "frozen"  # the folder beside the checkpoints, with the arrays that they all share
_COMMIT_FILE = "commit_success.txt"  # Orbax's; in a bucket, it makes a folder a checkpoint
_LEFTOVER = re.compile(r"(\d+|frozen)\.(expired|orbax-checkpoint-tmp.*)")
# The prefixes of TensorStore errors which mean that the files are out of reach, and not damaged.
_NO_DAMAGE = ("PERMISSION_DENIED", "UNAUTHENTICATED", "UNAVAILABLE", "DEADLINE_EXCEEDED", "ABORTED")


class DamagedCheckpointError(UserError):
    """A checkpoint's files aren't as they were written."""


@dataclasses.dataclass(frozen=True)
class Manifest:
    """What a checkpoint holds besides its arrays."""

    step: int
    policy: dict[str, Any]
    config: dict[str, Any]
    data: dict[str, Any]  # the tokens' fingerprint, how many examples were used, any held-out loss
    arrays: dict[str, dict[str, Any]]  # each one's dtype, shape and checksum
    frozen: list[str] = dataclasses.field(default_factory=list)  # those that lie in `FROZEN`


def steps(folder: epath.Path) -> list[int]:
    """The steps whose checkpoints were finished, oldest first."""
    return sorted(int(path.name) for path in _numbered(folder) if _is_finished(path))


def read_manifest(path: epath.Path) -> Manifest:
    try:
        fields = jsons.loads((path / "manifest" / "metadata").read_bytes())
        whole = fields.pop("sha256") == _digest(fields)
    except (FileNotFoundError, ValueError, KeyError, AttributeError, TypeError):
        raise _damaged(path, "its manifest can't be read") from None
    if not whole:
        raise _damaged(path, "its manifest doesn't match its checksum")
    if (version := fields.pop("format_version")) > FORMAT_VERSION:
        raise UserError(
            f"the checkpoint {path} has format version {version}, and this release reads up to "
            f"{FORMAT_VERSION}; upgrade precision-zoo"
        )
    return Manifest(**fields)


def restore(
    path: epath.Path,
    manifest: Manifest,
    shapes: Mapping[str, jax.ShapeDtypeStruct],
    only: Collection[str] | None = None,
) -> dict[str, jax.Array]:
    """Reads and checks the arrays, or `only` some, sharded as `shapes` say.

    Damage raises on every host.
    """
    for name in sorted({*shapes, *manifest.arrays}):
        saved = manifest.arrays.get(name, {})
        wanted = _describe(shapes[name]) if name in shapes else {}
        if (saved.get("dtype"), saved.get("shape")) != (wanted.get("dtype"), wanted.get("shape")):
            raise UserError(
                f"the checkpoint {path} doesn't fit this run: {name} is {saved or 'missing'} there "
                f"and {wanted or 'missing'} here; use a new --workdir"
            )
    shapes = {name: shape for name, shape in shapes.items() if only is None or name in only}
    frozen = {name: shapes.pop(name) for name in manifest.frozen if name in shapes}
    arrays = _checked_arrays(path, manifest, shapes)
    try:
        return arrays | (_checked_arrays(path.parent / FROZEN, manifest, frozen) if frozen else {})
    except DamagedCheckpointError as error:  # no older checkpoint would help
        raise UserError(
            f"the frozen weights that {path} was trained with are missing or have changed "
            f"({error}); copy the run's {workdir.CHECKPOINTS}/{FROZEN} to {path.parent / FROZEN}"
        ) from None


def _checked_arrays(
    path: epath.Path, manifest: Manifest, shapes: Mapping[str, jax.ShapeDtypeStruct]
) -> dict[str, jax.Array]:
    with hosts.together(DamagedCheckpointError):
        arrays = _read_arrays(path, shapes)
    found = checksums(arrays)
    with hosts.together(DamagedCheckpointError):  # each host sums its own copy of a replicated one
        for name, checksum in found.items():
            if checksum != manifest.arrays[name]["checksum"]:
                raise _damaged(path, f"{name} doesn't match its checksum")
    return arrays


def _read_arrays(
    path: epath.Path, shapes: Mapping[str, jax.ShapeDtypeStruct]
) -> dict[str, jax.Array]:
    wanted = {_key(name): shape for name, shape in shapes.items()}
    placed = ocp.checkpoint_utils.construct_restore_args(wanted)
    target = ocp.args.PyTreeRestore(wanted, restore_args=placed, partial_restore=True)
    try:
        # No Checkpointer: it ends in a barrier, which a host that met damage would never reach.
        with contextlib.closing(ocp.PyTreeCheckpointHandler()) as reader:
            found = reader.restore(path / "state", args=target)
        return {name: found[_key(name)] for name in shapes}
    except (PermissionError, MemoryError, jax.errors.JaxRuntimeError):
        raise
    except Exception as error:  # TensorStore and Orbax raise many kinds for a broken file
        if (reason := _reason(error)).startswith(_NO_DAMAGE):
            raise UserError(f"the checkpoint {path} can't be reached ({reason})") from error
        raise _damaged(path, f"its arrays can't be read ({reason})") from error


class Writer:
    """Saves in the background. A checkpoint counts only once every host has written its part."""

    def __init__(self, folder: epath.Path, keep: int, frozen: Collection[str] = ()) -> None:
        """The `frozen` arrays never change, so they are written only with the first checkpoint."""
        self._folder, self._keep, self._step, self._frozen = folder, keep, 0, sorted(frozen)
        self._evicts = False  # whether the save in progress does
        self._spared: Collection[int] = ()  # and the steps that it leaves
        self._orbax = ocp.AsyncCheckpointer(ocp.CompositeCheckpointHandler())

    def save(
        self,
        arrays: Mapping[str, jax.Array],
        evicts: bool = True,
        spared: Collection[int] = (),
        **fields: Any,
    ) -> None:
        """Starts a save, and returns once `arrays` may be donated. `fields` are `Manifest`'s.

        If it `evicts`, all but the newest `keep` and the `spared` are deleted once it is whole.
        """
        self._finish()
        described = {
            name: {**_describe(arrays[name]), "checksum": checksum}
            for name, checksum in checksums(arrays).items()
        }
        manifest = Manifest(arrays=described, frozen=self._frozen, **fields)
        content = {"format_version": FORMAT_VERSION, **dataclasses.asdict(manifest)}
        if not self._frozen:
            del content["frozen"]
            content["format_version"] = PLAIN_VERSION
        changing = {_key(name): array for name, array in arrays.items()}
        frozen = {_key(name): changing.pop(_key(name)) for name in self._frozen}
        items = ocp.args.Composite(
            state=ocp.args.StandardSave(changing),
            manifest=ocp.args.JsonSave({**content, "sha256": _digest(content)}),
        )
        self._step = manifest.step
        with self._as_user_error():
            if frozen and hosts.gather(not steps(self._folder))[0]:
                once = ocp.args.Composite(state=ocp.args.StandardSave(frozen))
                self._orbax.save(self._folder / FROZEN, args=once, force=True)
                self._orbax.wait_until_finished()  # so that no checkpoint exists without them
            self._orbax.save(self._folder / str(manifest.step), args=items)
        self._evicts, self._spared = evicts, spared

    def close(self) -> None:
        try:
            self._finish()
        except BaseException:
            with contextlib.suppress(Exception):  # the failed save's other writes, which say less
                self._orbax.close()
            raise
        self._orbax.close()

    def _finish(self) -> None:
        """Waits for the save in progress, and deletes old and unfinished checkpoints."""
        evicts, self._evicts = self._evicts, False
        with self._as_user_error():
            self._orbax.wait_until_finished()
        if not hosts.is_first():
            return
        older = steps(self._folder)[: -self._keep] if evicts and self._keep else []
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
        except (OSError, ValueError) as error:  # TensorStore's are ValueErrors
            raise UserError(
                f"step {self._step} couldn't be saved in {self._folder} ({_reason(error)}); "
                "the earlier checkpoints are whole, and the same command resumes"
            ) from error


def set_aside(path: epath.Path, suffix: str) -> None:
    """Renames a bad checkpoint, so that its step can be saved again and nothing is deleted."""
    names = (path.parent / f"{path.name}.{suffix}{n or ''}" for n in itertools.count())
    path.rename(next(name for name in names if not name.exists()))


def _numbered(folder: epath.Path) -> list[epath.Path]:
    found = folder.iterdir() if folder.is_dir() else ()
    return [path for path in found if path.name.isdecimal() and path.is_dir()]


def _is_finished(path: epath.Path) -> bool:
    """Whether a save completed. On a disk, Orbax gives a folder its number only then.

    So a numbered folder there that lacks a file is damaged, and is never deleted as a leftover.
    """
    return not workdir.is_remote(path) or ocp.utils.is_checkpoint_finalized(path)


def _leftovers(folder: epath.Path) -> list[epath.Path]:
    """Expired checkpoints, and what killed saves left."""
    unfinished = [p for p in _numbered(folder) if not _is_finished(p)]
    found = folder.iterdir() if folder.is_dir() else ()
    return unfinished + [path for path in found if _LEFTOVER.fullmatch(path.name)]


def _damaged(path: epath.Path, damage: str) -> DamagedCheckpointError:
    return DamagedCheckpointError(f"the checkpoint {path} is damaged: {damage}")


def _reason(error: BaseException) -> str:
    """A short reason for an error: its root cause's first line, or the OS error within that."""
    while error.__cause__:
        error = error.__cause__
    line = str(error).strip().partition("\n")[0]
    if code := re.search(r"(?:os_error_code='|OS error )(\d+)", str(error)):
        return f"{line.partition(':')[0]}: {os.strerror(int(code[1]))}"
    return line[:160]


def _key(name: str) -> str:
    return name.replace("/", ".")


def _describe(array: Any) -> dict[str, Any]:
    return {"dtype": array.dtype.name, "shape": list(array.shape)}


def _digest(content: Mapping[str, Any]) -> str:
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()
