"""Programs written for a release keep working. Never rewrite the records here."""

import json
import pathlib

import pytest

from tests.released.interface import interface

RECORDS = sorted(pathlib.Path(__file__).parent.glob("*.json"))


def breaks(old, new, where=""):
    """What `new` has lost or changed, and any new argument that has no default."""
    if not (isinstance(old, dict) and isinstance(new, dict)):
        return [] if old == new else [f"{where}: {old} became {new}"]
    found = [
        f"{where}/{key} is a new, required argument"
        for key, value in new.items()
        if key not in old and str(value).endswith(", required")
    ]
    for key, value in old.items():
        found += breaks(value, new.get(key, "nothing"), f"{where}/{key}")
    return found


@pytest.mark.parametrize("record", RECORDS, ids=lambda path: path.stem)
def test_names_arguments_flags_keys_and_states_stay(record):
    assert breaks(json.loads(record.read_text()), interface()) == []


@pytest.mark.parametrize(
    "new",
    [
        {},
        {"f": {"y": "0, required"}},
        {"f": {"x": "1, 2"}},
        {"f": {"x": "0, 2", "y": "1, required"}},
    ],
)
def test_a_break_would_be_seen(new):
    assert breaks({"f": {"x": "0, 2"}}, new)
