"""Where a run's data comes from."""

import dataclasses

from zoo.settings import Section


@dataclasses.dataclass(frozen=True)
class DataConfig(Section):
    prefix = "data."

    source: str = "stdlib"
    tokenizer: str = "bytes"
    held_out: float = 0.1

    def check(self) -> None:
        self.require_one_of("tokenizer", ["bytes"])
        if not 0 < self.held_out < 1:
            raise self.error("held_out", "must be a share between 0 and 1")
        if not self.source:
            raise self.error("source", "must be stdlib or a path")
