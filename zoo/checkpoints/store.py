"""The format of checkpoints: Orbax for the arrays, and a manifest that says what they must be.

Orbax reads a flipped bit back as a wrong value, and casts to whatever dtype it is asked for,
both in silence. The manifest's dtypes and checksums are what catch those.

A checkpoint has two parts:

- `state/` is a flat Orbax tree, whose names are paths with dots for slashes. It has the model's
  arrays under `model/`, the low words under `optimizer/weights/`, Optax's state under
  `optimizer/inner/`, the optimizer's counters and seed, and `step`. Chunks may have any shape. We
  write one for each layer of a stack, so that `parts.py` can read it alone.
- `manifest/metadata` is JSON. It has `format_version`, `step`, `policy`, `config`, `data`, `arrays`
  (each one's dtype, shape and checksum), `frozen` (the names of the arrays that lie in
  `../frozen/state/`), and a SHA-256 of all that.

`data` has the training tokens' `fingerprint`, the `examples` seen, `held_out` if the step was
evaluated, and `provenance`, which is a hash of the files and the tokenizer, with each Hub commit.
With frozen weights it also names their model in `base_name`, `base_type` and `base_revision`, and
has its fingerprint in `base`. Nothing in a checkpoint is ever run.
"""

import contextlib
import dataclasses
import hashlib
import itertools
import json
import os
import re
from collections.abc import Iterator, Mapping
from typing import Any

import jax
import orbax.checkpoint as ocp
from etils import epath

from zoo.checkpoints import ocdbt, transfers, workdir
from zoo.checkpoints.checksums import checksums
from zoo.errors import UserError
from zoo.runtime import hosts, jsons

FORMAT_VERSION = 3
FROZEN = "frozen"  # the folder beside the checkpoints, with the arrays that they all share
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

    def as_stored(self) -> dict[str, Any]:
        """The JSON that `read_manifest` takes back."""
        content = {"format_version": FORMAT_VERSION, **dataclasses.asdict(self)}
        return {**content, "sha256": _digest(content)}


def describe(arrays: Mapping[str, jax.Array]) -> dict[str, dict[str, Any]]:
    """What a manifest says of each array."""
    found = checksums(arrays)
    return {name: {**_describe(arrays[name]), "checksum": found[name]} for name in found}


def check_path(folder: epath.Path) -> None:
    """Refuses a folder in which Orbax can't save, before a run has anything to lose."""
    # Orbax takes a backslash for a slash, its glob refuses `**`, and TensorStore reserves .__lock.
    for part in ("\\", "**", ".__lock/"):
        if part in f"{folder}/":
            raise UserError(
                f"checkpoints can't be saved in {folder}, since its path has {part.rstrip('/')}; "
                "use another --workdir"
            )


def steps(folder: epath.Path) -> list[int]:
    """The steps whose checkpoints were finished, oldest first."""
    return sorted(int(path.name) for path in _numbered(folder) if _is_finished(path))


def unfinished(folder: epath.Path) -> list[epath.Path]:
    """The checkpoints in a bucket whose save was killed."""
    return [path for path in _numbered(folder) if not _is_finished(path)]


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


def manifests(folder: epath.Path) -> Iterator[tuple[epath.Path, Manifest]]:
    """Each checkpoint with its manifest, newest first. It skips damaged ones in silence."""
    for step in reversed(steps(folder)):
        with contextlib.suppress(DamagedCheckpointError):
            yield folder / str(step), read_manifest(folder / str(step))


def restore(
    path: epath.Path, manifest: Manifest, shapes: Mapping[str, jax.ShapeDtypeStruct]
) -> dict[str, jax.Array]:
    """Reads and checks the arrays, sharded as `shapes` say. Damage raises on every host."""
    check_fit(path, manifest, shapes)
    own = {name: shape for name, shape in shapes.items() if name not in manifest.frozen}
    arrays = _checked_arrays(path, manifest, own)
    if manifest.frozen:
        with as_lost_frozen(path):
            frozen = {name: shapes[name] for name in manifest.frozen}
            arrays |= _checked_arrays(path.parent / FROZEN, manifest, frozen)
    return arrays


