"""From a source of text to batches."""

from zoo.data.batches import Data
from zoo.data.config import DataConfig
from zoo.data.loading import load
from zoo.data.tasks.masked import Batch

__all__ = ["Batch", "Data", "DataConfig", "load"]
