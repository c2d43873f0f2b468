"""Datasets: from a source of text to batches, and the tasks that score a model on them."""

from typing import TYPE_CHECKING, Any

from zoo.data.batches import Batch, Data
from zoo.data.config import DataConfig

if TYPE_CHECKING:
    from zoo.tasks import Preference, Task, Text, load, register

__all__ = ["Batch", "Data", "DataConfig", "Preference", "Task", "Text", "load", "register"]


def __getattr__(name: str) -> Any:
    """Gives the tasks' public names. They are imported on first use, since tasks import data."""
    if name not in __all__:
        raise AttributeError(f"module 'zoo.data' has no attribute {name!r}")
    from zoo import tasks  # noqa: PLC0415

    return getattr(tasks, name)
