"""Formats that hold a tensor between steps. The `Format` interface is experimental."""

from policies.errors import PolicyError
from policies.registry import Registry
from policies.storage.base import Format, Stored, Words, is_stored
from policies.storage.two_pass import ScaledFormat

__all__ = ["Format", "ScaledFormat", "Stored", "Words", "get", "is_stored", "names", "register"]

_FORMATS = Registry[Format]("storage format", PolicyError)
get, register, names = _FORMATS.find, _FORMATS.register, _FORMATS.names
_FORMATS.register_package(__name__, "FORMATS")
