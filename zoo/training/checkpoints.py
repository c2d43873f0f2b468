"""Checkpoints: Orbax for the arrays, and a manifest that says what they must be.

Orbax reads a flipped bit back as a wrong value, and casts to whatever dtype it is asked for,
both in silence. The manifest's dtypes and checksums are what catch those.
"""

import dataclasses
import hashlib
import json
from collections.abc import Mapping
from typing import Any

import jax
import orbax.checkpoint as ocp
from etils import epath

from zoo.errors import UserError
from zoo.settings import Section
from zoo.training.checksums import checksums

FORMAT_VERSION = 1


@dataclasses.dataclass(frozen=True)
class CheckpointConfig(Section):
    prefix = "checkpoint."

    every: int = 125  # 0: only the last step
    keep: int = 3  # 0: all

    def check(self) -> None:
        self.require_at_least(0, "every", "keep")


class DamagedCheckpointError(UserError):
    def __init__(self, path: epath.Path, damage: str) -> None:
        super().__init__(f"the checkpoint {path} is damaged: {damage}")


@dataclasses.dataclass(frozen=True)
class Manifest:
    """What a checkpoint holds besides its arrays."""

    step: int
    policy: dict[str, Any]
    config: dict[str, Any]
    data: dict[str, Any]  # the training data's fingerprint, and how many examples were used
    arrays: dict[str, dict[str, Any]]  # each one's dtype, shape and checksum


def steps(folder: epath.Path) -> list[int]:
    """The steps whose checkpoints were finished, oldest first."""
    found = folder.iterdir() if folder.is_dir() else ()
    numbered = (path for path in found if path.name.isdecimal() and path.is_dir())
    return sorted(int(path.name) for path in numbered if ocp.utils.is_checkpoint_finalized(path))


def read_manifest(path: epath.Path) -> Manifest:
    try:
        fields = json.loads((path / "manifest" / "metadata").read_bytes())
        whole = fields.pop("sha256") == _digest(fields)
    except (FileNotFoundError, ValueError, KeyError, AttributeError, TypeError):
        raise DamagedCheckpointError(path, "its manifest can't be read") from None
    if not whole:
        raise DamagedCheckpointError(path, "its manifest doesn't match its checksum")
    if (version := fields.pop("format_version")) > FORMAT_VERSION:
        raise UserError(
            f"the checkpoint {path} has format version {version}, and this release reads up to "
            f"{FORMAT_VERSION}; upgrade precision-zoo"
        )
    return Manifest(**fields)


def restore(
    path: epath.Path, manifest: Manifest, shapes: Mapping[str, jax.ShapeDtypeStruct]
) -> dict[str, jax.Array]:
    """The checkpoint's arrays, placed as `shapes` say, and checked."""
    for name in sorted({*shapes, *manifest.arrays}):
        saved = manifest.arrays.get(name, {})
        wanted = _describe(shapes[name]) if name in shapes else {}
        if (saved.get("dtype"), saved.get("shape")) != (wanted.get("dtype"), wanted.get("shape")):
            raise UserError(
                f"the checkpoint {path} doesn't fit this run: {name} is {saved or 'missing'} there "
                f"and {wanted or 'missing'} here; use a new --workdir"
            )
    try:
        target = ocp.args.StandardRestore({_key(name): shape for name, shape in shapes.items()})
        with ocp.Checkpointer(ocp.StandardCheckpointHandler()) as reader:
            found = reader.restore(path / "state", args=target)
        arrays = {name: found[_key(name)] for name in shapes}
    except (PermissionError, MemoryError, jax.errors.JaxRuntimeError):
        raise
    except Exception as error:  # TensorStore and Orbax raise many kinds for a broken file
        reason = str(error).strip().partition("\n")[0][:160]
        raise DamagedCheckpointError(path, f"its arrays can't be read ({reason})") from error
    for name, checksum in checksums(arrays).items():
        if checksum != manifest.arrays[name]["checksum"]:
            raise DamagedCheckpointError(path, f"{name} doesn't match its checksum")
    return arrays


class Writer:
    """Saves in the background. A checkpoint gets its name only once it is whole."""

    def __init__(self, folder: epath.Path, keep: int) -> None:
        self._folder, self._keep = folder, keep
        self._orbax = ocp.AsyncCheckpointer(ocp.CompositeCheckpointHandler())

    def save(self, arrays: Mapping[str, jax.Array], **fields: Any) -> None:
        """Takes the `Manifest`'s other fields. Returns once `arrays` may be donated."""
        self._finish()
        described = {
            name: {**_describe(arrays[name]), "checksum": checksum}
            for name, checksum in checksums(arrays).items()
        }
        manifest = Manifest(arrays=described, **fields)
        content = {"format_version": FORMAT_VERSION, **dataclasses.asdict(manifest)}
        self._orbax.save(
            self._folder / str(manifest.step),
            args=ocp.args.Composite(
                state=ocp.args.StandardSave({_key(name): array for name, array in arrays.items()}),
                manifest=ocp.args.JsonSave({**content, "sha256": _digest(content)}),
            ),
        )

    def close(self) -> None:
        try:
            self._finish()
        finally:
            self._orbax.close()

    def _finish(self) -> None:
        self._orbax.wait_until_finished()
        if self._keep:
            for step in steps(self._folder)[: -self._keep]:
                # Renamed first, so that a kill can't leave half a checkpoint under a step's name.
                (self._folder / str(step)).rename(self._folder / f"{step}.expired")
        for pattern in ("*.expired", "*.orbax-checkpoint-tmp*"):  # the latter from a killed save
            for path in self._folder.glob(pattern):
                path.rmtree()


def set_aside(path: epath.Path) -> None:
    """Renames a damaged checkpoint, so that its step can be saved again and nothing is deleted."""
    taken = len(list(path.parent.glob(f"{path.name}.damaged*")))
    path.rename(path.parent / f"{path.name}.damaged{taken or ''}")


def _key(name: str) -> str:
    return name.replace("/", ".")


def _describe(array: Any) -> dict[str, Any]:
    return {"dtype": array.dtype.name, "shape": list(array.shape)}


def _digest(content: Mapping[str, Any]) -> str:
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()
