"""Flax NNX models, and a trainer that runs them under any precision policy.

The package's public names are those in the `__all__` of these modules. All else may change.

- `zoo`: `from_pretrained`.
- `zoo.allocator`: a setting of `malloc` that speeds up training on a CPU.
- `zoo.commands`: `python -m zoo`, as a function.
- `zoo.config`: a run's config, from files and overrides.
- `zoo.data`: datasets, and the tasks that turn them into batches and losses.
- `zoo.models`: the models, and the families that describe them.
- `zoo.pretrained`: trained models and their tokenizers, by name.
"""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from zoo.pretrained import from_pretrained

__all__ = ["from_pretrained"]


def __getattr__(name: str) -> Any:
    """Imports on first use, so that `import zoo.errors` doesn't load the whole trainer."""
    if name not in __all__:
        raise AttributeError(f"module 'zoo' has no attribute {name!r}")
    from zoo import pretrained  # noqa: PLC0415

    return getattr(pretrained, name)
