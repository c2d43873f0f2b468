"""Which checkpoint a name stands for."""

from etils import epath

from zoo.checkpoints import best, store, workdir
from zoo.errors import UserError


def locate(name: str) -> epath.Path:
    """The checkpoint `name`. For a workdir, the best if its run keeps that, or else the newest."""
    if (folder := folder_of(name)) is None:
        return workdir.absolute(name)
    step = best.chosen(folder)
    return folder / str(store.steps(folder)[-1] if step is None else step)


def manifest(name: str) -> store.Manifest:
    """The manifest of the checkpoint that `name` stands for."""
    return store.read_manifest(locate(name))


def folder_of(name: str) -> epath.Path | None:
    """The folder with the checkpoints of the workdir `name`; None if `name` is one checkpoint."""
    path = workdir.absolute(name)
    if (path / "manifest").is_dir():
        return None
    for folder in (path / workdir.CHECKPOINTS, path):
        if store.steps(folder):
            return folder
    raise UserError(f"{name} holds no checkpoint; give a run's workdir, or one of its checkpoints")
