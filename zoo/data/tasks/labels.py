"""Classification: labelled texts, one to a row and padded. They are held in memory."""

import array
import dataclasses
import hashlib
import itertools
import re
import unicodedata
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from zoo.data import tokenizers
from zoo.data.batches import Batch, Data, Numbers
from zoo.data.config import DataConfig
from zoo.data.readers import sources
from zoo.data.readers.records import Record, Tally
from zoo.data.tasks.base import Score, Task, masks
from zoo.data.tasks.masked import SpecialTokens
from zoo.data.tokenizers import Ids, Tokenizer
from zoo.errors import UserError
from zoo.models import ModelConfig
from zoo.models.family import needing

_NUMBER = re.compile(r"[+-]?(\d{1,15}([.,]\d*)?|[.,]\d+)([eE][+-]?\d\d?)?")
# What data frames and spreadsheets write where a value is missing.
_MISSING = re.compile(r"NaN|nan|-?Infinity|-?inf|<NA>|#?N/A|n/a|#[A-Z/0]+[!?]")


@dataclasses.dataclass(frozen=True)
class LabelledTexts:
    ids: Ids  # all rows, end to end
    table: Numbers  # each row's start, length, start of its second segment, and class
    length: int
    padding: int

    def __len__(self) -> int:
        return len(self.table)

    def batch(self, rows: Numbers, epochs: Numbers, seed: int) -> Batch:
        starts, lengths, seconds, classes = self.table[rows].T[..., None]
        places = np.arange(self.length)
        mask = places < lengths
        inputs = np.where(mask, self.ids[starts + places * mask], self.padding)
        return {
            "inputs": inputs.astype(np.int32),
            "mask": mask,
            "segments": (mask & (places >= seconds)).astype(np.int32),
            "targets": classes[:, 0].astype(np.int32),
            "weights": np.ones(len(rows), np.float32),
        }

    def fingerprint(self) -> str:
        return hashlib.sha256(self.ids.tobytes() + self.table.tobytes()).hexdigest()


class Labels(Task):
    name = "labels"

    def suits(self, config: DataConfig, model: ModelConfig) -> bool:
        return bool(config.label_field or model.labels)

    def load(self, config: DataConfig, length: int, model: ModelConfig, whole: bool) -> Data:
        if not model.is_encoder:
            raise config.error("label_field", needing("is_encoder"))
        config = dataclasses.replace(config, label_field=config.label_field or "label")
        tokenizer, tally = tokenizers.load(config.tokenizer), Tally()
        train, held_out, labels, cut = _read(config, tokenizer, model, length, tally)
        if whole:
            every_row = np.concatenate([train.table, held_out.table])
            held_out = dataclasses.replace(train, table=every_row)
        if not len(held_out) or not (whole or len(train)):
            raise UserError(
                f"data.source={config.source} gives {len(train)} examples to train on and "
                f"{len(held_out)} held out; use more, or set data.held_out or data.held_out_source"
            )
        notes = tally.notes() + [f"Texts cut to seq_len={length}: {cut:,}"] * bool(cut)
        # List the classes, so that the user notices one made by a stray label or a row of totals.
        counts = np.bincount((held_out if whole else train).table[:, 3], minlength=len(labels))
        shown = [f"{label} ({count:,})" for label, count in zip(labels[:20], counts, strict=False)]
        notes.append(f"{len(labels)} classes: {', '.join(shown)}{', ...' * (len(labels) > 20)}")
        return Data(tokenizer, train, held_out, length, tokenizer.vocabulary, labels, tuple(notes))

    def batch_shapes(self, model: ModelConfig, rows: int, length: int) -> Batch:
        tokens = jax.ShapeDtypeStruct((rows, length), np.int32)
        classes = tokens.update(shape=[rows])
        batch = {"inputs": tokens, "segments": tokens, "mask": tokens.update(dtype=np.bool_)}
        return batch | {"targets": classes, "weights": classes.update(dtype=np.float32)}

    def scores(self, score: Score, model: Any, batch: Batch, key: Any) -> dict[str, Any]:
        return {"": score(model(batch["inputs"], key=key, **masks(batch)), batch["targets"])}

    def figures(self, means: dict[str, float]) -> dict[str, float]:
        return {"loss": means["loss"], **means}


