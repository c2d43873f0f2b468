"""Tunes a chat model on preferences, by DPO. Give it your pairs of answers as data.source."""

from zoo.config import ConfigDict, load


def get_config() -> ConfigDict:
    config = load("finetune_chat")
    config.data.task = "preference"
    config.optimizer.learning_rate = 1e-6
    return config
