"""From a run's config to its examples."""

import dataclasses
import tempfile

import numpy as np

from zoo.data import packing, prepared, tokenizers
from zoo.data.batches import Data
from zoo.data.config import DataConfig
from zoo.data.readers import sources, token_files
from zoo.data.readers.records import Tally
from zoo.data.streams import Stream
from zoo.data.tasks import labels as labelled
from zoo.data.tasks.masked import Examples, Marks, MaskedTokens, NextTokens
from zoo.data.tokenizers import Tokenizer
from zoo.errors import UserError
from zoo.models.config import ModelConfig


def load(
    config: DataConfig, length: int, model: ModelConfig | None = None, *, whole: bool = False
) -> Data:
    """The examples that `model` learns from; a GPT's by default.

    With `whole`, both sides are given as `held_out`, to evaluate on all of a source.
    """
    model, tally = model or ModelConfig(), Tally()
    tokenizer = tokenizers.load(config.tokenizer)
    if config.label_field or model.labels:
        return _labelled(config, tokenizer, model, length, whole)
    if config.pair_field:
        raise config.error("pair_field", "is for classifiers; set data.label_field too")
    tokenizer, train, held_out = _streams(config, tokenizer, model, tally)
    if whole:
        held_out = Stream([*train.spans, *held_out.spans], train.vocabulary)

    def examples(tokens: Stream) -> Examples:
        if not model.is_encoder:
            return NextTokens(tokens, length)
        dynamic, pairs = model.family == "roberta", model.predicts_next_sentence
        return MaskedTokens(tokens, length, Marks.of(tokenizer), config.mask_rate, dynamic, pairs)

    notes = tuple(tally.notes())
    data = Data(tokenizer, examples(train), examples(held_out), length, train.vocabulary, (), notes)
    if not len(data.held_out) or not (whole or len(data.train)):
        sizes = f"{len(train)} tokens to train on and {len(held_out)} held out, and each needs"
        sizes = f"{len(held_out)} tokens, and needs" if whole else sizes
        raise UserError(
            f"data.source={config.source} gives {sizes} over seq_len={length}; "
            "use more text or a shorter seq_len"
        )
    # Reading them checks their ids, before anything is written.
    _ = data.fingerprint, held_out.fingerprint
    return data


def _streams(
    config: DataConfig, tokenizer: Tokenizer, model: ModelConfig, tally: Tally
) -> tuple[Tokenizer, Stream, Stream]:
    is_default = tokenizer.name == tokenizers.BYTES
    if prepared.exists(config.source):
        if config.held_out_config:
            raise config.error("held_out_source", "must be given to prepare, not after it")
        own, train, held_out = prepared.read(config.source)
        if not is_default and own.digest != tokenizer.digest:
            raise UserError(
                f"{config.source} was prepared with another tokenizer than {config.tokenizer}; "
                f"prepare it again with --config.data.tokenizer={config.tokenizer}"
            )
        return own, train, held_out
    if token_files.find(config.source):
        vocabulary = model.vocabulary if is_default and model.vocabulary else tokenizer.vocabulary
        return tokenizer, *token_files.read(config, vocabulary)
    documents = sources.read(config, tally)
    return tokenizer, *packing.pack(
        documents, tokenizer, config.held_out, tempfile.TemporaryFile, tally
    )


def _labelled(
    config: DataConfig, tokenizer: Tokenizer, model: ModelConfig, length: int, whole: bool
) -> Data:
    if not model.is_encoder:
        raise config.error("label_field", "needs model.family=bert or roberta")
    config, tally = dataclasses.replace(config, label_field=config.label_field or "label"), Tally()
    train, held_out, labels, cut = labelled.read(config, tokenizer, model, length, tally)
    if whole:
        held_out = dataclasses.replace(train, table=np.concatenate([train.table, held_out.table]))
    if not len(held_out) or not (whole or len(train)):
        raise UserError(
            f"data.source={config.source} gives {len(train)} examples to train on and "
            f"{len(held_out)} held out; use more, or set data.held_out or data.held_out_source"
        )
    notes = tally.notes() + [f"Texts cut to seq_len={length}: {cut:,}"] * bool(cut)
    # So that a stray label, or a row of totals, shows as the class that it has become.
    counts = np.bincount((held_out if whole else train).table[:, 3], minlength=len(labels))
    shown = [f"{label} ({count:,})" for label, count in zip(labels[:20], counts, strict=False)]
    notes.append(f"{len(labels)} classes: {', '.join(shown)}{', ...' * (len(labels) > 20)}")
    return Data(tokenizer, train, held_out, length, tokenizer.vocabulary, labels, tuple(notes))
