"""Text to token ids and back: UTF-8 bytes, or a Hugging Face tokenizer."""

import functools
import hashlib
import json
import pathlib
import tempfile
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import tokenizers
from etils import epath
from numpy.typing import NDArray
from tokenizers import processors

from zoo.errors import UserError
from zoo.models.family import Family
from zoo.runtime import hub

Ids = NDArray[np.integer]

BYTES = "bytes"
# Bytes that UTF-8 never uses.
_SPECIAL_BYTES = {"<pad>": 0xFC, "<mask>": 0xFD, "<s>": 0xFE, "</s>": 0xFF}
# The usual spellings, for a tokenizer whose config names none.
_ROLES = {
    "eos_token": ("<|endoftext|>", "</s>", "[SEP]"),
    "cls_token": ("[CLS]", "<s>"),
    "sep_token": ("[SEP]", "</s>"),
    "mask_token": ("[MASK]", "<mask>"),
    "pad_token": ("[PAD]", "<pad>"),
    "unk_token": ("[UNK]", "<unk>"),
}
_VOCABULARY_FILES = ("tokenizer.json", "vocab.txt", "vocab.json", "tokenizer.model")


class Tokenizer:
    """A Hugging Face tokenizer, with the ids of its special tokens: None for one that it lacks.

    `settings` is what `tokenizer_config.json` holds.
    """

    def __init__(self, name: str, inner: Any, settings: Mapping[str, Any]) -> None:
        inner.no_truncation()
        inner.no_padding()
        self.name, self._inner, self._settings = name, inner, dict(settings)
        self.vocabulary: int = max(inner.get_vocab().values(), default=0) + 1
        ids = {role: self._special(role) for role in _ROLES}
        self.start, self.separator = ids["cls_token"], ids["sep_token"]
        self.mask, self.padding = ids["mask_token"], ids["pad_token"]
        end = self.separator if ids["eos_token"] is None else ids["eos_token"]
        if end is None:
            raise UserError(
                f"the tokenizer {name} has no token to end a document with; "
                "name one as eos_token in a tokenizer_config.json beside it"
            )
        self.end_of_document: int = end

    @functools.cached_property
    def digest(self) -> str:
        """A hash of the vocabulary, which is equal for tokenizers whose ids mean the same."""
        listed = json.dumps(sorted(self._inner.get_vocab().items()))
        return hashlib.sha256(listed.encode()).hexdigest()

    def encode(self, text: str) -> Ids:
        """The ids of `text`, with no special tokens added."""
        return self.encode_all([text])[0]

    def encode_all(self, texts: Sequence[str]) -> list[Ids]:
        encoded = self._inner.encode_batch_fast(list(texts), add_special_tokens=False)
        return [np.array(each.ids, np.uint32) for each in encoded]

    def encode_prompt(self, text: str) -> list[int]:
        """The ids of `text`, after the special token that the model expects first, if any."""
        encoded = self._inner.encode(text)
        ids = list(encoded.ids)
        if text and encoded.special_tokens_mask[-1:] == [1]:
            ids.pop()  # a special token at the end would say that the text is over
        return ids or [self.end_of_document]

    def decode(self, tokens: Sequence[int]) -> str:
        return str(self._inner.decode([t for t in tokens if t < self.vocabulary]))

    def save(self, folder: pathlib.Path, family: Family | None = None) -> None:
        """Saves it for `transformers`, set to add special tokens if `family` is an encoder."""
        inner: Any = tokenizers.Tokenizer.from_str(self._inner.to_str())
        settings = {"tokenizer_class": "PreTrainedTokenizerFast", **self._settings}
        if family and family.is_encoder and inner.post_processor is None:
            ends: list[Any] = [self.start, self.separator]
            first, last = ((inner.id_to_token(n), n) for n in ends)
            is_bert = family.pair_separators == 1
            kind = processors.BertProcessing if is_bert else processors.RobertaProcessing
            inner.post_processor = kind(last, first)
        if family and family.segments > 1:
            settings["model_input_names"] = ["input_ids", "token_type_ids", "attention_mask"]
        folder.mkdir(exist_ok=True)
        (folder / "tokenizer_config.json").write_text(json.dumps(settings, indent=2) + "\n")
        inner.save(str(folder / "tokenizer.json"))

    def _special(self, role: str) -> int | None:
        named = self._settings.get(role)
        named = named.get("content") if isinstance(named, dict) else named
        for token in [named] if isinstance(named, str) else _ROLES[role]:
            if (found := self._inner.token_to_id(token)) is not None:
                self._settings[role] = token
                return int(found)
        return None


