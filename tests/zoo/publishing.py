"""Our weights as `transformers` has them, to stand in for a published model."""

from zoo.pretrained.huggingface import writing


def tensors(config, weights):
    return {name: tensor.read() for name, tensor in writing.unread(config, weights).items()}


def write(folder, config, weights, dtype, token_ids, shard_bytes=writing.SHARD_BYTES):
    """Writes `config.json` and safetensors, with `weights` cast to `dtype`."""
    writing.write_config(folder, config, dtype, token_ids)
    found = {name: x._replace(dtype=dtype) for name, x in writing.unread(config, weights).items()}
    writing.write_tensors(folder, found, shard_bytes)
