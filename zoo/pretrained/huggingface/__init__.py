"""To and from the folders that `transformers` reads and writes, without PyTorch."""

from zoo.pretrained.huggingface.reading import Published, is_published
