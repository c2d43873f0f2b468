"""The files of a model or tokenizer, in a local folder or on the Hugging Face Hub."""

import functools
import pathlib
import re
from typing import Any

from etils import epath

from zoo.errors import UserError
from zoo.runtime import jsons


def is_hub_name(name: str) -> bool:
    """Whether `name` looks like `owner/model`. A mistyped `runs/x` doesn't, if `runs` exists."""
    shaped = re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", name, re.ASCII)
    return bool(shaped) and not pathlib.Path(name.partition("/")[0]).exists()


def find(name: str, file: str) -> pathlib.Path | None:
    """The local path of `file` in the folder or Hub repository `name`; None if it has none."""
    folder = pathlib.Path(name).expanduser()
    if folder.is_dir():
        return folder / file if (folder / file).is_file() else None
    if not is_hub_name(name):
        raise UserError(f"{name} is no folder; give one, or a Hugging Face name")
    return _download(name, file)


@functools.cache
def _download(name: str, file: str) -> pathlib.Path | None:
    import huggingface_hub  # noqa: PLC0415 (most runs never need it)

    try:
        return pathlib.Path(huggingface_hub.hf_hub_download(name, file))
    except huggingface_hub.errors.EntryNotFoundError:  # also when offline and not in the cache
        return None
    except Exception as error:  # the HTTP client raises many kinds
        reason = f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0][:120]}"
        raise UserError(
            f"{name} is no folder, and the Hugging Face Hub didn't give its {file} ({reason}); "
            "check the name, the network and HF_TOKEN"
        ) from error


def require(name: str, file: str) -> pathlib.Path:
    if path := find(name, file):
        return path
    if is_hub_name(name):
        raise UserError(
            f"{name} is no folder, and its {file} is neither cached nor to be had from the "
            "Hugging Face Hub; check the name and the network"
        )
    raise UserError(f"{name} has no {file}; give the whole folder")


def read_json(path: pathlib.Path | epath.Path) -> dict[str, Any]:
    try:
        content = jsons.loads(path.read_bytes())
    except ValueError as error:
        raise UserError(f"{path} isn't JSON ({error}); mend it, or fetch it again") from None
    if not isinstance(content, dict):
        raise UserError(f"{path} must hold a JSON object; mend it, or fetch it again")
    return content
