"""Config files, and `--config.KEY=VALUE` overrides."""

import dataclasses
import json
import pathlib
import runpy
from collections.abc import Mapping
from typing import Any

from ml_collections import ConfigDict

from policies.errors import unknown
from zoo.config.run import Run
from zoo.errors import UserError
from zoo.runtime.settings import Section, section_type

_PACKAGE = pathlib.Path(__file__).parents[1]
# Inside the package once it is installed, and beside it in a checkout.
_BUNDLED = _PACKAGE / "configs" if (_PACKAGE / "configs").is_dir() else _PACKAGE.parent / "configs"
_BOOLEANS = {"true": True, "1": True, "false": False, "0": False}


def defaults() -> ConfigDict:
    """Every key with its default, for a config file to change."""
    return ConfigDict(Run().to_dict(), type_safe=False)


def bundled() -> list[str]:
    """The names of the configs that come with the zoo."""
    return sorted(path.stem for path in _BUNDLED.glob("*.py"))


def load(name: str) -> ConfigDict:
    """The config in a Python file with `get_config()`, in a `config.json`, or of this name."""
    path = _BUNDLED / f"{name}.py" if name in bundled() else pathlib.Path(name).expanduser()
    if not path.is_file():
        raise UserError(f"no config file {name}; give a path, or one of {', '.join(bundled())}")
    try:
        if path.suffix == ".json":
            return ConfigDict(json.loads(path.read_bytes()), type_safe=False)
        if path.suffix != ".py":
            raise UserError("a config must be a .py or a .json file")
        names = runpy.run_path(str(path))
        if "get_config" not in names:
            raise UserError("it must define get_config()")
        config = names["get_config"]()
        if not isinstance(config, ConfigDict | Mapping):
            raise UserError(f"get_config() must return a ConfigDict, not {config!r}")
        return config if isinstance(config, ConfigDict) else ConfigDict(config)
    except Exception as error:
        kind = "" if isinstance(error, UserError) else f"{type(error).__name__}: "
        raise UserError(f"the config {name} can't be loaded: {kind}{error}") from error


def resolve(name: str, overrides: Mapping[str, str]) -> Run:
    """The run that the config `name` describes, with overrides such as `{"model.width": "64"}`."""
    return override(load(name).to_dict(), overrides)


def override(values: dict[str, Any], overrides: Mapping[str, str]) -> Run:
    """The run that `values` describe, once `overrides` are written into them."""
    for dotted, text in overrides.items():
        *sections, key = dotted.split(".")
        target = values
        value = _parse(dotted, text)
        for section in sections:
            target = target.setdefault(section, {})
        target[key] = value
    return Run.from_dict(values)


def _parse(dotted: str, text: str) -> Any:
    kinds = _keys(Run)
    if dotted not in kinds:
        group = dotted.rpartition(".")[0]
        near = [key for key in kinds if key.rpartition(".")[0] == group] or kinds
        raise UserError(unknown("config key", dotted, near))
    kind = kinds[dotted]
    try:
        if kind is bool:
            return _BOOLEANS[text.lower()]
        if dotted == "variants":
            return json.loads(text)
        return kind(text) if kind in (int, float) else text
    except (KeyError, ValueError):
        return text  # the section refuses it, and says what it takes


def _keys(section: type[Section]) -> dict[str, Any]:
    keys = {}
    for field in dataclasses.fields(section):
        keys[section.prefix + field.name] = field.type
        if inner := section_type(field.type):
            keys.update(_keys(inner))
    return keys
