"""Writes a model as `transformers` would."""

import json
import pathlib
from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np
import safetensors.numpy

from zoo.models.config import ModelConfig
from zoo.pretrained.huggingface import configs, names
from zoo.pretrained.huggingface.reading import INDEX, WEIGHTS

SHARD_BYTES = 5 * 10**9


def write(
    folder: pathlib.Path,
    config: ModelConfig,
    weights: Mapping[str, Any],
    dtype: str,
    token_ids: Mapping[str, int | None],
    shard_bytes: int = SHARD_BYTES,
) -> None:
    """Writes `config.json` and safetensors. `token_ids` has keys such as `eos_token_id`."""
    theirs = {**token_ids, **configs.write(config), "dtype": dtype, "torch_dtype": dtype}
    (folder / "config.json").write_text(json.dumps(theirs, indent=2) + "\n")

    arrays = {name: np.asarray(weight) for name, weight in weights.items()}
    tensors = list(names.tensors(config))
    if not config.tied_head:  # then transformers keeps the head's bias under both its names
        by_name = {tensor.name: tensor for tensor in tensors}
        tensors += [by_name[first]._replace(name=n) for n, first in names.aliases(config).items()]

    def parts(tensor: names.Tensor) -> list[Any]:
        return [arrays[name][... if tensor.layer is None else tensor.layer] for name in tensor.ours]

    shards: list[list[names.Tensor]] = []
    room = total = 0
    for tensor in tensors:
        size = sum(part.size for part in parts(tensor)) * jnp.dtype(dtype).itemsize
        if size > room:
            shards.append([])
            room = shard_bytes
        shards[-1].append(tensor)
        room, total = room - size, total + size

    weight_map = {}
    for number, shard in enumerate(shards, 1):
        file = f"model-{number:05}-of-{len(shards):05}.safetensors" if shards[1:] else WEIGHTS
        content = {t.name: np.ascontiguousarray(t.join(parts(t)), jnp.dtype(dtype)) for t in shard}
        safetensors.numpy.save_file(content, folder / file, metadata={"format": "pt"})
        weight_map.update(dict.fromkeys(content, file))
    if shards[1:]:
        index = {"metadata": {"total_size": total}, "weight_map": weight_map}
        (folder / INDEX).write_text(json.dumps(index, indent=2) + "\n")