class ByteTokenizer(Tokenizer):
    """UTF-8 bytes. Four bytes that UTF-8 never uses are its special tokens."""

    def __init__(self) -> None:
        plain = {f"<0x{byte:02X}>": byte for byte in range(min(_SPECIAL_BYTES.values()))}
        model = tokenizers.models.BPE({**plain, **_SPECIAL_BYTES}, [], byte_fallback=True)
        inner = tokenizers.Tokenizer(model)  # only to be saved: NumPy is much faster
        inner.add_special_tokens(list(_SPECIAL_BYTES))
        inner.decoder = tokenizers.decoders.ByteFallback()
        super().__init__(BYTES, inner, {})

    def encode_all(self, texts: Sequence[str]) -> list[Ids]:
        return [np.frombuffer(text.encode(), np.uint8) for text in texts]

    def encode_prompt(self, text: str) -> list[int]:
        return list(text.encode()) or [self.end_of_document]

    def decode(self, tokens: Sequence[int]) -> str:
        return bytes(t for t in tokens if t < _SPECIAL_BYTES["<pad>"]).decode(errors="replace")


def exists(name: str) -> bool:
    """Whether the model folder or repository `name` comes with a tokenizer."""
    return any(hub.find(name, file) for file in _VOCABULARY_FILES)


def load(name: str) -> Tokenizer:
    """`bytes`, a `tokenizer.json`, a folder, or a name on the Hub."""
    if name == BYTES:
        return ByteTokenizer()
    if "://" in name:
        return _from_bucket(name)
    path = pathlib.Path(name).expanduser()
    place = str(path.parent) if path.is_file() else name
    whole = path if path.is_file() else hub.find(place, "tokenizer.json")
    settings: dict[str, Any] = {}
    for file in ("special_tokens_map.json", "tokenizer_config.json"):
        if found := hub.find(place, file):
            settings.update({k: v for k, v in hub.read_json(found).items() if v is not None})
    if template := hub.find(place, "chat_template.jinja"):
        settings["chat_template"] = template.read_text("utf-8")
    try:
        inner = tokenizers.Tokenizer.from_file(str(whole)) if whole else _legacy(place, settings)
    except UserError:
        raise
    except Exception as error:  # the library raises nothing narrower
        raise UserError(f"the tokenizer {name} can't be read ({error}); fetch it again") from None
    tokenizer = Tokenizer(str(path.resolve()) if path.exists() else name, inner, settings)
    # This is our byte tokenizer, as exported. The original decodes partial characters better.
    if tokenizer.vocabulary == 256 and tokenizer.digest == ByteTokenizer().digest:
        return ByteTokenizer()
    return tokenizer


def _from_bucket(name: str) -> Tokenizer:
    """Loads the copy of a tokenizer that a workdir in a bucket holds."""
    if not (name.startswith("gs://") and (epath.Path(name) / "tokenizer.json").exists()):
        raise UserError(f"{name} is no gs:// folder with a tokenizer.json; set data.tokenizer")
    with tempfile.TemporaryDirectory() as folder:
        for file in ("tokenizer.json", "tokenizer_config.json"):
            if (remote := epath.Path(name) / file).exists():
                pathlib.Path(folder, file).write_bytes(remote.read_bytes())
        tokenizer = load(folder)
    tokenizer.name = tokenizer.name if tokenizer.name == BYTES else name
    return tokenizer


def _legacy(place: str, settings: Mapping[str, Any]) -> Any:
    """BERT's or GPT-2's tokenizer, from the files that came before `tokenizer.json`."""
    if words := hub.find(place, "vocab.txt"):
        built = tokenizers.BertWordPieceTokenizer(
            str(words),
            lowercase=settings.get("do_lower_case", True),
            strip_accents=settings.get("strip_accents"),
        )
    elif pieces := hub.find(place, "vocab.json"):
        built = tokenizers.ByteLevelBPETokenizer(
            str(pieces),
            str(hub.require(place, "merges.txt")),
            add_prefix_space=settings.get("add_prefix_space", False),
        )
        usual = {token for spellings in _ROLES.values() for token in spellings}
        built.add_special_tokens(sorted(usual & set(built.get_vocab())))
    else:
        raise UserError(
            f"found no tokenizer.json for {place}; set data.tokenizer to bytes, or to a folder or "
            "Hugging Face name with one (save_pretrained in transformers converts tokenizer.model)"
        )
    return tokenizers.Tokenizer.from_str(built.to_str())
