"""How an answer ends under a template: the last thing that the model must write.

If the template puts no special token after an answer, the next turn's header is trained as the end,
or else the tokenizer's end token.
"""

import contextlib
import functools
import itertools
import re
from collections.abc import Collection

from zoo.data.chat.dialects import Dialect
from zoo.data.chat.markers import MARK
from zoo.data.chat.templates import Template, UnfitError
from zoo.data.readers.records import Conversation

_ANSWER, _NEXT = MARK.format(0), MARK.format(1)


class Endings:
    """Finds a template's endings by rendering tiny conversations with it.

    `added` has the spellings of the tokenizer's added tokens.
    """

    def __init__(self, template: Template, added: Collection[str], eos: str) -> None:
        self._template, self._eos = template, eos
        spellings = map(re.escape, sorted({*added, eos}, key=len, reverse=True))
        self._token = re.compile("|".join(spellings))

    @functools.cached_property
    def token(self) -> str:
        """The token at which generation stops after an answer in words."""
        return self._token.findall(self._own)[-1] if self._own else self._supplied("user")

    def split(self, written: str, has_calls: bool) -> tuple[str, str]:
        """Splits the last turn's text into the answer with its ending, and what follows that."""
        if not self._own:
            return written.rstrip() + (self._after_calls if has_calls else self.token), ""
        surplus = self._closing.removeprefix(self._own)
        answer = written.removesuffix(surplus).rstrip()
        return answer, written[len(answer) :]

    @functools.cached_property
    def _closing(self) -> str:
        """All that follows the words of a conversation's last answer."""
        return self._after_answer()

    @functools.cached_property
    def _own(self) -> str:
        """The start of `_closing` that ends the turn; empty if turns have no end of their own."""
        if not (first := self._token.search(self._closing)):
            return ""
        run = [first]
        while run[-1][0] != self._eos and (more := self._token.match(self._closing, run[-1].end())):
            run.append(more)
        # Some templates end a turn with several tokens in a row. We take only the first of them in
        # two cases. If words follow the run, the others are the next turn's header. If they follow
        # only the last turn, as Phi-4's `<|endoftext|>` does, they end the document.
        whole = self._closing[: run[-1].end()]
        is_header = run[-1][0] != self._eos and self._closing.removeprefix(whole).strip()
        if is_header or not self._after_answer("user").startswith(whole):
            return self._closing[: first.end()]
        return whole

    @functools.cached_property
    def _after_calls(self) -> str:
        return self._supplied("tool")

    def _supplied(self, role: str) -> str:
        """The ending to use under a template that writes none.

        It is the token that starts the next turn, which is `role`'s, as in GLM; or else EOS.
        """
        header = self._token.match(self._after_answer(role).lstrip())
        return header[0] if header else self._eos

    def _after_answer(self, role: str = "") -> str:
        """The text between an answer and a following turn of `role`; with no role, to the end."""
        messages = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": _ANSWER}]
        if role:
            messages.append({"role": role, "content": _NEXT})
        openings: list[list[dict[str, str]]] = [[], [{"role": "system", "content": "Help."}]]
        for opening, dialect in itertools.product(openings, (Dialect(), Dialect(parts=True))):
            turns = dialect.turns(Conversation(opening + messages))
            with contextlib.suppress(UnfitError):
                text = self._template.render(Conversation([turn.message for turn in turns]))
                if _ANSWER in text:
                    return text.rpartition(_ANSWER)[2].partition(_NEXT)[0]
        return ""
