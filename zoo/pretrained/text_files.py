"""What an export holds beside its weights: the tokenizer, the chat template and the stop tokens."""

import dataclasses
import json
import pathlib

from zoo.data import tokenizers
from zoo.data.chat import templates
from zoo.data.chat.encoding import Encoder
from zoo.models import ModelConfig
from zoo.pretrained import generation, loading, origins


@dataclasses.dataclass(frozen=True)
class TextFiles:
    tokenizer: tokenizers.Tokenizer | None
    stated: generation.Generation
    template: str  # for a tokenizer that has none

    def write(self, folder: pathlib.Path, config: ModelConfig) -> None:
        if settings := self.stated.config:
            (folder / generation.THEIR_FILE).write_text(json.dumps(settings, indent=2) + "\n")
        if self.tokenizer:
            self.tokenizer.save(folder, config.traits, self.template)


def read(name: str, config: ModelConfig, tokenizer_name: str = "") -> TextFiles:
    """Those of the model called `name`, which is empty for one that was built from a config."""
    stated = generation.read(name) if name else generation.Generation()
    if not (tokenizer_name or (name and origins.read(name).tokenizer)):
        return TextFiles(None, stated, "")
    tokenizer = loading.tokenizer(name, tokenizer_name) if name else tokenizers.load(tokenizer_name)
    stated = stated.completed(tokenizer, config.is_encoder)
    if not stated.learned_chat:
        return TextFiles(tokenizer, stated, "")
    # The model that it began from may have said nothing of chat.
    stated = stated.stopping_at(Encoder(tokenizer).end_of_turn)
    return TextFiles(tokenizer, stated, templates.default(tokenizer))
