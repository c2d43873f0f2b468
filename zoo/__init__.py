"""Flax NNX models, and a trainer that runs them under any precision policy."""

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
