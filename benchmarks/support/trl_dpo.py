"""TRL's `DPOTrainer` on the very tokens of the zoo's batches. It needs the reference extra."""

from collections.abc import Iterable
from typing import Any

import datasets
import numpy as np
import tokenizers
import torch
import transformers
import trl

from zoo.data import Batch


def pairs_of(batches: Iterable[Batch]) -> datasets.Dataset:
    """The batches' pairs, whose answers must follow their prompts in one piece."""
    records = []
    for batch in batches:
        for row, segments in enumerate(batch["segments"]):
            for first in range(1, segments.max(), 2):
                record = {}
                for name, segment in (("chosen_ids", first), ("rejected_ids", first + 1)):
                    own = row, segments == segment
                    places = np.flatnonzero(batch["weights"][own])
                    record["prompt_ids"] = batch["inputs"][own][: places[0] + 1].tolist()
                    record[name] = batch["targets"][own][places].tolist()
                records.append(record)
    return datasets.Dataset.from_list(records)


class Trainer(trl.DPOTrainer):
    """It takes pairs that are tokenized already. `settings` are those of `DPOConfig`."""

    def __init__(
        self, model: Any, reference: Any, pairs: Any, folder: str, **settings: Any
    ) -> None:
        quiet = {"report_to": "none", "disable_tqdm": True, "logging_strategy": "no"}
        plain = {"use_cpu": True, "bf16": False, "gradient_checkpointing": False}
        config = trl.DPOConfig(folder, save_strategy="no", **quiet, **plain, **settings)
        # TRL only pads with this tokenizer.
        inner = tokenizers.Tokenizer(tokenizers.models.WordLevel({"<pad>": 0}, "<pad>"))
        padder = transformers.PreTrainedTokenizerFast(tokenizer_object=inner, pad_token="<pad>")
        super().__init__(model, reference, config, train_dataset=pairs, processing_class=padder)

    def _prepare_dataset(self, dataset: Any, *_: Any, **__: Any) -> Any:
        return dataset


class WideMatmuls(torch.utils._python_dispatch.TorchDispatchMode):
    """Runs bfloat16 matmuls in float32 and rounds their results, as a GPU's arithmetic does.

    A CPU without bfloat16 instructions takes many times as long otherwise.
    """

    def __torch_dispatch__(self, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        is_matmul = func in (torch.ops.aten.mm.default, torch.ops.aten.bmm.default)
        if is_matmul and args[0].dtype == torch.bfloat16:
            return func(*(x.float() for x in args)).bfloat16()
        return func(*args, **kwargs or {})
