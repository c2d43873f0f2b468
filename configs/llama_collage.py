"""A small byte-level LLaMA under Collage, on the source of Python's standard library."""

from ml_collections import ConfigDict

from zoo.config import defaults


def get_config() -> ConfigDict:
    config = defaults()
    config.model.update(family="llama", kv_heads=2)
    return config
