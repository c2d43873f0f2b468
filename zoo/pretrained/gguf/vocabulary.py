"""What a GGUF file says of text: its tokens, chat templates, stop tokens and sampling.

The tokenizer is taken as `transformers` sets it up, which is how our runs read conversations.
"""

import datetime
import json
import re
from collections.abc import Mapping
from typing import Any

from gguf import TokenType
from gguf.vocab import bytes_to_unicode

from zoo.data.chat import pipeline, templates
from zoo.data.readers.records import Conversation
from zoo.data.tokenizers import Tokenizer
from zoo.errors import UserError
from zoo.pretrained.generation import Generation
from zoo.pretrained.gguf import splitting
from zoo.pretrained.gguf.architectures import Settings
from zoo.pretrained.gguf.splitting import SPACE, NoEqualError

_BYTE_TOKEN = re.compile(r"<0x([0-9A-F]{2})>")
# llama.cpp hides special tokens from its own parser of answers, which needs these of Gemma 4.
_MARKUP = re.compile(r'<\|(channel|tool_call|tool_response|"\|)>|<(channel|tool_\w+)\|>')
_STOP_KEYS = ("eot_token_id", "eom_token_id")
_TURNS = [{"role": role, "content": "Hello"} for role in ("user", "assistant", "user")]


class Vocabulary:
    """A tokenizer in GGUF's terms, for a model of `size` ids. Refuses one that llama.cpp lacks.

    Attributes:
      settings: the file's keys for it.
      warnings: where llama.cpp will still read a text in another way.
    """

    def __init__(self, tokenizer: Tokenizer, size: int) -> None:
        inner = pipeline.template_tokenizer(tokenizer)
        learned = inner.get_vocab_size(with_added_tokens=False)
        if learned > size or tokenizer.end_of_document >= size:
            raise UserError(
                f"the tokenizer {tokenizer.name} has {tokenizer.vocabulary} ids, and the model "
                f"only {size}; give the model's own as --tokenizer"
            )
        # An added token may lie beyond the model's ids, as the small Gemma 3's for images does.
        self._added = {n: x for n, x in inner.get_added_tokens_decoder().items() if n < size}
        self._tokenizer = tokenizer
        self._tokens = [f"[PAD{number}]" for number in range(size)]
        self._types = [TokenType.UNUSED] * size
        for token, number in inner.get_vocab().items():
            if number < size:
                self._tokens[number], self._types[number] = token, TokenType.NORMAL
        for number, added in self._added.items():
            is_hidden = added.special and not _MARKUP.fullmatch(added.content)
            self._types[number] = TokenType.CONTROL if is_hidden else TokenType.USER_DEFINED
        self.warnings = []
        if odd := [x for x in self._added.values() if x.lstrip or x.rstrip or x.single_word]:
            self.warnings.append(
                f"llama.cpp ignores lstrip, rstrip and single_word, which {odd[0].content} has"
            )
        try:
            own = self._model(json.loads(inner.to_str()))
            if len(tokenizer.prefix) > 1:
                raise NoEqualError("start of several special tokens")
        except NoEqualError as error:
            raise UserError(
                f"the tokenizer {tokenizer.name} can't be exported to GGUF, since llama.cpp has no "
                f"equal of its {error}; export a folder"
            ) from None
        start = tokenizer.prefix[0] if tokenizer.prefix else tokenizer.id_of("bos_token")
        self.settings: Settings = {
            **own,
            "token_list": self._tokens,
            "token_types": self._types,
            # llama.cpp gives these two to the chat template, and has a default for each.
            "bos_token_id": tokenizer.end_of_document if start is None else start,
            "eos_token_id": tokenizer.end_of_document,
            "unk_token_id": tokenizer.id_of("unk_token"),
            "pad_token_id": tokenizer.id_of("pad_token"),
            "add_bos_token": bool(tokenizer.prefix),
            "add_eos_token": False,
        }

    def _model(self, definition: Mapping[str, Any]) -> Settings:
        model, stated = definition["model"], splitting.steps(definition)
        if (steps := [step for step in stated if step["type"] != "NFC"]) != stated:
            self.warnings.append(
                "llama.cpp doesn't normalize text to NFC, as this tokenizer does; "
                "nearly all text is in that form already"
            )
        if model["type"] != "BPE":
            raise NoEqualError(f"model {model['type']}")
        for key in ("continuing_subword_prefix", "end_of_word_suffix", "dropout"):
            if model[key]:
                raise NoEqualError(key)
        if not model["byte_fallback"]:
            name = splitting.byte_level_name(steps, model["ignore_merges"])
            if name in splitting.SPLIT_AT_MARKS:
                self.warnings.append(
                    "llama.cpp splits words at combining marks, and this tokenizer doesn't; "
                    "so text in scripts such as Hindi's gets other ids there"
                )
            return _byte_level(name, model["merges"])
        found = map(_BYTE_TOKEN.fullmatch, self._tokens)
        as_bytes = {number: int(byte[1], 16) for number, byte in enumerate(found) if byte}
        if steps or len(as_bytes.keys() | self._added.keys()) < self._tokenizer.vocabulary:
            return self._sentencepiece(model["merges"], splitting.space_scheme(steps), as_bytes)
        # This tokenizer has only bytes. As SentencePiece, it would get three for each space.
        letters = bytes_to_unicode()
        for number, byte in as_bytes.items():
            self._tokens[number] = letters[byte]
        return _byte_level("gpt-2", [])

    def _sentencepiece(self, merges: list[Any], scheme: str, as_bytes: dict[int, int]) -> Settings:
        """llama.cpp makes the token with the highest score first, so a score is minus a rank."""
        if not set(range(0x80, 0xF5)) <= set(as_bytes.values()):  # UTF-8's bytes beyond ASCII
            raise NoEqualError("byte_fallback without a token for each byte")
        ranks: dict[str, int] = {}
        for rank, pair in enumerate(merges):
            ranks.setdefault("".join(pair), rank)
        for number in as_bytes:
            self._types[number] = TokenType.BYTE
        for number, added in self._added.items():
            # Gemma lists runs of spaces as added tokens, and llama.cpp would print their spelling.
            if SPACE in added.content and not added.special and added.content in ranks:
                self._types[number] = TokenType.NORMAL
        return {
            "tokenizer_model": "llama",
            "token_scores": [-float(ranks.get(token, len(merges))) for token in self._tokens],
            "add_space_prefix": self._adds_space(scheme),
        }

    def _adds_space(self, scheme: str) -> bool:
        """llama.cpp adds a space to each text or to none. We take what suits the chat template."""
        if scheme in ("each", "never"):
            return scheme == "each"
        texts = self._texts_of_a_chat() or ["Hello"]
        spaced = [
            not text.startswith(" ") and (scheme == "always" or place == 0)
            for place, text in enumerate(texts)
            if text
        ]
        if adds := 2 * sum(spaced) > len(spaced):
            where = "starts with one"
            if scheme == "first":
                where += " or follows a special token"
            self.warnings.append(f"llama.cpp adds a space even to a text that {where}")
        else:
            self.warnings.append(
                "llama.cpp will add no space before a text, as suits the chat template; "
                "start any other prompt with one"
            )
        return adds

    def _texts_of_a_chat(self) -> list[str]:
        """What lies between the added tokens of a short conversation; empty with no template."""
        if not self._tokenizer.chat_templates:
            return []
        template = templates.Template(self._tokenizer, datetime.date.today())
        try:
            chat = template.render(Conversation(_TURNS), as_prompt=True)
        except templates.UnfitError:
            return []
        return re.split("|".join(re.escape(x.content) for x in self._added.values()), chat)


