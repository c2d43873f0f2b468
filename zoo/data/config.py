"""The `data.*` config keys."""

import dataclasses
import datetime
import math
import os
import pathlib

from zoo.errors import UserError
from zoo.runtime import hub
from zoo.runtime.settings import Section

# A held-out source gets this as its `split`. It stands for whichever split suits evaluation best.
HELD_OUT = "<held out>"
# With this as its `task`, a config reads prompts, which need no answer.
PROMPTS = "<prompts>"
PREFERENCE = "preference"  # the `task` that reads pairs of a chosen and a rejected answer
MANIFEST = "prepared.json"  # the file by which a prepared folder is known


@dataclasses.dataclass(frozen=True)
class DataConfig(Section):
    """Where a run's data comes from: the `data.*` keys. docs/data.md describes the formats.

    Attributes:
      source: a file, a folder, a glob, `hf:NAME`, `tfds:NAME`, or `stdlib` for Python's library.
      task: the name of a `Task`; empty for the one that suits the model and the fields.
      tokenizer: `bytes`, a `tokenizer.json`, a folder or a Hugging Face name.
      held_out: the fraction of `source` to hold out, if it has no validation split; 0 for none.
      held_out_source: a separate source to evaluate on, in place of that fraction.
      text_field: the column or JSON key that holds the text.
      pair_field: the one that holds a classifier's second text.
      label_field: the one that holds the label. Setting it makes an encoder a classifier.
      quoted: whether quotation marks in CSV and TSV enclose a field. A TSV that has whole rows
        only if they don't is read so.
      token_dtype: the type of the ids in a `.bin` file that has no index.
      data_dir: the folder of TensorFlow Datasets (TFDS); empty for its default.
      split: the split to train on, of a folder, a glob, or a set from the Hub or TFDS.
      held_out_split: the split to evaluate on.
      mask_rate: the fraction of tokens that masked-token prediction chooses.
      prompt_field: the column or JSON key that holds a user's turn.
      completion_field: the one that holds the assistant's answer to it.
      split_special_tokens: whether a literal special token in a text, such as `<s>`, is text.
      columns: the names of the columns of a CSV or TSV that has no header, with commas between.
      always_quoted: whether quotation marks enclose a TSV's fields, even if it could be read
        either way.
      weights: each source's share of the examples, as `3,1`. With it, `source` names several,
        with commas between.
      date: the day that a chat template is told it is, as 2025-01-31; empty for today.
      chat_template: a Jinja file to render conversations with; empty for the tokenizer's template.
      ignored_fields: the fields of a conversation's record not to read, with commas between.
      chosen_field: the column or JSON key that holds a pair's better answer.
      rejected_field: the one that holds its worse answer.
    """

    prefix = "data."

    source: str = "stdlib"
    tokenizer: str = "bytes"
    held_out: float = 0.1
    held_out_source: str = ""
    text_field: str = "text"
    pair_field: str = ""
    label_field: str = ""
    quoted: bool = True
    token_dtype: str = "uint16"
    data_dir: str = ""
    split: str = "train"
    held_out_split: str = ""
    mask_rate: float = 0.15
    task: str = ""
    prompt_field: str = ""
    completion_field: str = ""
    split_special_tokens: bool = False
    columns: str = ""
    always_quoted: bool = False
    weights: str = ""
    date: str = ""
    chat_template: str = ""
    ignored_fields: str = ""
    chosen_field: str = "chosen"
    rejected_field: str = "rejected"

    def __post_init__(self) -> None:
        """Takes a config file's lists for the keys that hold several values."""
        if isinstance(self.source, list | tuple) and len(self.source) > 1 and not self.weights:
            raise self.error("source", "is several sources; give each a weight in data.weights")
        for key in ("source", "columns", "weights", "ignored_fields"):
            if isinstance(values := getattr(self, key), list | tuple):
                object.__setattr__(self, key, ",".join(map(str, values)))
        super().__post_init__()

    def check(self) -> None:
        """Raises a `UserError` for an invalid key."""
        self.require_one_of("token_dtype", ["uint16", "uint32"])
        if not 0 <= self.held_out < 1:
            raise self.error("held_out", "must be a share between 0 and 1, or 0 for none")
        if not 0 < self.mask_rate < 1:
            raise self.error("mask_rate", "must be a share between 0 and 1")
        if not self.source:
            raise self.error("source", "must be stdlib, a path, a glob, hf:NAME or tfds:NAME")
        for key in ("tokenizer", "text_field", "split", "chosen_field", "rejected_field"):
            if not getattr(self, key):
                raise self.error(key, "must not be empty")
        if self.task == PREFERENCE:
            if self.completion_field:
                raise self.error("completion_field", "isn't for pairs; set data.chosen_field")
        elif bool(self.prompt_field) != bool(self.completion_field):
            raise UserError("data.prompt_field and data.completion_field go together; set both")
        if self.always_quoted and not self.quoted:
            raise self.error("always_quoted", "contradicts data.quoted=false; set only one")
        try:
            if self.date:
                datetime.date.fromisoformat(self.date)
        except ValueError:
            raise self.error("date", "must look like 2025-01-31") from None
        if self.weights:
            self._check_mix()
        if self.held_out_split and not any(map(self._has_splits, self._sources)):
            raise self.error(
                "held_out_split", "is for a folder, hf: or tfds:; use data.held_out_source"
            )

    def _check_mix(self) -> None:
        try:
            weights = [float(weight) for weight in self.weights.split(",")]
        except ValueError:
            weights = [math.nan]
        if not all(0 < weight < math.inf for weight in weights):
            raise self.error("weights", "must be numbers above 0, with commas between, as 3,1")
        if len(weights) != len(self._sources) or not all(self._sources):
            raise self.error(
                "weights",
                f"doesn't fit data.source={self.source}; give a weight for each source, with "
                "commas between both, or data.weights='' for a single source",
            )

    @property
    def day(self) -> datetime.date:
        """`date`; by default the day on which a prepared source was rendered, or else today."""
        date, manifest = self.date, os.path.join(os.path.expanduser(self.source), MANIFEST)
        if not date and os.path.isfile(manifest):
            date = hub.read_json(pathlib.Path(manifest)).get("settings", {}).get("date")
        return datetime.date.fromisoformat(date) if date else datetime.date.today()

    @property
    def _sources(self) -> list[str]:
        return [each.strip() for each in self.source.split(",")] if self.weights else [self.source]

    def _has_splits(self, source: str) -> bool:
        source = self.held_out_source or source
        # A mix's folders may have no splits, so in a mix only `hf:` and `tfds:` sources count.
        is_folder = not self.weights and os.path.isdir(os.path.expanduser(source))
        return is_folder or source.startswith(("tfds:", "hf:"))

    @property
    def parts(self) -> "list[tuple[DataConfig, float]]":
        """The config that reads each source of a mix alone, and its weight."""
        parts = []
        for source, weight in zip(self._sources, (self.weights or "1").split(","), strict=True):
            split = self.held_out_split if self._has_splits(source) else ""
            part = dataclasses.replace(self, source=source, weights="", held_out_split=split)
            parts.append((part, float(weight)))
        return parts

    @property
    def holds_out(self) -> bool:
        """Whether any data is to be held out."""
        return bool(self.held_out or self.held_out_config)

    @property
    def takes_validation_split(self) -> bool:
        """Whether a source's validation split, if it has one, is the held-out data."""
        return bool(self.held_out) and not self.held_out_config

    @property
    def held_out_config(self) -> "DataConfig | None":
        """The config that reads a separate held-out source or split; None if there is none."""
        if not (self.held_out_source or self.held_out_split):
            return None
        usual = self.split if self.held_out_source.startswith("tfds:") else HELD_OUT
        return dataclasses.replace(
            self,
            source=self.held_out_source or self.source,
            split=self.held_out_split or usual,
            held_out_source="",
            held_out_split="",
            weights="" if self.held_out_source else self.weights,
        )
