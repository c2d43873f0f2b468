"""Config files, and `--config.KEY=VALUE` overrides."""

import contextvars
import pathlib
import runpy
from collections.abc import Mapping
from typing import Any

from ml_collections import ConfigDict

from zoo.config.run import ALTERNATIVES, Run, implied_serving, migrated
from zoo.errors import UserError
from zoo.runtime import jsons
from zoo.runtime.settings import key_types, unknown_key

_PACKAGE = pathlib.Path(__file__).parents[1]
# Inside the package once it is installed, and beside it in a checkout.
_BUNDLED = _PACKAGE / "configs" if (_PACKAGE / "configs").is_dir() else _PACKAGE.parent / "configs"
_BOOLEANS = {"true": True, "1": True, "false": False, "0": False}
_SERVING = contextvars.ContextVar("serving", default="")  # of the run that is being resolved


def defaults() -> ConfigDict:
    """Makes a config with every key at its default, for a config file to change.

    Under `resolve`, its `serving` is already the run's, so a file can choose other keys by that.

    Returns:
      A new `ConfigDict`, with a nested one for each section.

    Examples:
      >>> from zoo import config
      >>> values = config.defaults()
      >>> values.policy, values.model.width
      ('collage_plus', 128)
    """
    return ConfigDict(Run(serving=_SERVING.get()).to_dict(), type_safe=False)


def bundled() -> list[str]:
    """Lists the configs that come with the zoo.

    Returns:
      Their names, sorted. `load` and `--config` take any of them.

    Examples:
      >>> from zoo import config
      >>> "gpt_collage" in config.bundled()
      True
    """
    return sorted(path.stem for path in _BUNDLED.glob("*.py"))


def load(name: str) -> ConfigDict:
    """Reads a config, without checking its keys.

    Args:
      name: a bundled config's name, the path of a Python file that defines `get_config()`, or the
        path of a JSON file, such as a run's `config.json`. A Python file is executed.

    Returns:
      The config's values, which may be changed.

    Examples:
      >>> from zoo import config
      >>> config.load("llama_collage").model.family
      'llama'
    """
    path = _BUNDLED / f"{name}.py" if name in bundled() else pathlib.Path(name).expanduser()
    if not path.is_file():
        raise UserError(f"no config file {name}; give a path, or one of {', '.join(bundled())}")
    try:
        if path.suffix == ".json":
            values = jsons.loads(path.read_bytes())
            is_saved = path.name == "config.json" and (path.parent / "checkpoints").is_dir()
            return ConfigDict(migrated(values) if is_saved else values, type_safe=False)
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
    """Reads a config, applies overrides and checks the result, as `--config` does.

    Args:
      name: a config's name or path, as for `load`.
      overrides: new values as text, by dotted key, as in `--config.KEY=VALUE`.

    Returns:
      The checked run.

    Examples:
      >>> from zoo import config
      >>> config.resolve("gpt_collage", {"model.width": "64"}).model.width
      64
    """
    run = override(load(name).to_dict(), overrides)
    if not run.serving:
        return run
    # The config is read again, now that its format is known. So the defaults for that format come
    # first, and whatever a later line or a flag sets still wins.
    context = contextvars.copy_context()
    context.run(_SERVING.set, run.serving)
    return override(context.run(load, name).to_dict(), overrides)


def override(values: dict[str, Any], overrides: Mapping[str, str]) -> Run:
    """Applies overrides to a config's values, and checks the result.

    Args:
      values: nested dicts of config keys, which are changed in place. A missing key gets its
        default.
      overrides: new values as text, by dotted key. Each is parsed as its key's type. `steps`
        takes the place of the `epochs` in `values`, and `optimizer.warmup_steps` that of
        `optimizer.warmup_fraction`.

    Returns:
      The checked run.

    Examples:
      >>> from zoo import config
      >>> run = config.override({"steps": 10}, {"optimizer.learning_rate": "1e-3"})
      >>> run.steps, run.optimizer.learning_rate
      (10, 0.001)
    """
    cleared = {other: "0" for key, other in ALTERNATIVES.items() if key in overrides}
    for dotted, text in {**cleared, **implied_serving(overrides), **overrides}.items():
        *sections, key = dotted.split(".")
        target = values
        value = _parse(dotted, text)
        for section in sections:
            target = target.setdefault(section, {})
        target[key] = value
    return Run.from_dict(values)


def _parse(dotted: str, text: str) -> Any:
    kinds = key_types(Run)
    if dotted not in kinds:
        raise unknown_key(dotted, kinds)
    if dotted == "variants":
        try:
            return jsons.loads(text)
        except ValueError as error:
            raise UserError(
                f"variants isn't JSON ({error}); it must map each name to the keys that it changes"
            ) from None
    kind = kinds[dotted]
    try:
        if kind is bool:
            return _BOOLEANS[text.lower()]
        return kind(text) if kind in (int, float) else text
    except (KeyError, ValueError):
        return text  # the section refuses it, and says what it takes
