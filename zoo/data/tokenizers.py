"""Text to token ids and back: UTF-8 bytes, or a Hugging Face tokenizer."""

import functools
import hashlib
import json
import os
import pathlib
import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import tokenizers
from numpy.typing import NDArray
from tokenizers import processors

from zoo.data import tokenizer_files
from zoo.data.config import DataConfig
from zoo.errors import UserError
from zoo.models.family import Family
from zoo.runtime import hub

Ids = NDArray[np.integer]

BYTES = "bytes"
# UTF-8 never uses these bytes.
_SPECIAL_BYTES = {"<pad>": 0xFC, "<mask>": 0xFD, "<s>": 0xFE, "</s>": 0xFF}
_BYTE_TOKEN = re.compile(r"<0x[0-9A-Fa-f]{2}>")


class Tokenizer:
    """A Hugging Face tokenizer, with the ids of its special tokens: None for one that it lacks.

    `settings` is what `tokenizer_config.json` holds. `prefix` has the special ids that it puts
    before every text, such as `<s>`.
    """

    def __init__(self, name: str, inner: Any, settings: Mapping[str, Any]) -> None:
        inner.no_truncation()
        inner.no_padding()
        self.name, self._inner, self.settings = name, inner, dict(settings)
        self.template_file = ""  # where its chat template is from, if that is not its own
        self._guessed: dict[str, str] = {}  # the special tokens that `settings` doesn't name
        self.vocabulary: int = max(inner.get_vocab().values(), default=0) + 1
        ids = {role: self._special(role) for role in tokenizer_files.SPELLINGS}
        self.start, self.separator = ids["cls_token"], ids["sep_token"]
        self.mask, self.padding = ids["mask_token"], ids["pad_token"]
        end = self.separator if ids["eos_token"] is None else ids["eos_token"]
        if end is None:
            raise UserError(
                f"the tokenizer {name} has no token to end a document with; "
                "name one as eos_token in a tokenizer_config.json beside it"
            )
        self.end_of_document: int = end
        self._guessed.setdefault("eos_token", inner.id_to_token(end))
        self.prefix = _prefix(inner)
        if self.prefix:
            self._guessed["bos_token"] = "".join(map(inner.id_to_token, self.prefix))

    @functools.cached_property
    def special_tokens(self) -> dict[str, str]:
        """How the special tokens are spelled, by names such as `eos_token`."""
        extra = self.settings.get("extra_special_tokens")
        given = {key: value for key, value in self.settings.items() if key.endswith("_token")}
        named = {**given, **(extra if isinstance(extra, dict) else {})}
        spelled = {role: text for role, token in named.items() if (text := spelling(token))}
        # If the settings name any special token, we guess only these two. The tokenizer's author
        # left the others out, so it has none.
        roles = ("bos_token", "eos_token") if spelled else self._guessed
        return {role: text for role, text in self._guessed.items() if role in roles} | spelled

    @property
    def chat_templates(self) -> dict[str, str]:
        """The chat templates by name. A single one is called `default`."""
        found = self.settings.get("chat_template") or {}
        if isinstance(found, list) and all(isinstance(each, dict) for each in found):
            found = {each.get("name"): each.get("template") for each in found}
        named = found if isinstance(found, dict) else {"default": found}
        if not all(isinstance(text, str) for pair in named.items() for text in pair):
            raise UserError(
                f"the chat_template of {self.name} is no text, or list of named ones; mend it"
            )
        return named

    @property
    def suits_encoders(self) -> bool:
        """Whether it has a mask token, and ends every text with a separator."""
        return self.mask is not None and self._inner.encode("").ids[-1:] == [self.separator]

    def id_of(self, role: str) -> int | None:
        """The id of a special token, by a name such as `pad_token`."""
        token = self.special_tokens.get(role)
        return self._inner.token_to_id(token) if token else None

    def fits(self, vocabulary: int) -> bool:
        """Whether a model with that many ids can read its text.

        The small Gemma 3 models take no images, and lack their tokenizer's last id, for an image.
        """
        return self.vocabulary <= vocabulary + int(self.id_of("image_token") == vocabulary)

    def backend(self) -> Any:
        """A copy of the `tokenizers.Tokenizer`, for the caller to change."""
        return tokenizers.Tokenizer.from_str(self._inner.to_str())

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
            ids.pop()  # A special token at the end would say that the text is over.
        return ids or [self.end_of_document]

    def decode(self, tokens: Sequence[int]) -> str:
        return str(self._inner.decode([t for t in tokens if t < self.vocabulary]))

    def settled(self, tokens: Sequence[int]) -> str:
        """The start of `decode(tokens)` that no further token can change."""

        def is_open(token: int) -> bool:
            # A run of byte tokens is decoded as one, across special tokens too. A bad byte at its
            # end spoils the characters before it.
            return not self.decode([token]) or bool(
                _BYTE_TOKEN.fullmatch(self._inner.id_to_token(token))
            )

        end = len(tokens)
        while end and is_open(tokens[end - 1]):
            end -= 1
        # The start of a character decodes as the replacement character.
        return self.decode(tokens[:end]).rstrip("\ufffd")

    def spelled(self, tokens: Sequence[int]) -> str:
        """As `decode`, but with the special tokens."""
        return str(self._inner.decode(list(tokens), skip_special_tokens=False))

    def save(self, folder: pathlib.Path, family: Family | None = None, template: str = "") -> None:
        """Saves it for `transformers`, set to add special tokens if `family` is an encoder.

        `template` is the chat template to save if it has none.
        """
        inner = self.backend()
        settings = {"tokenizer_class": "PreTrainedTokenizerFast", **self.settings}
        guessed = self._guessed if family and family.is_encoder else self.special_tokens
        settings |= {role: text for role, text in guessed.items() if role not in settings}
        if template and not self.chat_templates:
            settings |= {"chat_template": template, "eos_token": self.special_tokens["eos_token"]}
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
        named = spelling(self.settings.get(role))
        for token in [named] if named else tokenizer_files.SPELLINGS[role]:
            if (found := self._inner.token_to_id(token)) is not None:
                self._guessed[role] = token
                return int(found)
        return None


