"""The files of a model, a tokenizer or a data set, in a local folder or on the Hugging Face Hub.

Within one command, all files of one name come from one commit. A data set's name starts with `hf:`.
"""

import contextlib
import functools
import pathlib
import re
from collections.abc import Iterator
from typing import Any

import huggingface_hub
from etils import epath
from huggingface_hub import errors, utils

from zoo.errors import UserError
from zoo.runtime import jsons

DATA_SET = "hf:"

_commits: dict[str, str] = {}  # by name


def is_hub_name(name: str) -> bool:
    """Whether `name` looks like `owner/model`. A mistyped `runs/x` doesn't, if `runs` exists."""
    shaped = re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", name, re.ASCII)
    return bool(shaped) and not pathlib.Path(name.partition("/")[0]).exists()


def revision(name: str) -> str:
    """The commit that the files of `name` come from; empty if `name` isn't on the Hub.

    Unless `pin` has chosen one, it is the newest at the first call, or offline the cached one.
    """
    if not _is_remote(name):
        return ""
    if name not in _commits:
        with _asking(name, "its files"):
            _commits[name] = _newest_commit(name)
    return _commits[name]


def pin(name: str, revision: str) -> None:
    """Takes all later files of `name` from a commit that `revision` gave. Empty means any."""
    if revision:
        _commits[name] = revision


@contextlib.contextmanager
def own_commits() -> Iterator[None]:
    """The block chooses its commits afresh, as a new process would, and they end with it."""
    global _commits
    outer, _commits = _commits, {}
    try:
        yield
    finally:
        _commits = outer


def find(name: str, file: str) -> pathlib.Path | None:
    """The local path of `file` in the folder or Hub repository `name`; None if it has none."""
    if _is_remote(name):
        return _download(name, revision(name), file)
    folder = pathlib.Path(name).expanduser()
    if not folder.is_dir():
        raise UserError(f"{name} is no folder; give one, or a Hugging Face name")
    return folder / file if (folder / file).is_file() else None


def find_at_once(name: str, file: str) -> pathlib.Path | None:
    """As `find`, for a file that isn't worth a wait. It raises if the Hub fails even once.

    Offline, it raises for a file that the cache knows nothing of.
    """
    if not _is_remote(name):
        return find(name, file)
    where = {**_repository(name), "filename": file, "revision": revision(name)}
    if (cached := huggingface_hub.try_to_load_from_cache(**where)) is not None:
        return pathlib.Path(cached) if isinstance(cached, str) else None
    with _asking(name, f"its {file}"):
        try:
            # A download tries again for minutes, whereas this request is made once.
            with contextlib.suppress(errors.RemoteEntryNotFoundError):
                huggingface_hub.get_hf_file_metadata(huggingface_hub.hf_hub_url(**where))
            return pathlib.Path(huggingface_hub.hf_hub_download(**where))
        except (errors.EntryNotFoundError, errors.HfHubHTTPError) as error:
            if _status(error) != 404:
                raise
    return None


def require(name: str, file: str) -> pathlib.Path:
    if path := find(name, file):
        return path
    if _is_remote(name):
        raise UserError(
            f"{name} is no folder, and its {file} is neither cached nor to be had from the "
            "Hugging Face Hub; check the name and the network"
        )
    raise UserError(f"{name} has no {file}; give the whole folder")


def listing(name: str) -> frozenset[str]:
    """The path of each file in the Hub repository `name`."""
    commit = revision(name)
    with _asking(name, "the list of its files"):
        return _listing(name, commit)


def read_json(path: pathlib.Path | epath.Path) -> dict[str, Any]:
    try:
        content = jsons.loads(path.read_bytes())
    except ValueError as error:
        raise UserError(f"{path} isn't JSON ({error}); mend it, or fetch it again") from None
    if not isinstance(content, dict):
        raise UserError(f"{path} must hold a JSON object; mend it, or fetch it again")
    return content


def optional_json(name: str, file: str) -> dict[str, Any]:
    """The content of a JSON file that `name` may lack; empty if it does."""
    return read_json(found) if (found := find(name, file)) else {}


def _is_remote(name: str) -> bool:
    return name.startswith(DATA_SET) or is_hub_name(name)


def _repository(name: str) -> dict[str, Any]:
    kind = "dataset" if name.startswith(DATA_SET) else "model"
    return {"repo_id": name.removeprefix(DATA_SET), "repo_type": kind}


def _newest_commit(name: str) -> str:
    if not name.startswith(DATA_SET):
        # We try a download first: under a rate limit it falls back on the cache, whereas
        # `resolve_revision` fails. The cache keeps each file in a folder named for its commit.
        with contextlib.suppress(errors.EntryNotFoundError):
            return pathlib.Path(huggingface_hub.hf_hub_download(name, "config.json")).parent.name
    return str(huggingface_hub.HfApi().resolve_revision(**_repository(name)).resolved)


@functools.cache
def _listing(name: str, commit: str) -> frozenset[str]:
    where = {**_repository(name), "revision": commit}
    try:
        found = huggingface_hub.get_cached_repo_tree(**where)
    except errors.CachedRepoTreeNotFoundError:
        # Taking a snapshot, even of one file, is what stores the list for use offline.
        with utils.disable_progress_bars():
            huggingface_hub.snapshot_download(**where, allow_patterns=["README.md", "config.json"])
        found = huggingface_hub.get_cached_repo_tree(**where)
    return frozenset(file.path for file in found)


@functools.cache
def _download(name: str, commit: str, file: str) -> pathlib.Path | None:
    """The file's path in the cache, or None if it is known to be absent. An outage raises."""
    where = {**_repository(name), "filename": file, "revision": commit}
    try:
        is_listed = file in listing(name)
    except UserError:  # A mirror may serve no list, and a cache may hold none.
        is_listed = False
        cached = huggingface_hub.try_to_load_from_cache(**where)
        # That is a path, or a marker that the Hub once lacked the file, or None if it is unknown.
        if not isinstance(cached, str) and (cached or huggingface_hub.is_offline_mode()):
            return None
    else:
        if not is_listed:
            return None
    with _asking(name, f"its {file}"):
        try:
            return pathlib.Path(huggingface_hub.hf_hub_download(**where))
        except errors.EntryNotFoundError as error:
            if is_listed or _status(error) != 404:
                raise
    return None


def _status(error: BaseException) -> int | None:
    """The HTTP status behind an error, if the Hub answered at all."""
    for each in (error, error.__cause__):
        if isinstance(each, errors.HfHubHTTPError):
            return int(each.response.status_code)
    return None


@contextlib.contextmanager
def _asking(name: str, what: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # The HTTP client raises many kinds.
        cause, status = error.__cause__ or error, _status(error)
        first_line = str(cause).strip().partition("\n")[0][:120]
        reason = f"HTTP {status}" if status else f"{type(cause).__name__}: {first_line}"
        if status and (status == 429 or status >= 500):
            remedy = "try again later"
        elif status:
            remedy = "check the name and HF_TOKEN"
        else:
            remedy = "check the network, or set HF_HUB_OFFLINE=1 if all its files are cached"
        raise UserError(
            f"{name} is no folder, and the Hugging Face Hub didn't give {what} ({reason}); {remedy}"
        ) from error
