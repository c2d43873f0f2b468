"""The `data.*` config keys."""

import dataclasses

from zoo.errors import UserError
from zoo.runtime.settings import Section


@dataclasses.dataclass(frozen=True)
class DataConfig(Section):
    """Where a run's data comes from: the `data.*` keys. docs/data.md describes the formats.

    Attributes:
      source: a file, a folder, a glob, `tfds:NAME`, or `stdlib` for Python's own source files.
      task: the name of a `Task`; empty for the one that suits the model and the fields.
      tokenizer: `bytes`, a `tokenizer.json`, a folder or a Hugging Face name.
      held_out: the fraction of `source` to hold out for evaluation.
      held_out_source: a separate source to evaluate on, in place of that fraction.
      text_field: the column or JSON key that holds the text.
      pair_field: the one that holds a classifier's second text.
      label_field: the one that holds the label. Setting it makes an encoder a classifier.
      quoted: whether quotation marks in CSV and TSV enclose a field.
      token_dtype: the type of the ids in a `.bin` file that has no index.
      data_dir: the folder of TensorFlow Datasets (TFDS); empty for its default.
      split: the TFDS split to train on.
      held_out_split: the TFDS split to evaluate on.
      mask_rate: the fraction of tokens that masked-token prediction chooses.
      prompt_field: the column or JSON key that holds a user's turn.
      completion_field: the one that holds the assistant's answer to it.
      split_special_tokens: whether a literal special token in a text, such as `<s>`, is text.
      legacy: whether to read as version 0.1.0 did. A run that began so resumes so by itself.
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
    legacy: bool = False

    def check(self) -> None:
        """Raises a `UserError` for an invalid key."""
        self.require_one_of("token_dtype", ["uint16", "uint32"])
        for key in ("held_out", "mask_rate"):
            if not 0 < getattr(self, key) < 1:
                raise self.error(key, "must be a share between 0 and 1")
        if not self.source:
            raise self.error("source", "must be stdlib, a path, a glob or tfds:NAME")
        for key in ("tokenizer", "text_field", "split"):
            if not getattr(self, key):
                raise self.error(key, "must not be empty")
        if bool(self.prompt_field) != bool(self.completion_field):
            raise UserError("data.prompt_field and data.completion_field go together; set both")
        if self.held_out_split and not (self.held_out_source or self.source).startswith("tfds:"):
            raise self.error("held_out_split", "is for tfds: sources; use data.held_out_source")

    @property
    def held_out_config(self) -> "DataConfig | None":
        """The config that reads a separate held-out source or split; None if there is none."""
        if not (self.held_out_source or self.held_out_split):
            return None
        return dataclasses.replace(
            self,
            source=self.held_out_source or self.source,
            split=self.held_out_split or self.split,
            held_out_source="",
            held_out_split="",
        )
