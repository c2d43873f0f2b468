"""A model's shape."""

import dataclasses

from zoo.settings import Section


@dataclasses.dataclass(frozen=True)
class ModelConfig(Section):
    prefix = "model."

    family: str = "gpt"
    layers: int = 2
    width: int = 128
    heads: int = 4
    mlp_width: int = 0  # 0: four times the width
    vocabulary: int = 0  # 0: the tokenizer's
    max_length: int = 0  # 0: the run's seq_len
    positions: str = "rotary"
    tied_head: bool = True
    dropout: float = 0.0
    remat: str = "none"

    def check(self) -> None:
        self.require_one_of("family", ["gpt"])
        self.require_one_of("positions", ["learned", "rotary"])
        self.require_one_of("remat", ["none", "full"])
        self.require_at_least(1, "layers", "width", "heads")
        self.require_at_least(0, "mlp_width", "vocabulary", "max_length")
        self.require_fraction("dropout")
        if self.width % self.heads:
            raise self.error("width", f"must be a multiple of model.heads={self.heads}")
        if self.positions == "rotary" and self.head_width % 2:
            raise self.error(
                "width", f"must be a multiple of {2 * self.heads} for rotary positions"
            )

    @property
    def head_width(self) -> int:
        return self.width // self.heads

    def completed(self, vocabulary: int, length: int) -> "ModelConfig":
        """This config with a number for each 0."""
        if 0 < self.vocabulary < vocabulary:
            raise self.error("vocabulary", f"must be at least the tokenizer's {vocabulary}")
        return dataclasses.replace(
            self,
            mlp_width=self.mlp_width or 4 * self.width,
            vocabulary=self.vocabulary or vocabulary,
            max_length=self.max_length or length,
        )


# Keys that change how a model trains, and not what its weights mean.
TRAINING_KEYS = ("dropout", "remat")
