"""Pairs of a chosen and a rejected answer, from the fields in which preferences are published.

Each side becomes a whole conversation, in which only the answers after the shared start are
trained. Plain text is a user's turn and its answer, as `prompt` and `completion` are, so that a
model is tuned on the prompt that it gets in use.
"""

import itertools
import re
import unicodedata
from collections.abc import Mapping
from typing import Any

from zoo.data.readers import conversations, messages
from zoo.data.readers.conversations import Messages
from zoo.data.readers.records import Conversation
from zoo.errors import UserError

# The fields that may hold a pair's prompt, by their role. The first that a record has is read.
PROMPT_LAYOUTS = (
    *({"prompt": name} for name in ("prompt", "instruction", "question")),
    *({"turns": name} for name in ("conversations", "messages")),
    {"prompt": "input"},
)
_SIDES = ("chosen", "rejected")
# Anthropic's transcripts start each turn with a blank line and its speaker.
_HUMAN, _ASSISTANT = (re.compile(rf"(?:\r?\n){{2}}{name}:") for name in ("Human", "Assistant"))
# These two recognise a table's cell that holds a message, or a list of them.
_OBJECTS = re.compile(
    r"""(?=\s*(\[\s*)?\{)(?=.*["'](content|value|tool_calls)["']:).*[}\]]\s*""", re.S
)
_SPEAKER = re.compile(r"""["'](role|from)["']:\s*["'](assistant|gpt|model|function_call)["']""")


def parse_pair(values: Mapping[str, Any], place: str) -> tuple[Conversation, Conversation]:
    """The chosen and the rejected conversation of a record. `values` has its fields, by role."""
    values = _without_transcript(values, place)
    setting = {role: value for role, value in values.items() if role not in _SIDES}
    prompt = conversations.parse_conversation({"turns": [], **setting}, place)
    sides = []
    for name in _SIDES:
        where = f"{place}: the {name} side"
        sides.append(_whole(prompt.messages, _side(values[name], where), where))
    count = _shared_turns(sides[0], sides[1], place)
    start = [x | {"weight": 0} if x["role"] == "assistant" else x for x in sides[0][:count]]
    chosen, rejected = (prompt._replace(messages=start + side[count:]) for side in sides)
    return chosen, rejected


def _without_transcript(values: Mapping[str, Any], place: str) -> Mapping[str, Any]:
    """Turns a prompt that is a transcript into messages. Answers go on from its last words."""
    prompt = values.get("prompt")
    if not isinstance(prompt, str | bytes):
        return values
    text = messages.text(prompt, f"{place}: the prompt")
    if not (turns := _transcript(text)):
        return values
    sides = {name: values[name] for name in _SIDES}
    if turns[-1]["role"] == "assistant":
        texts = {name: x for name, x in sides.items() if isinstance(x, str) and not _is_json(x)}
        sides |= {name: x if _transcript(x) else text + x for name, x in texts.items()}
        if len(texts) == len(sides) or not turns[-1]["content"]:
            turns.pop()
    return {**values, **sides, "prompt": turns}


def _is_json(text: str) -> bool:
    return bool(_OBJECTS.fullmatch(text) and _SPEAKER.search(text))


def _transcript(text: str) -> Messages:
    """The turns of `Human: ... Assistant: ...`; none if the text isn't written so.

    The speakers alternate, so a speaker's name within their own turn stays text.
    """
    opening = re.match(r"\s*Human:", text)
    if not (opening and _ASSISTANT.search(text)):
        return []
    turns, start = [], opening.end()
    for role, next_speaker in itertools.cycle([("user", _ASSISTANT), ("assistant", _HUMAN)]):
        end = next_speaker.search(text, start)
        turns.append({"role": role, "content": text[start : end.start() if end else None].strip()})
        if not end:
            break
        start = end.end()
    return turns


def _side(value: Any, where: str) -> Messages:
    """The turns in `chosen` or `rejected`: a text, a transcript, a message or a list of them."""
    if not isinstance(value, dict | list):
        text = messages.text(value, where)
        if _is_json(text):
            value = messages.from_json(text, where)
        else:
            value = _transcript(text) or {"role": "assistant", "content": text}
    return conversations.parse_messages(value if isinstance(value, list) else [value], where)


def _whole(prompt: Messages, side: Messages, where: str) -> Messages:
    """A side with its prompt, which it may hold already."""
    asked = {_said(x) for x in prompt if x["role"] != "system" and x["content"].strip()}
    if any(turn["role"] == "user" for turn in side) and asked <= set(map(_said, side)):
        for turn in prompt:
            if turn["role"] == "system":
                side = conversations.with_system(side, turn["content"], where)
        return side
    if not any(turn["role"] == "user" for turn in prompt):
        raise UserError(
            f"{where} has no prompt; name its field in data.prompt_field, or give each side as "
            "a list of messages that starts with the user's turn"
        )
    opens_with_answer = not side or side[0]["role"] == "assistant"
    if prompt[-1]["role"] == "assistant" and opens_with_answer:
        raise UserError(f"{where} follows an answer; end the prompt with the user's turn")
    if prompt[-1]["role"] == "user" and not opens_with_answer:
        raise UserError(
            f"{where} is a conversation that doesn't hold the record's prompt; make them agree, "
            "or list the prompt's field in data.ignored_fields"
        )
    return prompt + side


def _shared_turns(chosen: Messages, rejected: Messages, place: str) -> int:
    """How many turns come before the answers that are compared."""
    count = 0
    for one, other in zip(chosen, rejected, strict=False):
        if _meaning(one) != _meaning(other):
            break
        count += 1
    roles = [turn["role"] for turn in chosen]
    following = {side[count]["role"] for side in (chosen, rejected) if count < len(side)}
    if following <= {"tool"} and "assistant" in roles[:count]:
        # The sides are the same, or part at the results of one call. That answer is compared too.
        count = max(n for n in range(count) if roles[n] == "assistant")
    elif count < min(len(chosen), len(rejected)) and following != {"assistant"}:
        raise UserError(
            f"{place}: the chosen and the rejected side differ in turn {count + 1}, before their "
            "answers; give both the same prompt, or leave the record out"
        )
    if "user" not in roles[:count]:
        raise UserError(f"{place}: the sides share no user's turn; start both with the same prompt")
    return count


def _said(turn: Mapping[str, Any]) -> tuple[str, str]:
    """A turn's role and words, apart from how its spaces and accents are encoded."""
    return turn["role"], " ".join(unicodedata.normalize("NFKC", turn["content"]).split())


def _meaning(turn: dict[str, Any]) -> dict[str, Any]:
    """What two turns must agree in to be the same turn."""
    return turn | {"content": turn["content"].strip(), "weight": None}
