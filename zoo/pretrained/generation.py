"""What a published model says of its special ids and of generation. A workdir keeps a copy."""

import dataclasses
from typing import Any

from etils import epath

from zoo import tasks
from zoo.checkpoints import workdir
from zoo.config import Run
from zoo.data.tokenizers import Tokenizer
from zoo.errors import UserError
from zoo.models.sampling import RANGES
from zoo.pretrained import huggingface, origins
from zoo.runtime import hub

FILE, THEIR_FILE = "generation.json", "generation_config.json"
# The settings that `generate` has too, each with the range of its values.
_RANGES = RANGES | {"max_new_tokens": (1, 2**31)}
# The others that change what `transformers` writes, each with the value that changes nothing.
_UNUSED = {
    **dict.fromkeys(["num_beams", "typical_p", "guidance_scale"], 1),
    **dict.fromkeys(["no_repeat_ngram_size", "min_length", "min_new_tokens", "penalty_alpha"], 0),
    **dict.fromkeys(["epsilon_cutoff", "eta_cutoff", "top_h", "sequence_bias"], 0),
    **dict.fromkeys(["bad_words_ids", "suppress_tokens", "begin_suppress_tokens"], 0),
    **dict.fromkeys(["stop_strings", "forced_bos_token_id", "forced_eos_token_id"], 0),
}


@dataclasses.dataclass(frozen=True)
class Generation:
    """How a model's texts start and end, and how it draws them.

    Attributes:
      token_ids: the `*_token_id` keys of its `config.json`.
      config: its `generation_config.json`.
      learned_chat: whether a run of ours has trained it on conversations.
    """

    token_ids: dict[str, Any] = dataclasses.field(default_factory=dict)
    config: dict[str, Any] = dataclasses.field(default_factory=dict)
    learned_chat: bool = False

    @property
    def stops(self) -> list[int]:
        """The ids that end a text."""
        found = self.config.get("eos_token_id", self.token_ids.get("eos_token_id"))
        return [x for x in (found if isinstance(found, list) else [found]) if isinstance(x, int)]

    @property
    def unused(self) -> list[str]:
        """The settings that `transformers` acts on and `generate` leaves out."""
        return [key for key, idle in _UNUSED.items() if (self.config.get(key) or idle) != idle]

    def sampling(self) -> dict[str, Any]:
        """The model's own way to draw tokens, as far as it states one."""
        stated = {key: self.config[key] for key in _RANGES if self.config.get(key) is not None}
        for key, value in stated.items():
            least, most = _RANGES[key]
            if not (isinstance(value, int | float) and least <= value <= most):
                raise UserError(f"{THEIR_FILE} has {key}={value!r}; give {least:g} to {most:g}")
        if (draws := self.config.get("do_sample")) is None:
            return stated
        return {"temperature": 1, "top_k": 50, **stated} if draws else {**stated, "temperature": 0}

    def completed(self, tokenizer: Tokenizer, is_encoder: bool) -> "Generation":
        """With the tokenizer's ids, where the model has stated none."""
        end = tokenizer.end_of_document
        start = tokenizer.start if is_encoder else tokenizer.id_of("bos_token")
        ids = {"bos_token_id": end if start is None else start, "eos_token_id": end}
        padding = tokenizer.padding if is_encoder else tokenizer.id_of("pad_token")
        if padding is not None and (is_encoder or not self.token_ids):
            ids["pad_token_id"] = padding
        return dataclasses.replace(self, token_ids=ids | self.token_ids)

    def stopping_at(self, token: int | None) -> "Generation":
        if token is None or token in self.stops:
            return self
        config = {**(self.config or self.token_ids), "eos_token_id": [*self.stops, token]}
        config.pop("_from_model_config", None)  # it would let `config.json` win
        return dataclasses.replace(self, config=config)

    def save(self, root: epath.Path) -> None:
        """Keeps it in a workdir, since `init_from` may be gone by the time that it is needed."""
        if self != Generation() or (root / FILE).exists():
            workdir.write_json(root / FILE, dataclasses.asdict(self))


def at_start(run: Run) -> Generation:
    """What a new run's workdir is to keep."""
    stated = read(run.init_from) if run.init_from else Generation()
    learned_chat = stated.learned_chat or tasks.has_chat(run.data, run.model)
    return dataclasses.replace(stated, learned_chat=learned_chat)


def read(name: str) -> Generation:
    """That of a published model, or of the one that a run began from. Empty if there is none."""
    if huggingface.is_published(name):
        theirs = hub.read_json(hub.require(name, "config.json"))
        # A multimodal model may state its ids only for its text model, as Qwen3.5 does.
        inner = theirs.get("text_config") or {}
        stated = theirs | {key: value for key, value in inner.items() if theirs.get(key) is None}
        ids = {key: value for key, value in stated.items() if key.endswith("_token_id")}
        return Generation(ids, hub.optional_json(name, THEIR_FILE))
    if not (path := origins.locate(name).parent.parent / FILE).exists():
        return Generation()
    kept = hub.read_json(path)
    parts = kept.get("token_ids"), kept.get("config")
    if not all(isinstance(part, dict) for part in parts):
        raise UserError(f"{path} must have the objects token_ids and config; mend or delete it")
    return Generation(kept["token_ids"], kept["config"], bool(kept.get("learned_chat")))
