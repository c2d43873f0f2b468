"""Writes LoRA's weights as PEFT would."""

import json
import pathlib
import shutil
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import safetensors.numpy

from zoo.models import ModelConfig, lora
from zoo.models.family import Architecture, stored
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
    tensors = list(_in_memory(config, kind))
    content, module_ranks, parameter_ranks = _adapters(tensors, trained)
    whole, with_rows = set(), {}
    for tensor in tensors:
        module, ours = tensor.name.rpartition(".")[0], [part.name for part in tensor.parts]
        if settings.token_ids and (table := ours[0]) in lora.token_tables(config):
            # PEFT needs a module's name in memory, which may be an alias of that in the files.
            module = next((x for x, usual in kind.aliases.items() if usual == module), module)
            with_rows[module] = ids = list(settings.token_ids)
            # Despite its name, PEFT's tensor holds the rows themselves.
            rows = lora.by_token(table, trained[table])[ids]
            content[f"{module}.token_adapter.trainable_tokens_delta"] = rows
        elif ours[0] in trained:
            content |= tensor.join([trained[name] for name in ours])
            whole.add("classifier" if module.startswith("classifier.") else module)

    ranks = module_ranks | parameter_ranks
    fused = {name: rank for name, rank in ranks.items() if rank != settings.rank}
    theirs: dict[str, Any] = {
        "peft_type": "LORA",
        "task_type": _task_type(config),
        "base_model_name_or_path": base,
        "r": settings.rank,
        "lora_alpha": settings.alpha,
        "target_modules": list(module_ranks),
        "rank_pattern": fused,
        "alpha_pattern": {name: settings.scale * rank for name, rank in fused.items()},
        "fan_in_fan_out": not kind.transposed,
        "modules_to_save": sorted(whole) or None,
        "inference_mode": True,
    }
    # Older releases of PEFT don't know these keys.
    newer = {"trainable_token_indices": with_rows, "target_parameters": list(parameter_ranks)}
    theirs |= {key: value for key, value in newer.items() if value}
    (folder / CONFIG).write_text(json.dumps(theirs, indent=2) + "\n")
    content = {f"base_model.model.{n}": np.ascontiguousarray(x, dtype) for n, x in content.items()}
    safetensors.numpy.save_file(content, folder / WEIGHTS, metadata={"format": "pt"})
    shutil.copymode(folder / CONFIG, folder / WEIGHTS)  # safetensors ignores the umask


def _task_type(config: ModelConfig) -> str | None:
    """PEFT's name for the kind of model. It has none for a masked-token model."""
    if config.labels:
        return "SEQ_CLS"
    return None if config.is_encoder else "CAUSAL_LM"


def _in_memory(config: ModelConfig, kind: Architecture) -> Iterator[names.Tensor]:
    """The tensors of the base model, as `transformers` holds them once it has loaded it."""
    fused = [form for form in kind.forms if not any("*" in stored(x).name for x in form.values())]
    for tensor in names.tensors(config, (fused or kind.forms)[-1]):
        if kind.nested_in and tensor.name.startswith(f"{kind.prefix}."):
            yield tensor._replace(name=kind.nested_in + tensor.name.removeprefix(kind.prefix))
        else:
            yield tensor


def _adapters(
    tensors: list[names.Tensor], trained: Mapping[str, Any]
) -> tuple[dict[str, Any], dict[str, int], dict[str, int]]:
    """PEFT's tensors, the ranks of the adapted modules, and those of the adapted parameters."""
    content: dict[str, Any] = {}
    module_ranks, parameter_ranks = {}, {}
    adapted = {t.name: t for t in tensors if any(lora.factors(trained, x.name) for x in t.parts)}
    for name, tensor in adapted.items():
        (a, b), module = _joined(tensor, trained), name.rpartition(".")[0]
        if a.ndim == 2:
            module_ranks[module] = len(b)
        else:
            # Experts are parameters of one module, which PEFT wraps once for each that it adapts.
            parameter_ranks[name] = b.shape[1]
            if not name.endswith(".down_proj") and f"{module}.down_proj" in adapted:
                module += ".base_layer"
            # It merges the axes of experts and rank, in another order for each factor.
            a, b = np.concatenate(a, axis=1), np.concatenate(b.swapaxes(0, 1))
        content |= {f"{module}.lora_A.weight": a.T, f"{module}.lora_B.weight": b.T}
    return content, module_ranks, parameter_ranks


def _joined(tensor: names.Tensor, trained: Mapping[str, Any]) -> tuple[Any, Any]:
    """One adapter for a tensor, which may fuse several layers. Its rank is the sum of theirs."""
    inward, outward = [], []
    for part in tensor.parts:
        if pair := lora.factors(trained, part.name):
            a, b = (np.asarray(factor[part.slot]) for factor in pair)
            columns = [np.zeros((*b.shape[:-1], each.shape[-1]), b.dtype) for each in tensor.parts]
            columns[tensor.parts.index(part)] = b
            inward.append(a)
            outward.append(tensor.fuse(columns))
    return np.concatenate(inward, axis=-1), np.concatenate(outward, axis=-2)
