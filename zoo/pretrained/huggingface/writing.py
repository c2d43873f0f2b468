"""Writes a model as `transformers` would, a tensor at a time."""

import functools
import json
import math
import pathlib
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import huggingface_hub
import numpy as np
from numpy.typing import NDArray

from zoo.models import ModelConfig, lazy
from zoo.models.family import Names
from zoo.pretrained.huggingface import configs, files, names
from zoo.pretrained.huggingface.reading import INDEX

SHARD_BYTES = 5 * 10**9


class Unread(NamedTuple):
    """A tensor that is read or computed when it is asked for.

    Attributes:
      read: gives an array, or for a rounded tensor an unpacked `Quantized`, on the host.
      format: the served format that it is rounded to, if any. `dtype` then means nothing.
    """

    shape: tuple[int, ...]
    dtype: Any
    read: Callable[[], Any]
    format: str | None = None

    @property
    def size(self) -> int:
        return math.prod(self.shape) * int(np.dtype(self.dtype).itemsize)


class Pieces:
    """Hands out arrays that are computed together. It holds only those of the last computation."""

    def __init__(self) -> None:
        self._held: dict[str, Any] = {}

    def take(self, name: str, compute: Callable[[], dict[str, Any]]) -> Any:
        if name not in self._held:
            self._held.clear()  # The next ones may be as large.
            self._held = compute()
        return self._held.pop(name)


def exported(config: ModelConfig, form: Names | None = None) -> list[names.Tensor]:
    """The tensors that an export of this form has."""
    found = {tensor.name: tensor for tensor in names.tensors(config, form)}
    # With an untied head, `transformers` keeps the head's bias under both its names.
    again = {} if config.tied_head else names.aliases(config)
    return [*found.values(), *(found[first]._replace(name=x) for x, first in again.items())]


def unread(
    config: ModelConfig, weights: Mapping[str, Any], form: Names | None = None
) -> dict[str, Unread]:
    """Our `weights` as the tensors of `transformers`, by name. A weight is an array or a `Lazy`.

    On a mesh, all hosts must read the same tensors in the same order.
    """
    given = {name: lazy.as_lazy(weight).decoded() for name, weight in weights.items()}
    vectors = functools.cache(lambda name: given[name].on_host(None))

    def ours(name: str, layer: lazy.Layer) -> NDArray[Any]:
        if layer is None:
            return given[name].on_host(None)
        stack = given[name]
        return stack.on_host(layer)[0] if lazy.is_stack(stack) else vectors(name)[layer, ...]

    def joined(tensor: names.Tensor, dtype: Any) -> dict[str, NDArray[Any]]:
        if not tensor.spans_layers:
            parts = [ours(part.name, part.slot).astype(dtype, copy=False) for part in tensor.parts]
            return tensor.join(parts)
        # It is filled a layer at a time, since joining the layers would hold it twice.
        whole = np.empty(tensor.shape, dtype)
        for part, columns in zip(tensor.parts, np.hsplit(whole, len(tensor.parts)), strict=True):
            columns[...] = ours(part.name, part.slot)
        return {tensor.name: whole}

    found, pieces = {}, Pieces()
    for tensor in exported(config, form):
        dtypes = {np.dtype(given[part.name].dtype) for part in tensor.parts}
        dtype = dtypes.pop() if len(dtypes) == 1 else np.dtype(np.float32)
        compute = functools.partial(joined, tensor, dtype)
        for name in tensor.pieces:
            found[name] = Unread(tensor.shape, dtype, functools.partial(pieces.take, name, compute))
    return found


def write_config(
    folder: pathlib.Path, config: ModelConfig, dtype: str, more: Mapping[str, Any]
) -> None:
    """Writes `config.json`. `more` has further keys, such as `eos_token_id`."""
    assumed = configs.architecture_of(config).assumed_ids
    absent = {key: None for key, token in assumed.items() if token >= config.vocabulary}
    theirs = {**absent, **more, **configs.write(config), "dtype": dtype, "torch_dtype": dtype}
    (folder / "config.json").write_text(json.dumps(theirs, indent=2) + "\n")


def write_tensors(
    folder: pathlib.Path, planned: Mapping[str, Unread], shard_bytes: int = SHARD_BYTES
) -> None:
    """Writes safetensors, in as many files as they need. It reads the tensors in their order."""
    split = huggingface_hub.split_state_dict_into_shards_factory(
        dict(planned),
        get_storage_size=lambda tensor: tensor.size,
        filename_pattern="model{suffix}.safetensors",
        max_shard_size=shard_bytes,
    )
    offsets: dict[str, int] = {}
    for file, shard in split.filename_to_tensors.items():
        offsets |= _write_header(folder / file, {name: planned[name] for name in shard})
    for name, tensor in planned.items():
        if (array := tensor.read()).shape != tensor.shape:
            raise ValueError(f"{name} has the shape {array.shape}, and not {tensor.shape}")
        with (folder / split.tensor_to_filename[name]).open("r+b") as content:
            content.seek(offsets[name])
            content.write(np.ascontiguousarray(array, tensor.dtype).view(np.uint8).data)
        del array  # The next one may be as large.
    if split.is_sharded:
        index = {"metadata": split.metadata, "weight_map": split.tensor_to_filename}
        (folder / INDEX).write_text(json.dumps(index, indent=2) + "\n")


def _write_header(path: pathlib.Path, planned: Mapping[str, Unread]) -> dict[str, int]:
    """Begins a safetensors file, and says where in it each tensor goes.

    The library can't do this, since it takes all of a file's tensors at once.
    """
    header: dict[str, Any] = {"__metadata__": {"format": "pt"}}
    end = 0
    # With the widest dtypes first, every tensor is aligned.
    for name in sorted(planned, key=lambda name: (-np.dtype(planned[name].dtype).itemsize, name)):
        tensor = planned[name]
        start, end, dtype = end, end + tensor.size, files.NAMES[np.dtype(tensor.dtype)]
        header[name] = {"dtype": dtype, "shape": tensor.shape, "data_offsets": [start, end]}
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    path.write_bytes(len(text).to_bytes(8, "little") + text)
    return {name: 8 + len(text) + header[name]["data_offsets"][0] for name in planned}
