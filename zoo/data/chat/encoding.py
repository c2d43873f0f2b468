"""A conversation's ids, and which of them are targets."""

import contextlib
import datetime
import functools
import json
import re
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from zoo.data.chat import dialects, pipeline
from zoo.data.chat.endings import Endings
from zoo.data.chat.markers import MARK
from zoo.data.chat.templates import Template, UnfitError
from zoo.data.chat.transcripts import Transcriber, Transcript
from zoo.data.readers import messages
from zoo.data.readers.records import Conversation, Record
from zoo.data.tokenizers import Ids, Tokenizer
from zoo.errors import UserError

MAX_CHARACTERS = 2**21  # in a conversation; tokenizing takes up to 400 bytes of memory for each


class Encoded(NamedTuple):
    ids: Ids
    is_target: NDArray[np.bool_]


class Encoder:
    """Turns conversations into ids, through the tokenizer's chat template.

    `remarks` collects what the user should know about the conversations encoded so far.
    """

    def __init__(self, tokenizer: Tokenizer, day: datetime.date | None = None) -> None:
        self.template = Template(tokenizer, day or datetime.date.today())
        self.remarks: dict[str, None] = {}
        self._tokenizer, self._inner = tokenizer, pipeline.template_tokenizer(tokenizer)
        self._added = self._inner.get_added_tokens_decoder()
        self._eos = self._inner.id_to_token(tokenizer.end_of_document)
        self._endings = Endings(self.template, [x.content for x in self._added.values()], self._eos)
        self._transcriber = Transcriber(self.template, self._endings)

    def encode_all(self, records: Sequence[Record]) -> Iterator[list[Encoded]]:
        """Each record's sequences.

        A conversation has several if the template rewrites earlier turns. A pair has two: its
        chosen side, and then its rejected one.
        """
        for record in records:
            chat = _checked(record.conversation, record.place)
            if record.rejected:
                transcripts = self._pair(
                    chat, _checked(record.rejected, record.place), record.place
                )
            else:
                transcripts, _ = self._transcribe(chat, record.place)
            yield [self._encoded(each) for each in transcripts]

    def encode_prompt(self, conversation: Conversation, place: str = "the prompt") -> list[int]:
        """The ids that the assistant's next answer follows. `place` names it in errors."""
        with self._named(place):
            return list(self._encoding(self._transcriber.prompt(self._guarded(conversation))).ids)

    def notes(self) -> list[str]:
        """What someone who trains with this template should know."""
        if not self.template.is_default:
            return []
        return [
            f"The tokenizer {self._tokenizer.name} has no chat template, so the default is used"
        ]

    @property
    def end_of_turn(self) -> int:
        """The token that ends an answer."""
        return int(self._inner.token_to_id(self._endings.token))

    def _transcribe(
        self, chat: Conversation, place: str
    ) -> tuple[list[Transcript], dialects.Dialect]:
        chat = self._guarded(chat)
        with self._named(place):
            transcripts, dialect = self._transcriber.transcribe(chat)
        self._remark_on(chat, dialect, len(transcripts))
        return transcripts, dialect

    def _pair(self, chosen: Conversation, rejected: Conversation, place: str) -> list[Transcript]:
        """One text for each side, with the same prompt in both."""
        question = chosen.messages[chosen.targets[0] - 1]["content"]
        if self._prompt_end and question.rstrip().endswith(self._prompt_end):
            raise UserError(
                f"{place}: the prompt ends with {self._prompt_end!r}, so it has been through the "
                "chat template, and would go through it twice; give the bare text, or messages"
            )
        sides = chosen, rejected
        found = [self._transcribe(side, place) for side in sides]
        if thinking := next((dialect for _, dialect in found if dialect.enable_thinking), None):
            # An answer that doesn't reason must follow the same prompt as one that does.
            options = thinking.setting(chosen).options
            found = [self._transcribe(side._replace(options=options), place) for side in sides]
        texts = [each for transcripts, _ in found for each in transcripts]
        if len(texts) > len(sides):
            raise UserError(
                f"{place}: {self.template.name} rewrites earlier turns, so a side with several "
                "answers isn't one sequence; end each side with its first answer, or name "
                "another template in data.chat_template"
            )
        if len({each.text[: each.answers[0][0]] for each in texts}) > 1:
            with self._named(place):
                raise UnfitError("gives the chosen and the rejected answer different prompts")
        return texts

    @functools.cached_property
    def _prompt_end(self) -> str:
        """What the template puts after a user's last words; empty if that has no special token."""
        mark = MARK.format("end")
        try:
            prompt = self._transcriber.prompt(Conversation([{"role": "user", "content": mark}]))
        except UnfitError:
            return ""
        end = prompt.rpartition(mark)[2].strip()
        return end if self._special.search(end) else ""

    @contextlib.contextmanager
    def _named(self, place: str) -> Iterator[None]:
        try:
            yield
        except UnfitError as error:
            raise UserError(
                f"{place}: {self.template.name} {error}; change the conversation, or name a "
                "template that takes it in data.chat_template"
            ) from None
        except UserError as error:  # Either the template or the conversation may be at fault.
            raise UserError(f"{place}: {error}") from None

    def _remark_on(self, chat: Conversation, dialect: dialects.Dialect, sequences: int) -> None:
        name = self.template.name
        extra = {key for message in chat.messages for key in message} - messages.KEYS
        for key in sorted(extra | set(chat.options)):
            if not self.template.mentions(key):
                self.remarks[f"Not read by {name}: {key!r:.40}"] = None
        if dialect.enable_thinking:
            self.remarks["Answers with reasoning are prompted with enable_thinking=true"] = None
        if sequences > 1:
            note = f"Some conversations take several sequences, since {name} rewrites earlier turns"
            self.remarks[note] = None

    def _guarded(self, chat: Conversation) -> Conversation:
        """Keeps a turn that spells a special token from becoming that token, with a `JOINT`."""

        def guard(value: Any) -> Any:
            if isinstance(value, dict):
                return {guard(key): guard(each) for key, each in value.items()}
            if isinstance(value, list | tuple):
                return [guard(each) for each in value]
            if isinstance(value, str):
                return self._special.sub(lambda found: pipeline.JOINT.join(found[0]), value)
            return value

        turns = [self._without_own_end(message) for message in chat.messages]
        return Conversation(guard(turns), guard(chat.tools), guard(dict(chat.options)))

    def _without_own_end(self, message: dict[str, Any]) -> dict[str, Any]:
        """Drops an end token that closes an answer, since the template adds that end."""
        content, ends = message["content"], (self._endings.token, self._eos)
        while message["role"] == "assistant" and (text := content.rstrip()).endswith(ends):
            content = text.removesuffix(next(filter(text.endswith, ends)))
        return {**message, "content": content}

    @functools.cached_property
    def _special(self) -> re.Pattern[str]:
        spellings = {token.content for token in self._added.values() if token.special}
        # A turn that spells the reasoning tags means those tokens, even if they are special.
        spellings = {*spellings, self._endings.token} - {dialects.OPEN, dialects.CLOSE}
        return re.compile("|".join(map(re.escape, sorted(spellings, key=len, reverse=True))))

    def _encoded(self, transcript: Transcript) -> Encoded:
        encoding = self._encoding(transcript.text)
        ids = np.array(encoding.ids, np.uint32)
        starts, stops = np.array(encoding.offsets).T
        is_target = np.zeros(len(ids), bool)
        # We go from the last answer to the first, since cutting a token moves all that follow it.
        for start, stop in reversed(transcript.answers):
            first = int(np.searchsorted(stops, start, "right"))
            is_target[first : np.searchsorted(starts, stop)] = True
            # The answer's first token may start with the last characters of the prompt.
            if not (in_prompt := transcript.text[starts[first] : start]):
                continue
            if ids[first] in self._added:
                # A header such as Phi-3's takes in the white space that an answer begins with.
                is_target[first] = in_prompt.isspace()
            elif in_prompt.isascii():
                # In use the prompt is tokenized alone, so no token may reach across its end.
                halves = self._cut(ids[first], len(in_prompt))
                flags = [False] * len(halves[0]) + [True] * len(halves[1])
                ids = np.concatenate([ids[:first], *halves, ids[first + 1 :]])
                is_target = np.concatenate([is_target[:first], flags, is_target[first + 1 :]])
        is_target[:1] = False  # The first token has nothing to be predicted from.
        return Encoded(ids, is_target)

    def _cut(self, token: int, at: int) -> list[Ids]:
        """The ids of the two parts of a token. An ASCII character is one symbol in its spelling."""
        spelling, model = self._inner.id_to_token(token), self._inner.model
        parts = spelling[:at], spelling[at:]
        return [np.array([each.id for each in model.tokenize(part)], np.uint32) for part in parts]

    def _encoding(self, text: str) -> Any:
        inner = self._unjoining if pipeline.JOINT in text else self._inner
        return inner.encode(text, add_special_tokens=False)

    @functools.cached_property
    def _unjoining(self) -> Any:
        return pipeline.dropping_joints(pipeline.template_tokenizer(self._tokenizer))


def _checked(chat: Conversation | None, place: str) -> Conversation:
    if chat is None:
        raise UserError(f"{place} is plain text among conversations; leave it out")
    content = [chat.messages, list(chat.tools), dict(chat.options)]
    if len(json.dumps(content, ensure_ascii=False, default=str)) > MAX_CHARACTERS:
        raise UserError(
            f"{place}: the conversation has over {MAX_CHARACTERS:,} characters; "
            "shorten it, or leave it out"
        )
    return chat