def check_fit(path: epath.Path, manifest: Manifest, shapes: Mapping[str, Any]) -> None:
    """Refuses a checkpoint whose arrays aren't those of `shapes`."""
    for name in sorted({*shapes, *manifest.arrays}):
        saved = manifest.arrays.get(name, {})
        wanted = _describe(shapes[name]) if name in shapes else {}
        if (saved.get("dtype"), saved.get("shape")) != (wanted.get("dtype"), wanted.get("shape")):
            raise UserError(
                f"the checkpoint {path} doesn't fit this run: {name} is {saved or 'missing'} there "
                f"and {wanted or 'missing'} here; use a new --workdir"
            )


@contextlib.contextmanager
def as_lost_frozen(path: epath.Path) -> Iterator[None]:
    """Reports damage to the frozen weights of the checkpoint `path`."""
    try:
        yield
    except DamagedCheckpointError as error:  # Older checkpoints share them, so none would help.
        raise UserError(
            f"the frozen weights that {path} was trained with are missing or have changed "
            f"({error}); copy the run's {workdir.CHECKPOINTS}/{FROZEN} to {path.parent / FROZEN}"
        ) from None


def make_readable(path: epath.Path) -> None:
    """Finishes an index that Orbax may have left undone. All hosts call it."""
    with hosts.together(DamagedCheckpointError), as_damage(path):
        if hosts.is_first():
            ocdbt.merge_parts(path / "state")


def _checked_arrays(
    path: epath.Path, manifest: Manifest, shapes: Mapping[str, jax.ShapeDtypeStruct]
) -> dict[str, jax.Array]:
    make_readable(path)
    with hosts.together(DamagedCheckpointError), as_damage(path):
        arrays = _read_arrays(path, shapes)
    found = checksums(arrays)
    # Each host sums its own copy of a replicated array, so only one of them may see the damage.
    with hosts.together(DamagedCheckpointError):
        check_sums(path, found, manifest.arrays)
    return arrays


def check_sums(path: epath.Path, found: Mapping[str, int], described: Mapping[str, Any]) -> None:
    for name, checksum in found.items():
        if checksum != described[name]["checksum"]:
            raise _damaged(path, f"{name} doesn't match its checksum")


def _read_arrays(
    path: epath.Path, shapes: Mapping[str, jax.ShapeDtypeStruct]
) -> dict[str, jax.Array]:
    wanted = {key_of(name): shape for name, shape in shapes.items()}
    placed = ocp.checkpoint_utils.construct_restore_args(wanted)
    target = ocp.args.PyTreeRestore(wanted, restore_args=placed, partial_restore=True)
    # A `Checkpointer` would end in a barrier, which a host that met damage would never reach.
    with contextlib.closing(transfers.reader(shapes)) as reader:
        found = reader.restore(path / "state", args=target)
    return {name: found[key_of(name)] for name in shapes}


@contextlib.contextmanager
def as_damage(path: epath.Path) -> Iterator[None]:
    """Tells broken files from files that are out of reach, when reading arrays fails."""
    try:
        yield
    except (PermissionError, MemoryError, jax.errors.JaxRuntimeError):
        raise
    except Exception as error:  # TensorStore and Orbax raise many kinds for a broken file.
        if (reason := reason_for(error)).startswith(_NO_DAMAGE):
            raise UserError(f"the checkpoint {path} can't be reached ({reason})") from error
        raise _damaged(path, f"its arrays can't be read ({reason})") from error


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


def _damaged(path: epath.Path, damage: str) -> DamagedCheckpointError:
    return DamagedCheckpointError(f"the checkpoint {path} is damaged: {damage}")


def reason_for(error: BaseException) -> str:
    """A short reason for an error: its root cause's first line, or the OS error within that."""
    while error.__cause__:
        error = error.__cause__
    line = str(error).strip().partition("\n")[0]
    if code := re.search(r"(?:os_error_code='|OS error )(\d+)", str(error)):
        return f"{line.partition(':')[0]}: {os.strerror(int(code[1]))}"
    return line[:160]


def key_of(name: str) -> str:
    return name.replace("/", ".")


def _describe(array: Any) -> dict[str, Any]:
    return {"dtype": array.dtype.name, "shape": list(array.shape)}


def _digest(content: Mapping[str, Any]) -> str:
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()
