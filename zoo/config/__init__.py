"""A run's config: its keys, config files, and `--config.KEY=VALUE` overrides."""

from zoo.config.files import bundled, defaults, load, override, resolve

__all__ = ["bundled", "defaults", "load", "override", "resolve"]
