"""Writes a model as `transformers` would, a tensor at a time."""

import functools
import json
import pathlib
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import huggingface_hub
import numpy as np
from numpy.typing import NDArray

from zoo.models import ModelConfig, lazy
from zoo.pretrained.huggingface import configs, files, names
from zoo.pretrained.huggingface.reading import INDEX

SHARD_BYTES = 5 * 10**9

Tensors = Iterable[tuple[str, NDArray[Any]]]


def tensors(config: ModelConfig, weights: Mapping[str, Any]) -> Iterator[tuple[str, NDArray[Any]]]:
    """Our `weights` as the tensors of `transformers`, by name. Each is read as it is asked for.

    A weight is an array or a `Lazy`. On a mesh, every host must go through them all.
    """
    unread = {name: lazy.as_lazy(weight) for name, weight in weights.items()}
    vectors = functools.cache(lambda name: unread[name].on_host(None))

    def ours(name: str, layer: lazy.Layer) -> NDArray[Any]:
        if layer is None:
            return unread[name].on_host(None)
        stack = unread[name]
        return stack.on_host(layer)[0] if lazy.is_stack(stack) else vectors(name)[layer, ...]

    def side_by_side(tensor: names.Tensor) -> NDArray[Any]:
        """It is filled a layer at a time, since joining the layers would hold it twice."""
        dtypes = {unread[part.name].decoded().dtype for part in tensor.parts}
        whole = np.empty(tensor.shape, dtypes.pop() if len(dtypes) == 1 else np.float32)
        for part, columns in zip(tensor.parts, np.hsplit(whole, len(tensor.parts)), strict=True):
            columns[...] = ours(part.name, part.slot)
        return whole

    for tensor in _exported(config):
        if tensor.spans_layers:
            yield tensor.name, side_by_side(tensor)
        else:
            yield from tensor.join([ours(part.name, part.slot) for part in tensor.parts]).items()


def write(
    folder: pathlib.Path,
    config: ModelConfig,
    weights: Mapping[str, Any] | Tensors,
    dtype: str,
    token_ids: Mapping[str, Any],
    shard_bytes: int = SHARD_BYTES,
) -> None:
    """Writes `config.json` and safetensors, from our weights or from their `tensors`.

    `token_ids` has keys such as `eos_token_id`.
    """
    assumed = configs.architecture_of(config).assumed_ids
    absent = {key: None for key, token in assumed.items() if token >= config.vocabulary}
    theirs = {**absent, **token_ids, **configs.write(config), "dtype": dtype, "torch_dtype": dtype}
    (folder / "config.json").write_text(json.dumps(theirs, indent=2) + "\n")

    planned = {name: each.shape for each in _exported(config) for name in each.pieces}
    split = huggingface_hub.split_state_dict_into_shards_factory(
        planned,
        get_storage_size=lambda shape: files.size(shape, dtype),
        filename_pattern="model{suffix}.safetensors",
        max_shard_size=shard_bytes,
    )
    offsets: dict[str, int] = {}
    for file, shard in split.filename_to_tensors.items():
        offsets |= files.write_header(folder / file, {name: planned[name] for name in shard}, dtype)
    for name, tensor in tensors(config, weights) if isinstance(weights, Mapping) else weights:
        if tensor.shape != planned[name]:
            raise ValueError(f"{name} has the shape {tensor.shape}, and not {planned[name]}")
        with (folder / split.tensor_to_filename[name]).open("r+b") as content:
            content.seek(offsets[name])
            content.write(np.ascontiguousarray(tensor, dtype).view(np.uint8).data)
        del tensor  # The next one may be as large.
    if split.is_sharded:
        index = {"metadata": split.metadata, "weight_map": split.tensor_to_filename}
        (folder / INDEX).write_text(json.dumps(index, indent=2) + "\n")


def _exported(config: ModelConfig) -> list[names.Tensor]:
    found = {tensor.name: tensor for tensor in names.tensors(config)}
    # With an untied head, `transformers` keeps the head's bias under both its names.
    again = {} if config.tied_head else names.aliases(config)
    return [*found.values(), *(found[first]._replace(name=x) for x, first in again.items())]
