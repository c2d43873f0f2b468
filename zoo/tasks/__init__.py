"""The training tasks. A file here is registered automatically, through its list `TASKS`."""

from policies.extend import Registry
from zoo.data import lengths, mixing
from zoo.data.batches import Data
from zoo.data.config import DataConfig
from zoo.errors import UserError
from zoo.models import ModelConfig
from zoo.tasks import chat
from zoo.tasks.base import Task
from zoo.tasks.preference import Preference as Preference
from zoo.tasks.text import Text

_TASKS = Registry[Task]("data.task", UserError)
_TASKS.register_package(__name__, "TASKS")


def register(task: Task) -> None:
    """Adds a task, so that `data.task=NAME` selects it.

    Args:
      task: an instance of a `Task`. No other may have its name.

    Examples:
      >>> from zoo import data
      >>> class Backwards(data.Text):
      ...     name = "backwards"
      ...
      ...     def loss(self, model, batch, key=None):
      ...         flipped = {name: array[:, ::-1] for name, array in batch.items()}
      ...         flipped["inputs"], flipped["targets"] = flipped["targets"], flipped["inputs"]
      ...         return super().loss(model, flipped, key)
      >>> data.register(Backwards())  # doctest: +SKIP
    """
    _TASKS.register(task)


def task_for(config: DataConfig, model: ModelConfig) -> Task:
    """The task that `data.task` names, or else the default that suits the data and the model."""
    if config.task:
        if not (task := _TASKS.find(config.task)).suits(config, model):
            raise config.error("task", f"doesn't suit this data and {model.family}; leave it out")
        return task
    # Chat is asked first, since `Text` suits every decoder.
    return next(t for t in (chat.CHAT, *_TASKS.values()) if t.is_default and t.suits(config, model))


def for_source(config: DataConfig, model: ModelConfig) -> Task:
    """As `task_for`, but it looks at the source, so that conversations need no `data.task`."""
    task = task_for(config, model)
    is_open = not config.task and task.name == "text"
    return chat.CHAT if is_open and chat.holds_conversations(config) else task


def has_chat(config: DataConfig, model: ModelConfig) -> bool:
    """Whether any source is read as conversations, or as pairs of them."""
    return any(isinstance(for_source(part, model), chat.Chat) for part, _ in config.parts)


def load(
    config: DataConfig, length: int, model: ModelConfig | None = None, *, whole: bool = False
) -> Data:
    """Reads and tokenizes a source or a mix, and splits it into training and held-out examples.

    Args:
      config: the source, the tokenizer and the task.
      length: the tokens in an example; 0 to follow the longest conversation.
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
    model, found = model or ModelConfig(), set[int]()

    def load_one(config: DataConfig, model: ModelConfig) -> Data:
        task = for_source(config, model)
        asked = length if length or isinstance(task, chat.Chat) else lengths.usual(model)
        dataset = task.load(config, asked, model, whole)
        found.add(dataset.length)
        return dataset

    if not config.weights:
        return load_one(config, model)
    mix = mixing.load(config, model, load_one, for_source, whole=whole)
    return mix if len(found) == 1 else load(config, max(found), model, whole=whole)
