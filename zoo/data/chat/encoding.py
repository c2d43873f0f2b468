"""A conversation's ids, and which of them are targets: each answer and its end-of-turn token."""

import bisect
import datetime
import functools
import re
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from zoo.data.chat import pipeline
from zoo.data.chat.templates import Template
from zoo.data.readers import conversations
from zoo.data.readers.records import Conversation, Record
from zoo.data.tokenizers import Ids, Tokenizer
from zoo.errors import UserError

_STAND_IN = "\ufdd0"  # one of the noncharacters that Unicode keeps for a program's own use
_TWO_TURNS = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": _STAND_IN}]


class Encoded(NamedTuple):
    ids: Ids
    is_target: NDArray[np.bool_]


class _Tokens(NamedTuple):
    """A text's ids, with the characters at which each starts and stops."""

    text: str
    ids: list[int]
    starts: list[int]
    stops: list[int]


class Encoder:
    """Turns conversations into the ids that `apply_chat_template` in `transformers` gives."""

    def __init__(self, tokenizer: Tokenizer, day: datetime.date | None = None) -> None:
        self.template = Template(tokenizer, day or datetime.date.today())
        self._tokenizer, self._inner = tokenizer, pipeline.of(tokenizer)
        added = self._inner.get_added_tokens_decoder()
        self._added = set(added)
        special = [token for token in added.values() if token.special]
        self._special = re.compile("|".join(re.escape(token.content) for token in special))

    def encode_all(self, records: Sequence[Record]) -> Iterator[Encoded]:
        chats = [self._guarded(_conversation(record)) for record in records]
        texts = [self.template.render(c, r.place) for c, r in zip(chats, records, strict=True)]
        for record, chat, tokens in zip(records, chats, self._tokenized(texts), strict=True):
            is_target = np.zeros(len(tokens.ids), bool)
            for start, stop in self._answers(chat, tokens.text, record.place):
                is_target[self._with_end_of_turn(tokens, start, stop)] = True
            is_target[:1] = False  # nothing comes before it
            if not is_target.any():
                raise UserError(
                    f"{record.place}: each answer has weight 0 or is dropped by the chat template, "
                    "so there is nothing to learn; leave the record out"
                )
            yield Encoded(np.array(tokens.ids, np.uint32), is_target)

    def encode_prompt(self, conversation: Conversation) -> list[int]:
        """The ids that the assistant's next answer follows."""
        text = self.template.render(self._guarded(conversation), "the prompt", as_prompt=True)
        return self._tokenized([text])[0].ids

    def notes(self) -> list[str]:
        """What someone who trains with this template should know."""
        name, notes = self._tokenizer.name, []
        if self.template.is_default:
            notes.append(f"The tokenizer {name} has no chat template, so the default is used")
        if self.end_of_turn is None:
            notes.append(
                f"warning: no special token ends an answer in the chat template of {name}, "
                "so the model won't learn to stop"
            )
        return notes

    @functools.cached_property
    def end_of_turn(self) -> int | None:
        """The token that follows an answer; None if the template has none."""
        ids = self._tokenized([self._around_an_answer[2].strip()])[0].ids
        return ids[0] if len(ids) == 1 or self._added.intersection(ids[:1]) else None

    @functools.cached_property
    def _opening(self) -> str:
        """The white space between a prompt and its answer, such as Mistral's after `[/INST]`."""
        prompt = self.template.render(Conversation(_TWO_TURNS[:1]), "a prompt", as_prompt=True)
        between = self._around_an_answer[0].removeprefix(prompt)
        return between if between.isspace() else ""

    @functools.cached_property
    def _around_an_answer(self) -> tuple[str, str, str]:
        text = self.template.render(Conversation(_TWO_TURNS), "a chat of two turns")
        return text.rpartition(_STAND_IN)

    def _answers(self, chat: Conversation, text: str, place: str) -> Iterator[tuple[int, int]]:
        """Where each assistant's turn is in `text`: the part that changes when the turn does.

        Searching for it would fail, since a template may trim or rewrite a turn, and a user may
        have said the same. Nor is a shorter conversation's text always a prefix of this one's.
        """
        for index, message in enumerate(chat.messages):
            if message["role"] != "assistant" or message.get("weight") == 0:
                continue
            others = [*chat.messages]
            others[index] = {"role": "assistant", "content": _STAND_IN}
            other = self.template.render(chat._replace(messages=others), place)
            if other == text:
                continue
            start = _shared_start(text, other)
            stop = len(text) - _shared_start(text[start:][::-1], other[start:][::-1])
            # An answer may begin as the template's filler for the stand-in does, with `<think>`.
            if text.endswith(said := message["content"].strip(), 0, stop):
                start = min(start, stop - len(said))
            if start < stop or not conversations.is_answer(message):
                # The model must write the opening too, though it may be a token of its own.
                yield start - len(self._opening) * text.endswith(self._opening, 0, start), stop

    def _with_end_of_turn(self, tokens: _Tokens, start: int, stop: int) -> slice:
        """The tokens of `text[start:stop]`, through the end-of-turn token if that comes next."""
        first = bisect.bisect_right(tokens.stops, start)
        after = bisect.bisect_left(tokens.starts, stop)
        if first < after and tokens.ids[first] in self._added:
            # A header such as Phi-3's takes in the white space that an answer begins with.
            first += bool(tokens.text[tokens.starts[first] : start].strip())
        if after and tokens.ids[after - 1] in self._added and tokens.stops[after - 1] > stop:
            return slice(first, after)  # the turn has an end of its own, as a tool call may
        for index in range(after, len(tokens.ids)):
            # White space before it counts too, or the model would never get that far.
            if tokens.text[tokens.starts[index] : tokens.stops[index]].strip():
                ends = tokens.ids[index] in self._added or tokens.ids[index] == self.end_of_turn
                # Where turns have no end, that token is the next turn's header.
                return slice(first, index + 1 if ends and self.end_of_turn is not None else after)
        return slice(first, after)

    def _guarded(self, chat: Conversation) -> Conversation:
        """With `split_special_tokens`, puts a joint into each special token that a turn spells."""
        if not self._tokenizer.splits_special_tokens:
            return chat

        def guard(value: Any) -> Any:
            if isinstance(value, dict):
                return {key: guard(each) for key, each in value.items()}
            if isinstance(value, str):
                return self._special.sub(lambda found: pipeline.JOINT.join(found[0]), value)
            return list(map(guard, value)) if isinstance(value, list) else value

        return Conversation(guard(chat.messages), guard(chat.tools))

    def _tokenized(self, texts: list[str]) -> list[_Tokens]:
        found = []
        encodings = self._inner.encode_batch(texts, add_special_tokens=False)
        for text, encoding in zip(texts, encodings, strict=True):
            offsets = encoding.offsets
            found.append(
                _Tokens(text, encoding.ids, [x for x, _ in offsets], [x for _, x in offsets])
            )
        return found


def _shared_start(one: str, other: str) -> int:
    """How many characters both begin with."""
    return bisect.bisect(range(1, len(one) + 1), False, key=lambda n: not other.startswith(one[:n]))


def _conversation(record: Record) -> Conversation:
    if record.conversation is None:
        raise UserError(f"{record.place} is plain text among conversations; leave it out")
    return record.conversation