def _byte_level(name: str, merges: list[Any]) -> Settings:
    # llama.cpp insists on a merge. UTF-8 never has the two bytes that these letters stand for.
    listed = [" ".join(pair) for pair in merges] or ["\xfe \xff"]
    return {"tokenizer_model": "gpt2", "tokenizer_pre": name, "token_merges": listed}


def chat(tokenizer: Tokenizer, template: str, stated: Generation) -> Settings:
    """The templates and the further stop tokens. `template` is for a tokenizer that has none."""
    named = tokenizer.chat_templates or {"default": template}
    stops = [x for x in dict.fromkeys(stated.stops) if x != tokenizer.end_of_document]
    if len(stops) > len(_STOP_KEYS):
        raise UserError(
            f"GGUF holds {len(_STOP_KEYS)} stop tokens beside the tokenizer's own, and this model "
            f"has {stops}; shorten its eos_token_id, or export a folder"
        )
    return {
        "chat_template": [{"name": name, "template": text} for name, text in named.items()],
        # The end of a turn is usually listed last.
        **dict(zip(_STOP_KEYS, reversed(stops), strict=False)),
    }


def sampling(stated: Generation, length: int) -> Settings:
    """The model's own way to draw tokens. It turns off llama.cpp's other filters."""
    own = {key: value for key, value in stated.sampling().items() if key != "max_new_tokens"}
    if not own:
        return {}
    return {
        "sampling_temp": own.get("temperature"),
        "sampling_top_k": min(int(own.get("top_k", 0)), 2**31 - 1),
        "sampling_top_p": own.get("top_p", 1),
        "sampling_min_p": own.get("min_p", 0),
        "sampling_penalty_repeat": own.get("repetition_penalty"),
        "sampling_penalty_last_n": length if "repetition_penalty" in own else None,
    }
