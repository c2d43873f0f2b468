"""The model that a run's frozen weights came from, as its checkpoints record it."""

import contextlib
import dataclasses
import hashlib
import json
import os

from zoo.checkpoints import store, workdir
from zoo.errors import UserError
from zoo.pretrained import huggingface, origins


@dataclasses.dataclass(frozen=True)
class Base:
    name: str  # means the same from any folder
    fingerprint: str

    @property
    def fields(self) -> dict[str, str]:
        """Its part of a manifest's `data`."""
        return {"base": self.fingerprint, "base_name": self.name}

    def has_changed(self) -> bool:
        """Whether the model is still there, with other weights."""
        with contextlib.suppress(UserError):
            return _fingerprint(self.name) != self.fingerprint
        return False


def of(name: str) -> Base:
    """The model called `name`, as it is now. This reads all of a published one."""
    is_local = os.path.isdir(os.path.expanduser(name))
    return Base(str(workdir.absolute(name)) if is_local else name, _fingerprint(name))


def saved(manifest: store.Manifest) -> Base | None:
    if "base" not in manifest.data:
        return None
    return Base(manifest.data.get("base_name", manifest.config["init_from"]), manifest.data["base"])


def of_run(name: str) -> Base | None:
    """The base of the workdir or checkpoint `name`."""
    return saved(store.read_manifest(origins.locate(name)))


def _fingerprint(name: str) -> str:
    if huggingface.is_published(name):
        return huggingface.Published(name).fingerprint()
    arrays = store.read_manifest(origins.locate(name)).arrays
    return hashlib.sha256(json.dumps(arrays, sort_keys=True).encode()).hexdigest()
