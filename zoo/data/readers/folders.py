"""Which files of a data set's folder are its data, as in a download from Hugging Face."""

import os
import pathlib
import re

from zoo.data.config import DataConfig
from zoo.data.readers import files, formats, parquet
from zoo.data.readers.records import Tally
from zoo.errors import UserError

_PAPERWORK = re.compile(
    r"(readme|licen[cs]e|citation)(\.(md|txt|rst|cff))?|dataset_(infos?|dict)\.json"
    r"|_success|_(common_)?metadata",
    re.IGNORECASE,
)
_SPLIT = re.compile(r"(train|test|validation|valid|val|dev|unsupervised)(_[a-z]+)*(?![a-z])")


def data_files(config: DataConfig, tally: Tally) -> list[pathlib.Path]:
    """The files of `data.source`. One that it names, or that a glob matches, is always read."""
    paths, root = files.find(config.source), os.path.expanduser(config.source)
    if config.legacy or not os.path.isdir(root):
        return paths
    kept = [path for path in paths if not _PAPERWORK.fullmatch(path.name)]
    if not any(map(formats.has_rows, kept)):  # among plain texts, a README is one more
        return paths
    splits = {path: _split(path.relative_to(root)) for path in kept}
    # JSON and tables are all read, since a folder of them has always meant every file.
    unsplit = [path for path in kept if files.suffix(path) not in parquet.SUFFIXES]
    tests = [path for path in unsplit if splits[path][:5] not in ("", "train")]
    if tests and any(splits[path] == "train" for path in unsplit) and not config.held_out_source:
        tally.remark(
            f"{tests[0]} is read too, though it is named for another split; to hold it out, "
            "name it in data.held_out_source"
        )
    splits |= dict.fromkeys(unsplit, "")
    named = set(splits.values()) - {""}
    wanted = {name for name in named if f"{name}_".startswith(f"{config.split}_")}
    if wanted:
        kept = [path for path in kept if splits[path] in ("", *wanted)]
    elif len(named) > 1 or (named and config.split != DataConfig.split):
        raise UserError(
            f"{config.source} has no split {config.split!r}; set data.split to one of "
            f"{', '.join(sorted(named))}"
        )
    if others := sorted(str(path.relative_to(root)) for path in set(paths) - set(kept)):
        more = f" and {len(others) - 3:,} more" * (len(others) > 3)
        tally.remark(f"Left out of {config.source}: {', '.join(others[:3])}{more}")
    return kept


def _split(path: pathlib.Path) -> str:
    """The split that a file or its folder is named for, if any."""
    return next((found[0] for name in path.parts[::-1] if (found := _SPLIT.match(name))), "")
