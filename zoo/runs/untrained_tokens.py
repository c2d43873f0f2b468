"""Finds the special tokens that a base model never learned, for LoRA to train their rows too.

Pretraining leaves all unused tokens with nearly the same row. No adapter in a block can tell such
rows apart, so a model whose end-of-turn token is among them could never learn to stop.
"""

import dataclasses
import itertools
from collections.abc import Collection
from typing import Any

import numpy as np
from etils import epath

from zoo import data
from zoo.data.chat.encoding import Encoder
from zoo.models import Decoder, lora
from zoo.pretrained import origins
from zoo.runs import resume
from zoo.runs.trainer import RunTrainer
from zoo.runtime import hosts
from zoo.tasks.chat import Chat

# Two rows count as the same within this share of a typical row's length. In SmolLM2-135M, untrained
# rows lie about 0.02 apart, and trained ones over 0.6.
_SAME = 0.1
_SAMPLE = 1024  # The examples that are searched for special tokens.


def with_their_rows(trainer: RunTrainer, dataset: data.Data, root: epath.Path | None) -> RunTrainer:
    """`trainer` with `lora.tokens` worked out. A run that resumes in `root` keeps its own."""
    run = trainer.run
    if not (run.lora.rank and run.init_from):
        return trainer
    with hosts.together():
        saved = resume.saved_run(root) if root else None
    if saved and run.lora.tokens == lora.AUTO:
        tokens = saved.lora.tokens
    else:
        ids = {*run.lora.token_ids, *(() if saved else _inherited(trainer))}
        if run.lora.tokens == lora.AUTO:
            ids |= _untrained(trainer, _special_tokens(trainer, dataset) - ids)
        tokens = hosts.gather(sorted(ids))[0] or run.lora.tokens
    return trainer.rebuilt(lora=dataclasses.replace(run.lora, tokens=tokens))


def _inherited(trainer: RunTrainer) -> tuple[int, ...]:
    """The tokens whose rows come with the adapters of `init_from`."""
    with hosts.together():
        source = origins.read(trainer.run.init_from).run
    return source.lora.token_ids if trainer.run.takes_adapters_of(source) else ()


def _special_tokens(trainer: RunTrainer, dataset: data.Data) -> set[int]:
    """Those that the training examples use, if the run can train their rows."""
    run = trainer.run
    rows_names = map(lora.rows_name, lora.token_tables(run.model))
    is_frozen = not all(map(run.trained.includes, rows_names))
    if is_frozen or not isinstance(trainer.spec.fresh, Decoder):
        return set()
    rows = np.unique(np.linspace(0, len(dataset.train) - 1, _SAMPLE).astype(np.int64))
    batch, used = dataset.train.batch(rows, np.zeros_like(rows), 0), set()
    if "inputs" in batch:
        is_text = batch["segments"] > 0 if "segments" in batch else ...
        used = set(np.unique(batch["inputs"][is_text]).tolist())
    used &= dataset.tokenizer.backend().get_added_tokens_decoder().keys()
    if isinstance(run.task, Chat):
        used.add(Encoder(dataset.tokenizer).end_of_turn)
    return used


def _untrained(trainer: RunTrainer, ids: Collection[int]) -> set[int]:
    """Those of `ids` whose row is the same as another's, in the embedding or in the head."""
    if not ids:
        return set()
    tables = lora.token_tables(trainer.run.model)
    source = origins.merged_weights(trainer.run.init_from, trainer.mesh, trainer.run.model)
    twins = (_twins(lora.by_token(name, source[name].whole()), sorted(ids)) for name in tables)
    return set().union(*twins)


def _twins(table: Any, ids: list[int]) -> list[int]:
    """Those of `ids` whose row of `table` is the same as another row."""
    squares = np.einsum("ij,ij->i", table, table)
    distances = squares[ids, None] + squares - 2 * table[ids] @ table.T
    distances[np.arange(len(ids)), ids] = np.inf
    return list(itertools.compress(ids, distances.min(axis=1) < _SAME**2 * np.median(squares)))
