"""Supervised fine-tuning: next-token prediction of the assistant's turns in conversations."""

import contextlib
import dataclasses
import tempfile

import numpy as np

from zoo.data import prepared, tokenizers
from zoo.data.batches import Batch, Data
from zoo.data.chat import corpus
from zoo.data.chat.corpus import Corpus
from zoo.data.chat.encoding import Encoder
from zoo.data.chat.rows import PackedRows
from zoo.data.config import DataConfig
from zoo.data.readers import files, sources, token_files
from zoo.data.readers.records import Tally
from zoo.data.tasks.base import Task, is_too_little
from zoo.data.tokenizers import Tokenizer
from zoo.errors import UserError
from zoo.models import ModelConfig


class Chat(Task):
    name = "chat"

    def suits(self, config: DataConfig, model: ModelConfig) -> bool:
        is_asked_for = config.task == self.name or bool(config.prompt_field)
        return is_asked_for and not (model.is_encoder or config.label_field)

    def load(self, config: DataConfig, length: int, model: ModelConfig, whole: bool) -> Data:
        tokenizer, notes, chats = _read(config)
        table = chats.table
        has_target = table["first_target"] <= length
        in_splits = (table["held_out"] == 0, (table["held_out"] != 0) | whole)
        numbers = [np.flatnonzero(has_target & each) for each in in_splits]
        train, held_out = (PackedRows(chats, each, length) for each in numbers)
        if cut := np.count_nonzero(has_target & (table["length"] > length)):
            notes.append(f"Conversations cut to seq_len={length}: {cut:,}")
        if len(lost := table["line"][~has_target]):
            lines = ", ".join(map(str, lost[:10])) + ", ..." * (len(lost) > 10)
            notes.append(
                f"Conversations left out, whose first answer starts past seq_len={length}: "
                f"{len(lost):,} (line{'s' * (len(lost) > 1)} {lines})"
            )
        if is_too_little(config, train, held_out, whole):
            remedy = f"{notes[-1]}; raise seq_len" if len(lost) else "Use more, or data.held_out=0"
            raise UserError(
                f"data.source={config.source} gives {len(numbers[0])} conversations to train on "
                f"and {len(numbers[1])} held out. {remedy}"
            )
        if not whole:
            notes.append(
                f"{len(numbers[0]):,} conversations in {len(train):,} rows, which are "
                f"{train.padding:.1%} padding; {len(numbers[1]):,} more held out"
            )
        return Data(tokenizer, train, held_out, length, tokenizer.vocabulary, (), tuple(notes))

    def batch_shapes(self, model: ModelConfig, rows: int, length: int) -> Batch:
        batch = super().batch_shapes(model, rows, length)
        return batch | {"segments": batch["inputs"]}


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
    alone = dataclasses.replace(config, held_out_source="")  # or its records would come first
    return next(corpus.read(alone, Tally())).conversation is not None


def _read(config: DataConfig) -> tuple[Tokenizer, list[str], Corpus]:
    tokenizer, tally = tokenizers.of(config), Tally()
    if prepared.exists(config.source):
        tokenizer, chats = prepared.read_conversations(config, tokenizer)
        return tokenizer, Encoder(tokenizer).notes(), chats
    if config.source == sources.STDLIB or token_files.find(config.source):
        raise config.error("source", "has no conversations; give a file of them, such as .jsonl")
    with contextlib.ExitStack() as stack:
        temporary = [stack.enter_context(tempfile.TemporaryFile()) for _ in corpus.FILES]
        chats = corpus.write(config, tokenizer, temporary, tally)
    return tokenizer, tally.notes() + Encoder(tokenizer).notes(), chats
