"""Where a run's data comes from."""

import dataclasses

from zoo.runtime.settings import Section


@dataclasses.dataclass(frozen=True)
class DataConfig(Section):
    prefix = "data."

    source: str = "stdlib"
    task: str = ""  # "": the one that suits the model and the fields
    tokenizer: str = "bytes"
    held_out: float = 0.1
    held_out_source: str = ""  # "": a share of source
    text_field: str = "text"
    pair_field: str = ""  # a classifier's second text
    label_field: str = ""  # set, it makes an encoder a classifier
    quoted: bool = True  # whether quotation marks in CSV and TSV enclose a field
    token_dtype: str = "uint16"  # of a .bin file with no index
    data_dir: str = ""  # TFDS's; "": its default
    split: str = "train"
    held_out_split: str = ""
    mask_rate: float = 0.15

    def check(self) -> None:
        self.require_one_of("token_dtype", ["uint16", "uint32"])
        for key in ("held_out", "mask_rate"):
            if not 0 < getattr(self, key) < 1:
                raise self.error(key, "must be a share between 0 and 1")
        if not self.source:
            raise self.error("source", "must be stdlib, a path, a glob or tfds:NAME")
        for key in ("tokenizer", "text_field", "split"):
            if not getattr(self, key):
                raise self.error(key, "must not be empty")
        if self.held_out_split and not (self.held_out_source or self.source).startswith("tfds:"):
            raise self.error("held_out_split", "is for tfds: sources; use data.held_out_source")

    @property
    def held_out_config(self) -> "DataConfig | None":
        """What to read as held-out data, if that is no share of `source`."""
        if not (self.held_out_source or self.held_out_split):
            return None
        return dataclasses.replace(
            self,
            source=self.held_out_source or self.source,
            split=self.held_out_split or self.split,
            held_out_source="",
            held_out_split="",
        )
