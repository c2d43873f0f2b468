"""A model as one GGUF file, with its tokenizer and chat template, for llama.cpp."""

from zoo.pretrained.gguf.packing import FORMATS
from zoo.pretrained.gguf.writing import check, check_model, write

__all__ = ["FORMATS", "check", "check_model", "write"]
