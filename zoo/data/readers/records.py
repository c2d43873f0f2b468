"""`Record`, which every reader yields, and the helpers that the readers share."""

import dataclasses
import re
import textwrap
import types
import unicodedata
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from zoo.errors import UserError

MAX_RECORD = 2**25  # characters in a JSON object or a row; a long novel has a tenth
PIECE = 2**18  # characters tokenized at once

# This finds the last letter or digit before white space. The usual tokenizers end a word there.
_LAST_WORD_END = re.compile(r".*[^\W_](?=[ \n])", re.DOTALL)


class Conversation(NamedTuple):
    """What a chat template takes. Each message has a `role` and a `content`, which is text."""

    messages: list[dict[str, Any]]
    tools: Sequence[Any] = ()
    options: Mapping[str, Any] = types.MappingProxyType({})  # the template's, such as `documents`

    @property
    def text(self) -> str:
        """Every turn as one text, which is the same for all copies of a conversation."""
        return "\n".join(f"{each['role']}: {each['content'].strip()}" for each in self.messages)

    @property
    def targets(self) -> list[int]:
        """The places of the turns that are trained."""
        turns = enumerate(self.messages)
        return [n for n, x in turns if x["role"] == "assistant" and x.get("weight") != 0]

    @property
    def lacks_a_prompt(self) -> bool:
        return any(x["role"] == "user" and not x["content"].strip() for x in self.messages)


class Record(NamedTuple):
    text: str  # all of it, or its first piece
    place: str  # for messages, as "reviews.csv, line 7"
    rest: Iterable[str] = ()  # a long text's other pieces, to be read before the next record
    pair: str = ""
    label: str = ""
    held_out: bool | None = None  # None: the source doesn't choose the split
    conversation: Conversation | None = None  # with one, `text` only identifies it
    is_written_as_turns: bool = False  # whether a row of prompts lists messages, even just one
    rejected: Conversation | None = None  # a preference's worse side; `conversation` is the better

    @property
    def lacks_an_answer(self) -> bool:
        """Whether it is a pair, and a side has no answer right after the shared start."""
        if not (self.conversation and self.rejected):
            return False
        chosen, rejected = self.conversation.targets, self.rejected.targets
        return not (chosen and rejected and chosen[0] == rejected[0])


@dataclasses.dataclass
class Tally:
    """Counts kept while reading. `done` and `total` are bytes of files, or records for TFDS."""

    done: int = 0
    total: int = 0
    documents: int = 0
    tokens: int = 0
    empty: int = 0
    overlapping: int = 0
    unasked: int = 0  # conversations with a user's turn that is empty
    unanswered: list[int] = dataclasses.field(default_factory=list)  # the lines of such pairs
    remarks: list[str] = dataclasses.field(default_factory=list)
    on_progress: Callable[[], None] = lambda: None  # It is called after each batch is tokenized.

    def remark(self, note: str) -> None:
        """Keeps a note for the user on how a source was read."""
        if note not in self.remarks:
            self.remarks.append(note)

    def notes(self) -> list[str]:
        counts = {
            "with no text": self.empty,
            "of training data that the held-out data has too": self.overlapping,
        }
        notes = list(self.remarks)
        for why, count in counts.items():
            if count:
                notes.append(f"Skipped {count:,} {'records' if count > 1 else 'record'} {why}")
        if self.unasked:
            notes.append(f"Conversations with an empty prompt: {self.unasked:,}")
        if self.unanswered:
            notes.append(f"Pairs left out, which lack an answer: {counted(self.unanswered)}")
        return notes


def counted(lines: Sequence[int]) -> str:
    """How many records there are, with the first of their lines."""
    shown = textwrap.shorten(", ".join(map(str, dict.fromkeys(lines))), 80, placeholder=" ...")
    return f"{len(lines):,} ({'lines' if len(lines) > 1 else 'line'} {shown})"


def pieces(chunks: Iterable[str]) -> Iterator[str]:
    """The same text, cut again at the ends of words so that the pieces tokenize as the whole."""
    held = ""
    for chunk in chunks:
        for start in range(0, len(chunk), PIECE):
            held += chunk[start : start + PIECE]
            while len(held) > PIECE:
                word = _LAST_WORD_END.match(held, 0, PIECE)
                cut = word.end() if word else PIECE
                yield held[:cut]
                held = held[cut:]
    if held:
        yield held


def normalized(name: str) -> str:
    """A field's name for loose matching: in lower case, with spaces and hyphens as underscores."""
    return re.sub(r"[\s_-]+", "_", unicodedata.normalize("NFKC", name).strip().casefold())


def as_text(value: Any, what: str, remedy: str = "give text") -> str:
    """A field's value, which must be text. A null is no text."""
    if value is None:
        return ""
    if isinstance(value, bytes):  # TFDS and some writers of Parquet store text as bytes.
        try:
            return value.decode()
        except UnicodeDecodeError:
            raise UserError(f"{what} isn't UTF-8 text; {remedy}") from None
    if not isinstance(value, str):
        raise UserError(f"{what} is {type(value).__name__}, not text; {remedy}")
    try:
        value.encode()
    except UnicodeEncodeError:
        raise UserError(f"{what} has half of a surrogate pair; remove that \\u escape") from None
    return value


def too_long(place: str) -> UserError:
    return UserError(
        f"{place}: a record is over {MAX_RECORD:,} characters; split it, or give it as a text file"
    )
