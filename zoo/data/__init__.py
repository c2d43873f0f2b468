"""Datasets: from a source of text to batches, and the tasks that score a model on them."""

from zoo.data import mixing, tasks
from zoo.data.batches import Batch, Data
from zoo.data.config import DataConfig
from zoo.data.tasks import Task, register
from zoo.data.tasks.text import Text
from zoo.models import ModelConfig

__all__ = ["Batch", "Data", "DataConfig", "Task", "Text", "load", "register"]


def load(
    config: DataConfig, length: int, model: ModelConfig | None = None, *, whole: bool = False
) -> Data:
    """Reads and tokenizes a source or a mix, and splits it into training and held-out examples.

    Args:
      config: the source, the tokenizer and the task.
      length: the tokens in an example.
      model: the model to train, which selects the task unless `config` names one. A GPT by
        default.
      whole: whether to give all of the source as held-out data, to evaluate on it.

    Returns:
      The examples and their tokenizer.

    Examples:
      >>> import pathlib, tempfile
      >>> from zoo import data
      >>> with tempfile.TemporaryDirectory() as folder:
      ...     _ = pathlib.Path(folder, "text.txt").write_text("abcd" * 100)
      ...     dataset = data.load(data.DataConfig(source=folder), length=4)
      >>> batch = next(dataset.train_batches(size=1, seed=0, start=0))
      >>> [dataset.tokenizer.decode(batch[name][0].tolist()) for name in ("inputs", "targets")]
      ['abcd', 'bcda']
    """

    def load_one(config: DataConfig, model: ModelConfig) -> Data:
        return tasks.for_source(config, model).load(config, length, model, whole)

    model = model or ModelConfig()
    if config.weights:
        return mixing.load(config, model, load_one, whole=whole)
    return load_one(config, model)
