"""A table of entries by name, for storage formats, recipes, and the zoo's families and tasks."""

import importlib
import pkgutil
from typing import Any, Generic, TypeVar

from policies.errors import unknown

Entry = TypeVar("Entry", bound=Any)


class Registry(dict[str, Entry], Generic[Entry]):
    """Entries by their `name`. A bad name raises `error`, which calls an entry a `what`."""

    def __init__(self, what: str, error: type[Exception]) -> None:
        self._what, self._error = what, error

    def names(self) -> list[str]:
        """The names of all entries."""
        return list(self)

    def find(self, name: str) -> Entry:
        """The entry called `name`."""
        if not isinstance(name, str) or name not in self:
            raise self._error(unknown(self._what, name, self))
        return self[name]

    def register(self, entry: Entry) -> Entry:
        """Adds `entry`, and gives it back so that this can decorate a class."""
        if self.setdefault(entry.name, entry) != entry:
            raise self._error(f"a {self._what} named {entry.name!r} exists; choose another name")
        return entry

    def register_package(self, package: str, attribute: str) -> None:
        """Registers the entries that each module of `package` lists in its variable `attribute`."""
        for found in pkgutil.iter_modules(importlib.import_module(package).__path__):
            for entry in getattr(importlib.import_module(f"{package}.{found.name}"), attribute, ()):
                self.register(entry)