def spelling(token: Any) -> str:
    """A token's text in the settings, where it may be an object; empty if there is none."""
    text = token.get("content") if isinstance(token, dict) else token
    return text if isinstance(text, str) else ""


def _prefix(inner: Any) -> list[int]:
    """The special ids that a tokenizer puts before every text."""
    # Around an empty text, the leading ids couldn't be told from the trailing ones. So we give the
    # post-processor a text of one id that no token has.
    text, unused = inner.encode("", add_special_tokens=False), 2**32 - 1
    text.pad(1, pad_id=unused)
    ids = list(inner.post_process(text).ids)
    return ids[: ids.index(unused)]


class ByteTokenizer(Tokenizer):
    """UTF-8 bytes. Four bytes that UTF-8 never uses are its special tokens."""

    def __init__(self) -> None:
        plain = {f"<0x{byte:02X}>": byte for byte in range(min(_SPECIAL_BYTES.values()))}
        model = tokenizers.models.BPE({**plain, **_SPECIAL_BYTES}, [], byte_fallback=True)
        inner = tokenizers.Tokenizer(model)  # We export this, but encode with NumPy for speed.
        inner.add_special_tokens(list(_SPECIAL_BYTES))
        inner.decoder = tokenizers.decoders.ByteFallback()
        super().__init__(BYTES, inner, {})

    def encode_all(self, texts: Sequence[str]) -> list[Ids]:
        return [np.frombuffer(text.encode(), np.uint8) for text in texts]

    def encode_prompt(self, text: str) -> list[int]:
        return list(text.encode()) or [self.end_of_document]

    def decode(self, tokens: Sequence[int]) -> str:
        return bytes(t for t in tokens if t < _SPECIAL_BYTES["<pad>"]).decode(errors="replace")

    def settled(self, tokens: Sequence[int]) -> str:
        return self.decode(tokens).rstrip("\ufffd")


def exists(name: str) -> bool:
    """Whether the model folder or repository `name` comes with a tokenizer."""
    return any(hub.find(name, file) for file in tokenizer_files.VOCABULARIES)


def from_config(config: DataConfig) -> Tokenizer:
    """The tokenizer that the `data.*` keys describe."""
    tokenizer = load(config.tokenizer, split_special_tokens=config.split_special_tokens)
    if config.chat_template:
        tokenizer.settings["chat_template"] = _template_in(config)
        tokenizer.template_file = config.chat_template
    return tokenizer


def _template_in(config: DataConfig) -> str:
    path = pathlib.Path(config.chat_template).expanduser()
    if not os.path.isfile(path):
        raise config.error("chat_template", "is no file; give the path of a Jinja template")
    try:
        source = path.read_text("utf-8-sig")
    except UnicodeDecodeError:
        raise config.error("chat_template", "isn't UTF-8 text; save it as that") from None
    if "messages" not in source or path.suffix.lower() == ".json":
        raise config.error("chat_template", "is no Jinja template that renders `messages`")
    return source


def load(name: str, *, split_special_tokens: bool = False) -> Tokenizer:
    """`bytes`, a `tokenizer.json`, a folder, or a name on the Hub."""
    tokenizer = ByteTokenizer() if name == BYTES else _from_files(name)
    tokenizer._inner.encode_special_tokens = split_special_tokens
    return tokenizer


def _from_files(name: str) -> Tokenizer:
    path, found = pathlib.Path(name).expanduser(), tokenizer_files.read(name)
    tokenizer = Tokenizer(str(path.resolve()) if path.exists() else name, *found)
    # This is our byte tokenizer, as exported. The original decodes partial characters better.
    is_bytes = tokenizer.vocabulary == 256 and tokenizer.digest == ByteTokenizer().digest
    return ByteTokenizer() if is_bytes and not tokenizer.chat_templates else tokenizer
