"""Loading trained models by name, from our runs or from Hugging Face, and exporting them."""

from zoo.pretrained.loading import from_pretrained, tokenizer

__all__ = ["from_pretrained", "tokenizer"]
