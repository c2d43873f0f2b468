"""The published model that a model descends from, through any runs and exports, and its licence."""

import contextlib
import dataclasses
import pathlib
import re
from collections.abc import Iterable
from typing import Any

from etils import epath
from huggingface_hub import constants, metadata_load

from zoo.checkpoints import locating, workdir
from zoo.errors import UserError
from zoo.pretrained import bases, huggingface
from zoo.runtime import hub

FILE = "credit.json"  # in a workdir
CARD = constants.REPOCARD_NAME
TAG = "precision-zoo"  # It marks our own cards, whose `base_model` is known to be the right one.
REVISION = "base_model_revision"
_LICENCE_KEYS = ("license", "license_name", "license_link")
# A looser pattern would copy files such as `license_key.txt` from a user's folder.
_LICENCE_FILE = re.compile(
    r"(model[_-])?(licen[cs]e|copying|notice|use_policy)([_-](model|weights|code|apache|mit))?"
    r"(\.(txt|md|rst|pdf))?",
    re.IGNORECASE,
)
_USUAL_FILES = ("LICENSE", "LICENSE.txt", "LICENSE.md", "NOTICE")
_UNREACHED = (
    "the Hugging Face Hub didn't give the files of {}; copy its licence yourself, or check the "
    "network and HF_TOKEN and export again"
)


@dataclasses.dataclass(frozen=True)
class Credit:
    """What an export says and carries of the model that it descends from.

    Attributes:
      base: its name on the Hub. It is empty for a local folder, whose path is private.
      revision: its commit.
      licence: the keys of its card that state its licence.
      files: the content of its licence files, by name.
      is_tuned: whether the weights have been trained since.
      is_unread: whether its licence is yet to be read from the Hub.
      problem: why the licence couldn't be read, if it couldn't.
    """

    base: str = ""
    revision: str = ""
    licence: dict[str, Any] = dataclasses.field(default_factory=dict)
    files: dict[str, bytes] = dataclasses.field(default_factory=dict)
    is_tuned: bool = False
    is_unread: bool = False
    problem: str = ""


def find(name: str, *, is_tuned: bool = False) -> Credit:
    """The credit for the model called `name`. With `is_tuned`, for one that was trained from it."""
    credit = _traced(name)
    if credit.is_unread:
        with hub.own_commits():  # A teacher may be the same model at another commit.
            hub.pin(credit.base, credit.revision)
            credit = _with_licence(credit, credit.base)
    return dataclasses.replace(credit, is_tuned=is_tuned or credit.is_tuned)


def keep(init_from: str, root: epath.Path) -> None:
    """Keeps the credit of `init_from` in a new workdir, so that an export needs no other source."""
    credit = find(init_from)
    if credit.base or credit.licence or credit.files:
        files = {name: content.decode("latin-1") for name, content in credit.files.items()}
        workdir.write_json(root / FILE, {**dataclasses.asdict(credit), "files": files})
    else:
        (root / FILE).unlink(missing_ok=True)


def _traced(name: str) -> Credit:
    """The credit, as far as local files tell it."""
    found, seen = Credit(), set()
    try:
        while name and name not in seen:  # A run that has resumed may name itself as `init_from`.
            seen.add(name)
            if huggingface.is_published(name):
                if revision := hub.revision(name):
                    # A run that has recorded no commit may have begun from an earlier one.
                    revision = "" if found.is_tuned else revision
                    return dataclasses.replace(found, base=name, revision=revision, is_unread=True)
                return _with_licence(found, name)
            found = Credit(is_tuned=True)
            if (path := locating.locate(name).parent.parent / FILE).exists():
                return _kept(path)
            name, commit = _start_of(name)
            if commit:
                return dataclasses.replace(found, base=name, revision=commit, is_unread=True)
    except (UserError, OSError) as error:
        return dataclasses.replace(found, problem=str(error))
    return found


def _kept(path: epath.Path) -> Credit:
    kept = hub.read_json(path)
    try:
        named = filter(_LICENCE_FILE.fullmatch, kept["files"])
        files = {name: kept["files"][name].encode("latin-1") for name in named}
        return Credit(**{**kept, "files": files, "is_tuned": True})
    except (KeyError, TypeError, AttributeError, ValueError):
        raise UserError(f"{path} is damaged; delete it") from None


def _start_of(run: str) -> tuple[str, str]:
    """The model that a run began from, and the commit that it recorded. Either may be empty."""
    manifest = locating.manifest(run)
    base = bases.saved(manifest)
    name = base.name if base else str(manifest.config.get("init_from", ""))
    commits = manifest.data.get("provenance", {}).get("revisions")
    commit = (base.revision if base else "") or (commits or {}).get(name, "")
    if commits is not None and not commit and hub.is_hub_name(name):
        # It is a relative path, such as `runs/first`, which only looks like a name on the Hub.
        raise UserError(f"{run} began from {name}, which is gone")
    return name, commit


def _with_licence(credit: Credit, name: str) -> Credit:
    card, files, problem = dict(credit.licence), dict(credit.files), ""
    try:
        card = _front_matter(hub.find_at_once(name, CARD))
        for file in sorted(filter(_LICENCE_FILE.fullmatch, _file_names(name))):
            if path := hub.find_at_once(name, file):
                files[file] = path.read_bytes()
    except (UserError, OSError) as error:
        problem = _UNREACHED.format(name) if credit.is_unread else str(error)
    licence = {key: text for key in _LICENCE_KEYS if (text := _as_text(card.get(key)))}
    link = str(licence.get("license_link"))
    if link not in files and not link.startswith(("https://", "http://")):
        licence.pop("license_link", None)
    is_unread = credit.is_unread and bool(problem)
    credit = dataclasses.replace(
        credit, licence=licence, files=files, is_unread=is_unread, problem=problem
    )
    if credit.base or not (isinstance(card.get("tags"), list) and TAG in card["tags"]):
        return credit
    base, revision = (str(card.get(key, "")) for key in ("base_model", REVISION))
    return dataclasses.replace(
        credit,
        base=base if re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", base, re.ASCII) else "",
        revision=revision if re.fullmatch("[0-9a-f]{40}", revision) else "",
        is_tuned=credit.is_tuned or card.get("base_model_relation") == "finetune",
    )


def _file_names(name: str) -> Iterable[str]:
    if not hub.revision(name):
        return [path.name for path in pathlib.Path(name).expanduser().iterdir()]
    with contextlib.suppress(UserError):  # A mirror may serve no list, and a cache may hold none.
        return hub.listing(name)
    return _USUAL_FILES


def _front_matter(card: pathlib.Path | None) -> dict[str, Any]:
    with contextlib.suppress(Exception):  # A README may be anything, and YAML has its own errors.
        return (metadata_load(card) if card else None) or {}
    return {}


def _as_text(value: Any) -> str | list[str]:
    """A card's value as one line, or as a list of those. Anything else is empty."""
    if isinstance(value, list):
        return [" ".join(each.split()) for each in value if isinstance(each, str)]
    return " ".join(value.split()) if isinstance(value, str) else ""
