"""The training tasks. A file here is registered automatically, through its list `TASKS`."""

from policies.registry import Registry
from zoo.data.config import DataConfig
from zoo.data.tasks import chat
from zoo.data.tasks.base import Task
from zoo.errors import UserError
from zoo.models import ModelConfig

_TASKS = Registry[Task]("data.task", UserError)
_TASKS.register_package(__name__, "TASKS")


def register(task: Task) -> None:
    """Adds a task, so that `data.task=NAME` selects it.

    Args:
      task: an instance of a `Task`. No other may have its name, except that one called `chat`
        takes the built-in one's place.

    Examples:
      >>> from zoo import data
      >>> class Backwards(data.Text):
      ...     name = "backwards"
      ...
      ...     def scores(self, score, model, batch, key):
      ...         batch = {"inputs": batch["targets"][:, ::-1], "targets": batch["inputs"][:, ::-1]}
      ...         return super().scores(score, model, batch, key)
      >>> data.register(Backwards())  # doctest: +SKIP
    """
    if _TASKS.get(task.name) is chat.CHAT:  # the name was free in version 0.1.0
        _TASKS[task.name] = task
    _TASKS.register(task)


def of(config: DataConfig, model: ModelConfig) -> Task:
    """The task that `data.task` names, or else the default that suits the data and the model."""
    if config.task:
        if not (task := _TASKS.find(config.task)).suits(config, model):
            raise config.error("task", f"doesn't suit this data and {model.family}; leave it out")
        return task
    # Chat comes first, and is the default for its fields even if its name has been taken.
    return next(t for t in (chat.CHAT, *_TASKS.values()) if t.is_default and t.suits(config, model))


def for_source(config: DataConfig, model: ModelConfig) -> Task:
    """As `of`, but it looks at the source, so that conversations need no `data.task`."""
    task = of(config, model)
    is_open = not config.task and task.name == "text"
    return chat.CHAT if is_open and chat.holds_conversations(config) else task


def has_chat(config: DataConfig, model: ModelConfig) -> bool:
    """Whether any source is read as conversations."""
    return any(for_source(part, model) is chat.CHAT for part, _ in config.parts)