TASKS = [Labels(is_default=True)]


def _read(
    config: DataConfig, tokenizer: Tokenizer, model: ModelConfig, length: int, tally: Tally
) -> tuple[LabelledTexts, LabelledTexts, tuple[str, ...], int]:
    """The training and the held-out examples, the classes' names, and how many texts were cut."""
    special = SpecialTokens.of(tokenizer)
    between = [special.separator] * model.traits.pair_separators if config.pair_field else []
    if (room := length - 2 - len(between)) < 2:
        raise UserError(f"seq_len={length} has no room beside the special tokens; raise it")
    ids, table, cut = array.array("i"), array.array("q"), 0
    seen: dict[str, tuple[str, int]] = {}
    records = sources.read(config, tally)
    while group := list(itertools.islice(records, 512)):
        firsts = tokenizer.encode_all([record.text for record in group])
        seconds = tokenizer.encode_all([record.pair for record in group])
        for record, first, second in zip(group, firsts, seconds, strict=True):
            cut += len(first) + len(second) > room
            # The longer text is truncated first.
            first = first[: max(room - len(second), -(-room // 2))]
            head = [special.start, *first.tolist(), *between]
            row = [*head, *second[: room - len(first)].tolist(), special.separator]
            boundary = len(head) if between and model.traits.segments > 1 else length
            split = sources.is_held_out(record, config.held_out)
            table.extend([len(ids), len(row), boundary, _label(record, seen), split])
            ids.extend(row)
    names, classes = _classes([name for name, _ in seen.values()], model.labels)
    rows = np.array(table).reshape(-1, 5)
    rows[:, 3] = np.array(classes)[rows[:, 3]]
    train, held_out = (
        LabelledTexts(np.asarray(ids), rows[rows[:, 4] == split, :4], length, special.padding)
        for split in (0, 1)
    )
    return train, held_out, names, cut


def _label(record: Record, seen: dict[str, tuple[str, int]]) -> int:
    """Checks a record's label, and returns its index in order of first appearance."""
    name = unicodedata.normalize("NFKC", record.label).strip()
    if not name:
        raise UserError(f"{record.place}: no label; add one, or leave the record out")
    if _MISSING.fullmatch(name):
        raise UserError(
            f"{record.place}: the label {name!r} stands for a missing value; leave the record "
            "out, or give its class another name"
        )
    if _NUMBER.fullmatch(name):  # spreadsheets and data frames write 1 as 1.0 or 1E+00
        value = float(name.replace(",", "."))
        if not value.is_integer():
            raise UserError(f"{record.place}: the label {name} is no class; give whole numbers")
        name = str(int(value))
    first, number = seen.setdefault(name.casefold().rstrip("."), (name, len(seen)))
    if first != name:
        raise UserError(f"{record.place}: the label {name!r} was {first!r} above; spell it one way")
    return number


def _classes(found: list[str], known: Sequence[str]) -> tuple[tuple[str, ...], list[int]]:
    """The class names, and the index of each label in `found`.

    The model's `known` classes are kept if all labels are their names, or all their indices.
    """
    for spellings in ([name.casefold() for name in known], list(map(str, range(len(known))))):
        if all(name.casefold() in spellings for name in found):
            return tuple(known), [spellings.index(name.casefold()) for name in found]
    if len(found) < 2:
        raise UserError(f"every record has the label {found[0]!r}; check data.label_field")
    numeric = all(re.fullmatch(r"-?\d{1,18}", name) for name in found)
    names = sorted(found, key=int) if numeric else sorted(found, key=str.casefold)
    numbers = {name: number for number, name in enumerate(names)}
    return tuple(names), [numbers[name] for name in found]
