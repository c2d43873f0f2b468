"""Supervised fine-tuning: next-token prediction of the assistant's turns in conversations."""

import contextlib
import dataclasses
import tempfile

import numpy as np
from numpy.typing import NDArray

from zoo.data import lengths, prepared, tokenizers
from zoo.data.batches import Batch, Data, Numbers
from zoo.data.chat import corpus, pairs
from zoo.data.chat.corpus import Corpus
from zoo.data.chat.encoding import Encoder
from zoo.data.chat.rows import PackedRows
from zoo.data.config import PREFERENCE, DataConfig
from zoo.data.readers import files, sources, token_files
from zoo.data.readers.records import Tally, counted
from zoo.data.tokenizers import Tokenizer
from zoo.errors import UserError
from zoo.models import ModelConfig
from zoo.tasks.base import Task, is_too_little

_BLOCK = 2**22  # tokens


class Chat(Task):
    name = "chat"
    unit = "conversations"  # what messages call the records

    def suits(self, config: DataConfig, model: ModelConfig) -> bool:
        is_asked_for = config.task == self.name or bool(config.prompt_field)
        return is_asked_for and not (model.is_encoder or config.label_field)

    def load(self, config: DataConfig, length: int, model: ModelConfig, whole: bool) -> Data:
        tokenizer, notes, chats = _read(config, self.unit)
        sizes = chats.lengths.reshape(-1, chats.sides).sum(axis=1)
        length = length or lengths.for_sequences(sizes, model)
        limits, table = chats.limits(length), chats.table[:: chats.sides]
        if share := _share_cut(chats, limits):
            is_cut = (chats.lengths > limits + 1).reshape(-1, chats.sides).any(axis=1)
            notes.append(
                f"warning: seq_len={length} cuts off {share:.1%} of the targets, in "
                f"{is_cut.sum():,} of {len(table):,} {self.unit}; "
                f"the longest has {sizes.max():,} tokens"
            )
        is_kept, remedy = np.ones(len(table), bool), "Use more, or data.held_out=0"
        for why, is_useless in self.useless(chats, length).items():
            if lines := table["line"][is_kept & is_useless].tolist():
                notes.append(f"{self.unit.capitalize()} left out, {why}: {counted(lines)}")
                remedy = f"{notes[-1]}; {'raise seq_len' if 'seq_len' in why else 'use others'}"
            is_kept &= ~is_useless
        in_splits = (table["held_out"] == 0, (table["held_out"] != 0) | whole)
        numbers = [chats.sides * np.flatnonzero(is_kept & each) for each in in_splits]
        train, held_out = (PackedRows(chats, each, length) for each in numbers)
        if is_too_little(config, train, held_out, whole):
            raise UserError(
                f"data.source={config.source} gives {len(numbers[0])} {self.unit} to train on "
                f"and {len(numbers[1])} held out. {remedy}"
            )
        if not whole:
            notes.append(
                f"{len(numbers[0]):,} {self.unit} in {len(train):,} rows, which are "
                f"{train.padding:.1%} padding; {len(numbers[1]):,} more held out"
            )
        return Data(tokenizer, train, held_out, length, tokenizer.vocabulary, (), tuple(notes))

    def useless(self, chats: Corpus, length: int) -> dict[str, NDArray[np.bool_]]:
        """Whether each record teaches nothing in a row of `length`, by the reason."""
        is_late = chats.table["first_target"] > chats.limits(length)
        return {f"whose first answer starts past seq_len={length}": is_late}

    def batch_shapes(self, model: ModelConfig, rows: int, length: int) -> Batch:
        batch = super().batch_shapes(model, rows, length)
        return batch | {"segments": batch["inputs"]}


class Pairs(Chat):
    """The data of preference tuning. A subclass gives it a loss.

    A row holds whole pairs. Its segments 2k-1 and 2k are the chosen and the rejected side of its
    k-th pair, each with a copy of the prompt.

    A pair is left out and counted if it lacks an answer, if its prompt takes over half of the row,
    or if its answers are the same, whole or as cut.
    """

    name = PREFERENCE
    unit = "pairs"

    def useless(self, chats: Corpus, length: int) -> dict[str, NDArray[np.bool_]]:
        limits = chats.limits(length)
        is_late = (chats.table["first_target"] > limits).reshape(-1, 2).any(axis=1)
        same, same_when_cut = pairs.sameness(chats, limits)
        return {
            "whose answers are the same": same,
            f"whose prompt takes over half of seq_len={length}": is_late,
            f"whose answers are the same as far as seq_len={length} holds them": same_when_cut,
        }


CHAT = Chat(is_default=True)
TASKS = [CHAT]


def holds_conversations(config: DataConfig) -> bool:
    """Whether the source's first record is a conversation."""
    if prepared.exists(config.source):
        return prepared.holds_conversations(config.source)
    if config.source == sources.STDLIB or token_files.find(config.source):
        return False
    if sources.is_local(config.source) and not all(p.is_file() for p in files.find(config.source)):
        return False  # a pipe can be read only once
    # Held-out records would come first, so none are asked for.
    alone = dataclasses.replace(config, held_out=0.0, held_out_source="", held_out_split="")
    return next(sources.read(alone, Tally())).conversation is not None


def _share_cut(chats: Corpus, limits: Numbers) -> float:
    """The share of all targets that lie past their limit. A row predicts one token more."""
    starts, stops = chats.offsets + limits + 1, chats.offsets + chats.lengths
    ends = zip(starts.tolist(), stops.tolist(), strict=True)
    cut = sum(int(chats.is_target.read(start, stop).sum()) for start, stop in ends if start < stop)
    if not cut:
        return 0.0
    blocks = range(0, len(chats.is_target), _BLOCK)
    return cut / sum(int(chats.is_target.read(start, start + _BLOCK).sum()) for start in blocks)


def _read(config: DataConfig, unit: str) -> tuple[Tokenizer, list[str], Corpus]:
    tokenizer, tally = tokenizers.from_config(config), Tally()
    if prepared.exists(config.source):
        tokenizer, chats = prepared.read_conversations(config, tokenizer)
    elif config.source == sources.STDLIB or token_files.find(config.source):
        raise config.error("source", f"has no {unit}; give a file of them, such as .jsonl")
    else:
        with contextlib.ExitStack() as stack:
            temporary = [stack.enter_context(tempfile.TemporaryFile()) for _ in corpus.FILES]
            chats = corpus.write(config, tokenizer, temporary, tally)
    return tokenizer, tally.notes() + Encoder(tokenizer).notes(), chats
