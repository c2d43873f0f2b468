"""Trained models by name: a run of ours, or Hugging Face's, in both directions."""

from zoo.pretrained.loading import from_pretrained, tokenizer

__all__ = ["from_pretrained", "tokenizer"]
