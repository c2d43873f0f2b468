"""A conversation as the texts to train on, with each answer after the prompt that it gets in use.

An answer's prompt is what the template gives for the turns before it. Where a prompt goes on from
the previous answer, both share one text. Where the template has rewritten the past, as Qwen3 does
when it drops reasoning, a new text begins. Such a conversation's characters times its answers may
be at most 33,554,432, and a side of a pair may then have only one answer.

If the template drops the last answer's reasoning, that is written at the answer's start. If it has
no place for a system prompt, tools, a call, a result or documents, the record is refused.
"""

import contextlib
import itertools
import os
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

from zoo.data.chat import dialects
from zoo.data.chat.dialects import Dialect, Reasoning, Turn
from zoo.data.chat.endings import Endings
from zoo.data.chat.markers import MARK, Marked
from zoo.data.chat.templates import Template, UnfitError
from zoo.data.readers.records import Conversation

# Rendering each answer with its whole past takes quadratic time. We do it for conversations of up
# to `_SHORT` turns, and within the other two limits if the template rewrites earlier turns.
_SHORT, MAX_REWRITTEN_TURNS, MAX_REWRITTEN_CHARACTERS = 16, 256, 2**25
_BORDER = MARK.format("border")


class Transcript(NamedTuple):
    text: str
    answers: list[tuple[int, int]]  # the characters at which each starts and stops


class _Exchange(NamedTuple):
    prompt: str
    answer: str  # through its end
    rest: str  # what the template writes after that, such as a line break


