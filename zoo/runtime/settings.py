"""The base of each section of a run's config: frozen, typed, and checked when it is made."""

import dataclasses
import math
from collections.abc import Iterable, Mapping
from typing import Any, ClassVar, Self

from policies.errors import unknown
from zoo.errors import UserError

_KINDS = {int: "a whole number", float: "a finite number", bool: "true or false", str: "text"}


@dataclasses.dataclass(frozen=True)
class Section:
    prefix: ClassVar[str] = ""  # of this section's keys, as users write them

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            value, kind = getattr(self, field.name), field.type
            if kind is float and type(value) is int:
                object.__setattr__(self, field.name, float(value))
            elif kind in _KINDS and (
                type(value) is not kind or (kind is float and not math.isfinite(value))
            ):
                raise self.error(field.name, f"must be {_KINDS[kind]}")  # type: ignore[index]
        self.check()

    def check(self) -> None:
        """Raises a `UserError` for an invalid value. Each section overrides it."""

    @classmethod
    def from_dict(cls, values: Mapping[str, Any]) -> Self:
        """Makes the section and its subsections from nested dicts. Refuses an unknown key."""
        kinds = {field.name: field.type for field in dataclasses.fields(cls)}
        fields = {}
        for key, value in values.items():
            if key not in kinds:
                keys = [cls.prefix + name for name in kinds]
                raise UserError(unknown("config key", cls.prefix + key, keys))
            section = section_type(kinds[key])
            if section and not isinstance(value, Mapping):
                raise UserError(
                    f"{key} is a section; set one of its keys, as in --config.{key}.KEY"
                )
            fields[key] = section.from_dict(value) if section else value
        return cls(**fields)

    def error(self, key: str, problem: str) -> UserError:
        """An error to raise, which reads "KEY=VALUE problem"."""
        return UserError(f"{self.prefix}{key}={getattr(self, key)!r} {problem}")

    def require_at_least(self, least: float, *keys: str) -> None:
        for key in keys:
            if getattr(self, key) < least:
                raise self.error(key, f"must be at least {least}")

    def require_fraction(self, *keys: str) -> None:
        for key in keys:
            if not 0 <= getattr(self, key) < 1:
                raise self.error(key, "must be at least 0 and less than 1")

    def require_one_of(self, key: str, choices: Iterable[str]) -> None:
        if getattr(self, key) not in choices:
            raise UserError(unknown(self.prefix + key, getattr(self, key), choices))


def section_type(kind: Any) -> type[Section] | None:
    return kind if isinstance(kind, type) and issubclass(kind, Section) else None
