"""Text models that are published inside a multimodal one, whose other parts are left behind."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

from zoo.models.family import Architecture

_TIED = "tie_word_embeddings"


def without(*towers: str) -> Callable[[str], str | None]:
    """An `Architecture.rename` that ignores the modules `towers`, and unnests the text model."""

    def rename(name: str) -> str | None:
        is_in_a_tower = name.removeprefix("model.").partition(".")[0] in towers
        return None if is_in_a_tower else name.replace("language_model.", "")

    return rename


def around(text: Architecture, *, loads_whole: bool) -> Architecture:
    """The multimodal type that has `text` as its `text_config`.

    `loads_whole` says whether `AutoModelForCausalLM` gives the whole model, and not the text model
    alone. PEFT's names and the default of `tie_word_embeddings` follow from that.
    """

    def read(theirs: Mapping[str, Any]) -> dict[str, Any]:
        inner = {**dict(text.keys.values()), **(theirs.get("text_config") or {})}
        tied = theirs.get(_TIED, None if loads_whole else inner.get(_TIED))
        outer = {"architectures": theirs.get("architectures"), _TIED: tied}
        return {**inner, **text.read(inner), **outer}

    whole = text.classes[0].replace("CausalLM", "ConditionalGeneration")
    return dataclasses.replace(
        text,
        model_type=text.model_type.removesuffix("_text"),
        classes=(whole,) if loads_whole else (whole, *text.classes),
        read=read,
        nested_in="model.language_model" if loads_whole else "",
    )
