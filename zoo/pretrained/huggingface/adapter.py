"""Writes LoRA's weights as PEFT would."""

import json
import pathlib
import shutil
from collections.abc import Mapping
from typing import Any

import jax.scipy.linalg
import numpy as np
import safetensors.numpy

from zoo.models import ModelConfig, lora
from zoo.pretrained.huggingface import configs, names

CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"


def write(
    folder: pathlib.Path,
    config: ModelConfig,
    settings: lora.LoraConfig,
    trained: Mapping[str, Any],
    dtype: str,
    base: str,
    base_type: str = "",
) -> None:
    """`trained` has the adapters and any new head, by our names.

    With `lora.tokens` it also has the embedding and any head, merged with their rows.

    `base` names their model, and `base_type` is its `model_type` if that may not be the usual one.
    """
    kind = configs.architecture_of(config)
    kind = next(
        (each for each in config.traits.architectures if each.model_type == base_type), kind
    )
    content: dict[str, Any] = {}
    ranks, whole, with_rows = {}, set(), {}
    for tensor in names.tensors(config):
        module, ours = tensor.name.rpartition(".")[0], [part.name for part in tensor.parts]
        at = ... if tensor.parts[0].index is None else tensor.parts[0].index
        if kind.nested_in and module.startswith(f"{kind.prefix}."):
            module = kind.nested_in + module.removeprefix(kind.prefix)
        if any(pairs := [lora.factors(trained, name) for name in ours]):
            a, b = _joined(tensor, [pair and (pair[0][at], pair[1][at]) for pair in pairs])
            content |= {f"{module}.lora_A.weight": a.T, f"{module}.lora_B.weight": b.T}
            ranks[module] = len(b)
        elif settings.token_ids and (table := ours[0]) in lora.token_tables(config):
            # PEFT needs a module's name in memory, which may be an alias of that in the files.
            module = next((x for x, usual in kind.aliases.items() if usual == module), module)
            with_rows[module] = ids = list(settings.token_ids)
            # Despite its name, PEFT's tensor holds the rows themselves.
            rows = lora.by_token(table, trained[table])[ids]
            content[f"{module}.token_adapter.trainable_tokens_delta"] = rows
        elif ours[0] in trained:
            content |= tensor.join([trained[name][at] for name in ours])
            whole.add("classifier" if module.startswith("classifier.") else module)

    fused = {module: rank for module, rank in ranks.items() if rank != settings.rank}
    theirs: dict[str, Any] = {
        "peft_type": "LORA",
        "task_type": _task_type(config),
        "base_model_name_or_path": base,
        "r": settings.rank,
        "lora_alpha": settings.alpha,
        "target_modules": list(ranks),
        "rank_pattern": fused,
        "alpha_pattern": {module: settings.scale * rank for module, rank in fused.items()},
        "fan_in_fan_out": not kind.transposed,
        "modules_to_save": sorted(whole) or None,
        "inference_mode": True,
    }
    if with_rows:  # Older releases of PEFT don't know the key.
        theirs["trainable_token_indices"] = with_rows
    (folder / CONFIG).write_text(json.dumps(theirs, indent=2) + "\n")
    content = {f"base_model.model.{n}": np.ascontiguousarray(x, dtype) for n, x in content.items()}
    safetensors.numpy.save_file(content, folder / WEIGHTS, metadata={"format": "pt"})
    shutil.copymode(folder / CONFIG, folder / WEIGHTS)  # safetensors ignores the umask


def _task_type(config: ModelConfig) -> str | None:
    """PEFT's name for the kind of model. It has none for a masked-token model."""
    if config.labels:
        return "SEQ_CLS"
    return None if config.is_encoder else "CAUSAL_LM"


def _joined(tensor: names.Tensor, pairs: list[Any]) -> tuple[Any, Any]:
    """One adapter for layers that `transformers` fuses. Its rank is the sum of theirs."""
    outputs = next(b.shape[1] for _, b in filter(None, pairs))
    blocks = [pair[1] if pair else np.zeros((0, outputs), np.float32) for pair in pairs]
    parts = np.split(np.asarray(jax.scipy.linalg.block_diag(*blocks)), len(pairs), axis=1)
    a = np.concatenate([a for a, _ in filter(None, pairs)], axis=1)
    return a, tensor.fuse(parts)