class Transcriber:
    def __init__(self, template: Template, endings: Endings) -> None:
        self._template, self._endings = template, endings
        self._reasoning = Reasoning.from_template(template)
        self._tags = self._reasoning.tags

    def transcribe(self, chat: Conversation) -> tuple[list[Transcript], Dialect]:
        """The texts, in the first dialect in which all of `chat` shows. Raises if there is none."""
        usual = Dialect().turns(chat)
        count = max(n for n, turn in enumerate(usual, 1) if turn.is_target)
        marked, errors = Marked(chat._replace(messages=chat.messages[:count])), []
        for dialect in dialects.candidates(chat, self._reasoning):
            try:
                trial = self._transcripts(dialect.setting(marked.chat), dialect.turns(marked.chat))
                targets = [each.text[start:stop] for each in trial for start, stop in each.answers]
                marked.check([each.text for each in trial], targets)
                return self._transcripts(dialect.setting(chat), dialect.turns(chat)), dialect
            except UnfitError as error:
                errors.append(error)
        raise min(errors, key=lambda error: error.lost)

    def prompt(self, chat: Conversation) -> str:
        """The text that the assistant's next answer follows."""
        marked, errors = Marked(chat), []
        for dialect in dialects.candidates(chat, self._reasoning):
            try:
                trial = self._render(marked.chat, dialect.turns(marked.chat), as_prompt=True)
                marked.check([trial], [trial])
                return self._render(chat, dialect.turns(chat), as_prompt=True)
            except UnfitError as error:
                errors.append(error)
        raise min(errors, key=lambda error: error.lost)

    def _transcripts(self, setting: Conversation, turns: list[Turn]) -> list[Transcript]:
        targets = [index for index, turn in enumerate(turns) if turn.is_target]
        last = self._exchange(setting, turns[: targets[-1] + 1])
        if len(turns) > _SHORT and (whole := self._stitched(setting, turns, targets, last)):
            found = [whole]
        elif len(turns) > MAX_REWRITTEN_TURNS:
            raise UnfitError(
                f"rewrites earlier turns, and then takes at most {MAX_REWRITTEN_TURNS} in a "
                f"conversation, not {len(turns):,}",
                lost=0,
            )
        elif len(targets) * len(last.prompt) > MAX_REWRITTEN_CHARACTERS:
            raise UnfitError(
                f"rewrites earlier turns, and then takes at most {MAX_REWRITTEN_CHARACTERS:,} for "
                "a conversation's characters times its answers",
                lost=0,
            )
        else:
            earlier = [self._exchange(setting, turns[: index + 1]) for index in targets[:-1]]
            found = _joined([*earlier, last])
        text = found[-1].text + last.rest
        if not turns[-1].is_target:  # Later turns teach nothing, but they belong to the text.
            with contextlib.suppress(UnfitError):
                longer = self._render(setting, turns)
                text = longer if longer.startswith(found[-1].text) else text
        return [*found[:-1], found[-1]._replace(text=text)]

    def _stitched(
        self, setting: Conversation, turns: list[Turn], targets: list[int], last: _Exchange
    ) -> Transcript | None:
        """One text, in linear time: each answer is rendered after the opening and one other.

        Gives None unless the pieces add up to `last`, which was rendered with its whole past.
        """
        opening = turns[: targets[0]]
        first = self._exchange(setting, turns[: targets[0] + 1])
        pieces = [first.prompt, first.answer]  # Prompts and answers alternate here.
        for previous, index in itertools.pairwise(targets):
            before = self._exchange(setting, [*opening, turns[previous]])
            now = self._exchange(setting, [*opening, *turns[previous : index + 1]])
            if not now.prompt.startswith(past := before.prompt + before.answer):
                return None
            pieces += now.prompt[len(past) :], now.answer
        if (text := "".join(pieces)) != last.prompt + last.answer:
            return None
        ends = list(itertools.accumulate(map(len, pieces)))
        return Transcript(text, list(zip(ends[::2], ends[1::2], strict=True)))

    def _exchange(self, setting: Conversation, turns: list[Turn]) -> _Exchange:
        """The last of `turns`, as the model must write it after its prompt."""
        turn, prompt = turns[-1], self._render(setting, turns[:-1], as_prompt=True)
        turns = [*turns[:-1], Turn(turn.bare or turn.message)]
        whole = self._render(setting, turns)
        if whole.startswith(prompt):
            unmatched, written = "", whole[len(prompt) :]
        else:
            unmatched, written = self._divergence(setting, turns)
        is_open, is_closed = (prompt.rstrip().endswith(tag.strip()) for tag in self._tags)
        if turn.reasons and is_closed:
            raise UnfitError(f"rules out the reasoning in turn {len(turns)}", lost=1)
        # A prompt may end with a reasoning tag that the finished turn lacks, but with nothing else.
        if unmatched.strip() and not (is_open or is_closed):
            raise UnfitError(
                f"ends a prompt with {unmatched[:60]!r}, which turn {len(turns)} lacks"
            )
        if is_open or turn.withheld:
            written = self._reasoned(written, turn.withheld, is_open)
        return _Exchange(prompt, *self._endings.split(written, "tool_calls" in turn.message))

    def _reasoned(self, written: str, withheld: str, is_open: bool) -> str:
        """Puts `withheld` reasoning back into a turn. If `is_open`, the prompt has opened it."""
        opening, closing = (tag.strip() for tag in self._tags)
        if written.lstrip().startswith(opening):
            written = written.lstrip().removeprefix(opening).lstrip()
        if closing in written and not withheld:
            return written
        said = written.lstrip().removeprefix(closing).lstrip()
        return ("" if is_open else self._tags.opening) + withheld + self._tags.closing + said

    def _divergence(self, setting: Conversation, turns: list[Turn]) -> tuple[str, str]:
        """The ends of a prompt and of the finished turn, from the place where they differ.

        They are compared only after the previous turn's words, since they may differ before those
        too: Mistral shows the system prompt only while a user's turn is the last.
        """
        *past, previous, turn = turns
        match previous.message["content"]:
            case [{"type": "text"}]:
                border: Any = [{"type": "text", "text": _BORDER}]
            case _:
                border = _BORDER
        past.append(Turn({**previous.message, "content": border}))
        texts = self._render(setting, past, as_prompt=True), self._render(setting, [*past, turn])
        if not all(_BORDER in text for text in texts):
            raise UnfitError(f"has no place for turn {len(past)}")
        ends = [text.rpartition(_BORDER)[2] for text in texts]
        # `<think>` and `</think>` share their first character, but no token.
        common = os.path.commonprefix(ends)  # noqa: RUF071 (these are texts, and no paths)
        shared = len(re.sub(r"<[^<>]*$", "", common))
        return ends[0][shared:], ends[1][shared:]

    def _render(self, setting: Conversation, turns: list[Turn], *, as_prompt: bool = False) -> str:
        chat = setting._replace(messages=[turn.message for turn in turns])
        return self._template.render(chat, as_prompt=as_prompt)


def _joined(exchanges: Sequence[_Exchange]) -> list[Transcript]:
    """Merges each exchange into the previous text, if its prompt starts with that text."""
    found: list[Transcript] = []
    for prompt, answer, _ in exchanges:
        earlier = found.pop().answers if found and prompt.startswith(found[-1].text) else []
        span = len(prompt), len(prompt) + len(answer)
        found.append(Transcript(prompt + answer, [*earlier, span]))
    return found
