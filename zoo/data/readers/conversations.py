"""Conversations, from the fields in which chat and instruction data is published."""

import re
from collections.abc import Mapping
from typing import Any

from zoo.data.readers import messages
from zoo.data.readers.records import Conversation
from zoo.errors import UserError

MAX_TURNS = 2_000
# The fields that each layout needs, by their role.
LAYOUTS = (
    {"messages": "messages"},
    {"messages": "conversations"},
    {"prompt": "prompt", "completion": "completion"},
    {"prompt": "instruction", "completion": "output"},
    {"prompt": "instruction", "completion": "response"},
)
# The same for prompts that have no answer yet. Their roles tell them from the layouts above.
PROMPT_LAYOUTS = (
    *({"turns": name} for name in ("messages", "conversations")),
    *({"prompt": name} for name in ("prompt", "instruction", "question", "text")),
)
# These optional fields change what a conversation means. The first group is read in any layout,
# the second only in a layout with a prompt, and the third only in one with answers.
_ANYWHERE = (
    *("system", "system_prompt", "tools", "functions", "documents"),
    *("chat_template_kwargs", "enable_thinking"),
)
_BESIDE_A_PROMPT = ("input", "context", "history")
_BESIDE_AN_ANSWER = ("label", "weight")
_EMPTY = ("", b"", "null")
_OWN_OPTIONS = ("messages", "tools", "add_generation_prompt")
# These patterns recognise a cell whose text is a list of messages. They also match Python's
# spelling of such a list, so that it fails as broken JSON and isn't trained on as plain text.
_LISTED = re.compile(r"""(?=\s*\[\s*\{)(?=.*["'](content|value)["']:).*\]\s*""", re.DOTALL)
_SPEAKER = re.compile(r"""["'](?:role|from)["']:\s*["'](user|human|tool|assistant|gpt|model)["']""")

Messages = list[dict[str, Any]]


def optional_fields(layout: Mapping[str, str]) -> tuple[str, ...]:
    fields = _ANYWHERE + _BESIDE_AN_ANSWER if _has_answers(layout) else _ANYWHERE
    return fields + _BESIDE_A_PROMPT if "prompt" in layout else fields


def _has_answers(roles: Mapping[str, Any]) -> bool:
    return "messages" in roles or "completion" in roles or "chosen" in roles


def parse_conversation(values: Mapping[str, Any], place: str) -> Conversation:
    """The conversation in a record. `values` has one layout's fields, by role."""
    # An empty cell in a table, like a null, means that the record lacks the field.
    given = {k: v for k, v in values.items() if not messages.is_missing(v) and v not in _EMPTY}
    _check_wanted(given, place)
    if "prompt" in values:
        turns = _prompt(values["prompt"], given, place)
    else:
        listed = values.get("messages", values.get("turns"))
        turns = parse_messages(_listed(listed, f"{place}: the conversation"), place)
    if "completion" in values:
        turns += _turns(values["completion"], "assistant", place)
    for key in ("system", "system_prompt"):
        turns = with_system(turns, messages.text(given.get(key), f"{place}: the {key}"), place)
    # An assistant's turn before the first user's turn answers no prompt, so it isn't trained on.
    first_asked = next((n for n, turn in enumerate(turns) if turn["role"] == "user"), 1)
    for turn in turns[:first_asked]:
        if turn["role"] == "assistant":
            turn["weight"] = 0
    if _has_answers(values):
        _check_has_target(turns, place)
    tools = []
    for key in ("tools", "functions"):
        tools += _objects(given.get(key, []), f"{place}: the {key}")
    return Conversation(turns, tools, _options(given, place))


def _check_has_target(turns: Messages, place: str) -> None:
    answers = list(filter(_is_answer, turns))
    if any(answer.get("weight") != 0 for answer in answers):
        return
    why = "each answer has weight 0 or no prompt" if answers else "no assistant turn has any text"
    raise UserError(
        f"{place}: {why}, so there is nothing to learn; add an answer, or leave the record out"
    )


def _is_answer(message: Mapping[str, Any]) -> bool:
    """Whether a message is an assistant's turn that says something."""
    says = message["content"].strip() or "tool_calls" in message or "reasoning_content" in message
    return message["role"] == "assistant" and bool(says)


def _check_wanted(given: Mapping[str, Any], place: str) -> None:
    """Refuses a record whose label marks its answer as bad, or whose weight isn't 1."""
    if messages.flag_value(given.get("label")) <= 0:
        raise UserError(
            f"{place}: its label is {given['label']!r:.40}, which marks an answer to avoid, and "
            "training would teach it; leave such records out, "
            "or list the field in data.ignored_fields"
        )
    if messages.flag_value(given.get("weight", 1)) != 1:
        raise UserError(
            f"{place}: its weight is {given['weight']!r:.40}, but all records count alike; "
            "leave such records out, or list the field in data.ignored_fields"
        )


