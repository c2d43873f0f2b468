"""What a model learns from its data. Each file here is found by itself, and has a list `TASKS`."""

from policies.registry import Registry
from zoo.data.config import DataConfig
from zoo.data.tasks.base import Task
from zoo.errors import UserError
from zoo.models import ModelConfig

_TASKS = Registry[Task]("data.task", UserError)
_TASKS.register_package(__name__, "TASKS")


def register(task: Task) -> None:
    _TASKS.register(task)


def of(config: DataConfig, model: ModelConfig) -> Task:
    """The task that `data.task` names, or else the first that suits the data and the model."""
    if config.task:
        if not (task := _TASKS.find(config.task)).suits(config, model):
            raise config.error("task", f"doesn't suit this data and {model.family}; leave it out")
        return task
    return next(task for task in _TASKS.values() if task.suits(config, model))
