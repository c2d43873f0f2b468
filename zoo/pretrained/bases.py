"""The models that a run relies on, as its checkpoints record them.

Those are the source of its frozen weights, its teacher, and DPO's reference.
"""

import contextlib
import dataclasses
import hashlib
import json
import os

from zoo.checkpoints import locating, store, workdir
from zoo.errors import UserError
from zoo.pretrained import huggingface
from zoo.runtime import hub


@dataclasses.dataclass(frozen=True)
class Base:
    name: str  # means the same from any folder
    fingerprint: str
    model_type: str = ""  # in `transformers`; empty for a run, or if it wasn't recorded
    revision: str = ""  # its commit, if it is on the Hub

    @property
    def fields(self) -> dict[str, str]:
        """Its part of a manifest's `data`."""
        about = {"base_type": self.model_type, "base_revision": self.revision}
        return {"base": self.fingerprint, "base_name": self.name, **about}

    def find(self, elsewhere: str = "") -> str | None:
        """The model that still has these weights, under its name or `elsewhere`.

        In a workdir, any checkpoint may have them.
        """
        if (found := self._models().get(self.fingerprint)) or not elsewhere:
            return found
        return Base(elsewhere, self.fingerprint).find()

    def has_changed(self) -> bool:
        """Whether the model is still there, with other weights."""
        found = self._models()
        return bool(found) and self.fingerprint not in found

    def moved_to(self, name: str) -> "Base":
        """The same base under another name. Refuses a model with other weights."""
        moved = dataclasses.replace(self, name=from_anywhere(name), revision="")
        if not moved.find():
            raise UserError(f"{name} doesn't hold the weights that the run took from {self.name}")
        return moved

    def _models(self) -> dict[str, str]:
        """The models that its name holds now, by their fingerprints; none if it can't be read."""
        hub.pin(name := self.name, self.revision)
        with contextlib.suppress(UserError, OSError):
            if huggingface.is_published(name):
                return {huggingface.Published(name).fingerprint(): name}
            if (folder := locating.folder_of(name)) is None:
                return {_fingerprint(store.read_manifest(workdir.absolute(name))): name}
            return {_fingerprint(each): str(path) for path, each in store.manifests(folder)}
        return {}


def identify(name: str) -> Base:
    """The model called `name`, as it is now. This reads all of a published one."""
    if huggingface.is_published(name):
        published = huggingface.Published(name)
        about = published.model_type, hub.revision(name)
        return Base(from_anywhere(name), published.fingerprint(), *about)
    return Base(from_anywhere(name), _fingerprint(locating.manifest(name)))


def saved(manifest: store.Manifest) -> Base | None:
    if "base" not in (data := manifest.data):
        return None
    name = data.get("base_name", manifest.config["init_from"])
    return Base(name, data["base"], data.get("base_type", ""), data.get("base_revision", ""))


def in_role(manifest: store.Manifest, role: str) -> Base | None:
    """The run's "teacher" or its "reference_model", if it has one."""
    fields = manifest.data.get("provenance", {}).get(role)
    return Base(**fields) if fields else None


def of_run(name: str) -> Base | None:
    """The base of the workdir or checkpoint `name`."""
    return saved(locating.manifest(name))


def from_anywhere(name: str) -> str:
    return str(workdir.absolute(name)) if os.path.isdir(os.path.expanduser(name)) else name


def _fingerprint(manifest: store.Manifest) -> str:
    return hashlib.sha256(json.dumps(manifest.arrays, sort_keys=True).encode()).hexdigest()
