"""A run's config: its keys, config files, and `--config.KEY=VALUE` overrides."""

from zoo.config.files import bundled, defaults, load, override, resolve
from zoo.config.run import Run

__all__ = ["Run", "bundled", "defaults", "load", "override", "resolve"]