def _prompt(prompt: Any, given: Mapping[str, Any], place: str) -> Messages:
    """The turns before a completion. Answers among them are context, and aren't trained."""
    turns = []
    for pair in _listed(given.get("history", []), f"{place}: the history"):
        if not (isinstance(pair, list) and len(pair) == 2):
            raise UserError(f"{place}: the history must list pairs of a prompt and its answer")
        turns += _turns(pair[0], "user", place) + _turns(pair[1], "assistant", place)
    turns += _turns(prompt, "user", place)
    for key in ("input", "context"):
        extra = _passage(given.get(key), f"{place}: the {key}")
        # Some data sets have already pasted this field into the prompt, as a paragraph.
        if extra and f"\n{extra}\n\n" not in f"{turns[-1]['content'].rstrip()}\n\n":
            turns[-1]["content"] += f"\n\n{extra}"
    return [turn | {"weight": 0} if turn["role"] == "assistant" else turn for turn in turns]


def _passage(value: Any, what: str) -> str:
    """A text that goes with a prompt. It may be a list of paragraphs."""
    paragraphs = value if isinstance(value, list) else [value]
    if any(isinstance(each, list | dict) for each in paragraphs):
        raise UserError(f"{what} is no text; make it one, or list the field in data.ignored_fields")
    return "\n\n".join(messages.text(each, what).strip() for each in paragraphs)


def _turns(value: Any, role: str, place: str) -> Messages:
    """A prompt or a completion, which is one turn's text or a list of messages."""
    what = f"{place}: the {role}'s turn"
    if isinstance(value, str) and _lists_messages(value, role):
        value = _listed(value, what)
    if isinstance(value, list) and value:
        return parse_messages(value, place)
    return [messages.parse_message({"role": role, "content": messages.text(value, what)}, what)]


def _lists_messages(text: str, role: str) -> bool:
    """Whether `text` is a list of messages for `role`, and not a turn that only quotes a chat.

    A completion must start with the assistant's turn, and a prompt must end with another's.
    """
    if not _LISTED.fullmatch(text) or not (speakers := _SPEAKER.findall(text)):
        return False
    assistants = ("assistant", "gpt", "model")
    return speakers[0] in assistants if role == "assistant" else speakers[-1] not in assistants


def parse_messages(listed: list[Any], place: str) -> Messages:
    if len(listed) > MAX_TURNS:
        raise UserError(
            f"{place}: the conversation has {len(listed):,} turns, and may have {MAX_TURNS:,}; "
            "split it"
        )
    return [messages.parse_message(each, f"{place}: turn {n}") for n, each in enumerate(listed, 1)]


def with_system(turns: Messages, system: str, place: str) -> Messages:
    if not system.strip():
        return turns
    if not turns or turns[0]["role"] != "system":
        return [{"role": "system", "content": system}, *turns]
    if turns[0]["content"].strip() != system.strip():
        raise UserError(f"{place}: its system field and its system turn differ; keep one of them")
    return turns


def _options(given: Mapping[str, Any], place: str) -> dict[str, Any]:
    """What the template is told besides the messages and the tools."""
    what = f"{place}: chat_template_kwargs"
    stated = messages.from_json(given.get("chat_template_kwargs", {}), what)
    if not isinstance(stated, dict) or any(key in stated for key in _OWN_OPTIONS):
        raise UserError(f"{what} must be an object, without {', '.join(_OWN_OPTIONS)}")
    options = {key: value for key, value in stated.items() if value is not None}
    if "enable_thinking" in given:
        options.setdefault("enable_thinking", messages.flag_value(given["enable_thinking"]) == 1)
    if documents := options.get("documents") or given.get("documents"):
        options["documents"] = _listed(documents, f"{place}: the documents")
    return options


def _objects(value: Any, what: str) -> list[dict[str, Any]]:
    found = [messages.from_json(each, what) for each in _listed(value, what)]
    if not all(isinstance(each, dict) for each in found):
        raise UserError(f"{what} must be a list of objects")
    return found


def _listed(value: Any, what: str) -> list[Any]:
    if not isinstance(value := messages.from_json(value, what), list):
        kind = "null" if messages.is_missing(value) else type(value).__name__
        raise UserError(f"{what} is {kind}; give a list of objects")
    return value
