"""An export's model card. It names no path and no data, since those may be private."""

import dataclasses
import math
import re
import string
from collections.abc import Mapping, Sequence
from typing import Any

from huggingface_hub import EvalResult, ModelCard, ModelCardData

from zoo.models import ModelConfig
from zoo.pretrained import credits

GGUF, PEFT, TRANSFORMERS = "gguf", "peft", "transformers"
# The keys of `Card.losses`, each with its label.
LOSSES = {
    "run": "Held-out loss in training",
    "before": "Held-out loss before rounding",
    "after": "Held-out loss after rounding",
}


@dataclasses.dataclass(frozen=True)
class Card:
    """What a card says.

    Attributes:
      library: what loads the export.
      formats: the formats that its weights are rounded to.
      dtype: that of its other weights.
      notes: sentences of our own, for those who use it.
      licence_files: the names of the copies of `credit.files`.
    """

    config: ModelConfig
    credit: credits.Credit
    library: str
    formats: Sequence[str]
    dtype: str
    notes: Sequence[str] = ()
    licence_files: Mapping[str, str] = dataclasses.field(default_factory=dict)
    losses: Mapping[str, float] = dataclasses.field(default_factory=dict)

    def text(self) -> str:
        """The card, as Markdown with front matter."""
        losses = {LOSSES[key]: round(x, 4) for key, x in self.losses.items() if math.isfinite(x)}
        rows = {**self._facts(), **{label: f"{loss:.4f}" for label, loss in losses.items()}}
        table = ["| | |", "| --- | --- |", *(f"| {key} | {x} |" for key, x in rows.items() if x)]
        parts = [f"# {_escaped(self._title)}", "\n".join(table), *(f"{x}." for x in self.notes)]
        card = ModelCard("---\n{}\n---\n\n" + "\n\n".join(parts) + "\n")
        card.data = self._front_matter(losses)
        return str(card)

    @property
    def _title(self) -> str:
        name = self.credit.base.rpartition("/")[2] or f"A {self.config.family} model"
        if self.library == PEFT:
            return f"{name}: a LoRA adapter"
        tuned = ", fine-tuned" if self.credit.base and self.credit.is_tuned else ""
        return f"{name}{tuned}, in {' and '.join(self.formats) or self.dtype}"

    @property
    def _task(self) -> str:
        if self.config.labels:
            return "text-classification"
        return "fill-mask" if self.config.is_encoder else "text-generation"

    def _facts(self) -> dict[str, str]:
        credit = self.credit
        licence = credit.licence.get("license_name") or credit.licence.get("license", "")
        names = [licence] if isinstance(licence, str) else licence
        others = f", and the rest in {self.dtype}" if self.formats else self.dtype
        return {
            "Base model": _escaped(credit.base),
            "Its revision": credit.revision,
            "Its licence": _escaped(", ".join(names)),
            "Licence files": _escaped(", ".join(self.licence_files.values())),
            "Weights": " and ".join(self.formats) + others,
        }

    def _front_matter(self, losses: Mapping[str, float]) -> ModelCardData:
        credit, tags = self.credit, [credits.TAG, *self.formats]
        keys: dict[str, Any] = dict(credit.licence)
        if (link := str(keys.get("license_link"))) in self.licence_files:
            keys["license_link"] = self.licence_files[link]
        if self.library == TRANSFORMERS and self.formats:
            tags.append("compressed-tensors")
        if credit.base:
            keys |= {"base_model": credit.base, credits.REVISION: credit.revision or None}
            keys["base_model_relation"] = self._relation
        results = [
            EvalResult(self._task, "held-out", "Held-out data", "loss", loss, metric_name=label)
            for label, loss in losses.items()
        ]
        if results:
            keys |= {"model_name": self._title, "eval_results": results}
        return ModelCardData(library_name=self.library, pipeline_tag=self._task, tags=tags, **keys)

    @property
    def _relation(self) -> str | None:
        if self.library == PEFT:
            return "adapter"
        if self.credit.is_tuned:
            return "finetune"
        return "quantized" if self.formats else None


def _escaped(text: str) -> str:
    """`text` on one line, with no mark that Markdown or HTML would act on."""
    marks = re.escape("".join(set(string.punctuation) - set(",-./")))
    printable = "".join(each if each.isprintable() else " " for each in text)
    return re.sub(f"[{marks}]", r"\\\g<0>", printable)
