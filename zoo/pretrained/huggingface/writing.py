"""Writes a model as `transformers` would."""

import json
import pathlib
import shutil
from collections.abc import Mapping
from typing import Any

import huggingface_hub
import jax.numpy as jnp
import numpy as np
import safetensors.numpy

from zoo.models import ModelConfig
from zoo.pretrained.huggingface import configs, names
from zoo.pretrained.huggingface.reading import INDEX

SHARD_BYTES = 5 * 10**9


def write(
    folder: pathlib.Path,
    config: ModelConfig,
    weights: Mapping[str, Any],
    dtype: str,
    token_ids: Mapping[str, Any],
    shard_bytes: int = SHARD_BYTES,
) -> None:
    """Writes `config.json` and safetensors. `token_ids` has keys such as `eos_token_id`."""
    assumed = configs.architecture_of(config).assumed_ids
    absent = {key: None for key, token in assumed.items() if token >= config.vocabulary}
    theirs = {**absent, **token_ids, **configs.write(config), "dtype": dtype, "torch_dtype": dtype}
    (folder / "config.json").write_text(json.dumps(theirs, indent=2) + "\n")

    arrays = {name: np.asarray(weight) for name, weight in weights.items()}
    by_name = {tensor.name: tensor for tensor in names.tensors(config)}
    if not config.tied_head:  # then transformers keeps the head's bias under both its names
        by_name |= {alias: by_name[first] for alias, first in names.aliases(config).items()}

    def parts(tensor: names.Tensor) -> list[Any]:
        return [arrays[name][... if tensor.layer is None else tensor.layer] for name in tensor.ours]

    def size(tensor: names.Tensor) -> int:
        return int(sum(part.size for part in parts(tensor)) * jnp.dtype(dtype).itemsize)

    split = huggingface_hub.split_state_dict_into_shards_factory(
        by_name,
        get_storage_size=size,
        filename_pattern="model{suffix}.safetensors",
        max_shard_size=shard_bytes,
    )
    for file, shard in split.filename_to_tensors.items():
        joined = (by_name[name].join(parts(by_name[name])) for name in shard)
        content = {n: np.ascontiguousarray(x, dtype) for n, x in zip(shard, joined, strict=True)}
        safetensors.numpy.save_file(content, folder / file, metadata={"format": "pt"})
        shutil.copymode(folder / "config.json", folder / file)  # safetensors ignores the umask
    if split.is_sharded:
        index = {"metadata": split.metadata, "weight_map": split.tensor_to_filename}
        (folder / INDEX).write_text(json.dumps(index, indent=2) + "\n")
