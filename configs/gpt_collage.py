"""A small byte-level GPT under Collage, on the source of Python's standard library."""

from ml_collections import ConfigDict

from zoo.config import defaults


def get_config() -> ConfigDict:
    config = defaults()
    config.policy = "collage_plus"
    return config
