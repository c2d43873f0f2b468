"""Formats that hold a tensor between steps. The `Format` interface is experimental."""

from policies.errors import PolicyError, unknown
from policies.storage import block, low_bits, pair, scaled, stochastic, word
from policies.storage.base import Format, Stored, Words, is_stored
from policies.storage.two_pass import ScaledFormat

__all__ = ["Format", "ScaledFormat", "Stored", "Words", "get", "is_stored", "names", "register"]

_FORMATS = {
    f.name: f for file in (word, pair, stochastic, low_bits, block, scaled) for f in file.FORMATS
}


def names() -> list[str]:
    return list(_FORMATS)


def get(name: str) -> Format:
    if not isinstance(name, str) or name not in _FORMATS:
        raise PolicyError(unknown("storage format", name, _FORMATS))
    return _FORMATS[name]


def register(format: Format) -> None:
    """Lets policies name `format`."""
    if _FORMATS.setdefault(format.name, format) != format:
        raise PolicyError(f"a storage format named {format.name!r} exists; choose another name")
