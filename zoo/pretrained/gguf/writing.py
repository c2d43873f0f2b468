"""Writes a GGUF file: its settings, its tensors' headers, and then their data, one at a time."""

import collections
import contextlib
import pathlib
import re
from collections.abc import Mapping
from typing import Any

import gguf
import numpy as np

from zoo.data.tokenizers import Tokenizer
from zoo.errors import UserError
from zoo.models import ModelConfig
from zoo.pretrained.generation import Generation
from zoo.pretrained.gguf import architectures, packing, vocabulary
from zoo.pretrained.gguf import tensors as planning
from zoo.pretrained.huggingface.writing import Unread
from zoo.runtime import terminal

# llama.cpp changes the tokenizer of a model whose name has this in it.
_RESERVED = re.compile("phi-?3|modern-bert", re.IGNORECASE)
_ROUNDED_RAMP = (
    "llama.cpp rounds the ends of YaRN's ramp, which model.yarn_truncate=False leaves unrounded, "
    "so it turns some features a little faster or slower; that shows most in long texts"
)


class _Data(np.ndarray):
    """An array that is written through Python's file. NumPy's own way hides a full disk's error."""

    def tofile(self, file: Any) -> None:  # type: ignore[override]
        file.write(self.data)


def check_model(config: ModelConfig) -> None:
    """Raises a `UserError` for a model that llama.cpp lacks, or would misread."""
    architectures.settings(config)


def check(config: ModelConfig, tokenizer: Tokenizer | None) -> None:
    """As `check_model`, and for the tokenizer too."""
    check_model(config)
    vocabulary.Vocabulary(_required(tokenizer), config.vocabulary)


def write(
    path: pathlib.Path,
    config: ModelConfig,
    tensors: Mapping[str, Unread],
    *,
    tokenizer: Tokenizer | None,
    template: str,
    stated: Generation,
    name: str,
) -> None:
    """Writes a model for llama.cpp. It packs each tensor as it is given, and rounds none.

    Args:
      path: the file to create.
      config: the model's shape.
      tensors: its served tensors, unread, by their names in `transformers`.
      tokenizer: its tokenizer, which a GGUF file must have.
      template: the chat template for a tokenizer that has none; empty for no template.
      stated: its stop tokens and its way to sample.
      name: what llama.cpp calls it.
    """
    shape, entry = architectures.settings(config), architectures.entry_of(config)
    tokenizer = _required(tokenizer)
    tokens = vocabulary.Vocabulary(tokenizer, config.vocabulary)
    groups = planning.plan(config, tensors)
    headers = [header for group in groups for header in group.headers]
    settings = {
        "name": None if _RESERVED.search(name) else name,
        "file_type": _main_type(headers),
        "quantization_version": gguf.GGML_QUANT_VERSION,
        **vocabulary.sampling(stated, config.max_length),
        **shape,
        **tokens.settings,
        **vocabulary.chat(tokenizer, template, stated),
    }
    with contextlib.closing(gguf.GGUFWriter(path, gguf.MODEL_ARCH_NAMES[entry.arch])) as writer:
        for key, value in settings.items():
            if value is not None:
                getattr(writer, f"add_{key}")(value)
        for header in headers:
            kind = packing.TYPES[header.type].tensor
            # Given `kind`, the writer only checks that the dtype isn't one of bytes.
            writer.add_tensor_info(header.name, header.shape, np.dtype(float), header.size, kind)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
        for group in groups:
            for data in group.data:
                writer.write_tensor_data(np.ascontiguousarray(data).view(np.uint8).view(_Data))
                del data  # The next one may be as large.
    for warning in tokens.warnings:
        terminal.warn(warning)
    if not (config.yarn_truncate or entry.divides_frequencies):
        terminal.warn(_ROUNDED_RAMP)


def _required(tokenizer: Tokenizer | None) -> Tokenizer:
    if tokenizer is None:
        raise UserError("a GGUF file needs a tokenizer, and this model has none; give --tokenizer")
    return tokenizer


def _main_type(headers: list[planning.Header]) -> gguf.LlamaFileType:
    """The type that most of the matrices have."""
    counts = collections.Counter(each.type for each in headers if len(each.shape) > 1)
    return packing.TYPES[counts.most_common(1)[0][0]].file
