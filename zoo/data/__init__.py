"""From a source of text to batches."""

from zoo.data.batches import Batch, Data, load
from zoo.data.config import DataConfig

__all__ = ["Batch", "Data", "DataConfig", "load"]
