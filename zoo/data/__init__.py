"""From a source of text to batches."""

from zoo.data import tasks
from zoo.data.batches import Batch, Data
from zoo.data.config import DataConfig
from zoo.data.tasks import Task, register
from zoo.data.tasks.text import Text
from zoo.models import ModelConfig

__all__ = ["Batch", "Data", "DataConfig", "Task", "Text", "load", "register"]


def load(
    config: DataConfig, length: int, model: ModelConfig | None = None, *, whole: bool = False
) -> Data:
    """The examples that `model` learns from; a GPT's by default."""
    model = model or ModelConfig()
    return tasks.of(config, model).load(config, length, model, whole)
