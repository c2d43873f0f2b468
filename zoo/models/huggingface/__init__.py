"""To and from the folders that `transformers` reads and writes, without PyTorch."""

from zoo.models.huggingface.reading import Published, is_published
from zoo.models.huggingface.writing import write

__all__ = ["Published", "is_published", "write"]
