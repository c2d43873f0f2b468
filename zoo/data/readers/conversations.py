"""Conversations, from the fields in which chat and instruction data is published."""

from collections.abc import Mapping
from typing import Any

from zoo.data.readers.records import Conversation, as_text
from zoo.errors import UserError
from zoo.runtime import jsons

# As `task`, it tells the readers that each record must be a conversation. They can't go by
# "chat", which a program may have taken for a task of its own.
ONLY = "<conversations>"
CONTEXT = ("system", "tools")  # the fields that any layout may have
# The fields of each layout, by role: those that it needs, and those that it may have.
LAYOUTS: tuple[tuple[dict[str, str], tuple[str, ...]], ...] = (
    ({"messages": "messages"}, CONTEXT),
    ({"messages": "conversations"}, CONTEXT),
    ({"prompt": "prompt", "completion": "completion"}, CONTEXT),
    ({"prompt": "instruction", "completion": "output"}, (*CONTEXT, "input")),
)
# The chat templates' name for each role, by its own and by ShareGPT's.
_ROLES = {
    **{role: role for role in ("system", "user", "assistant", "tool")},
    "human": "user",
    "gpt": "assistant",
}


def of(values: Mapping[str, Any], place: str) -> Conversation:
    """The conversation in a record. `values` has one layout's fields, by role."""
    if "messages" in values:
        messages = _messages(_listed(values["messages"], f"{place}: the conversation"), place)
    else:
        messages = _turns(values["prompt"], "user", place)
        if extra := as_text(values.get("input"), f"{place}: the input").strip():
            messages[-1]["content"] += f"\n\n{extra}"
        messages += _turns(values["completion"], "assistant", place)
    system = as_text(values.get("system"), f"{place}: the system prompt")
    if system.strip() and messages and messages[0]["role"] != "system":
        messages.insert(0, {"role": "system", "content": system})
    if not any(map(is_answer, messages)):
        raise UserError(
            f"{place}: no assistant turn has any text, so there is nothing to learn; "
            "add an answer, or leave the record out"
        )
    return Conversation(messages, _listed(values.get("tools") or [], f"{place}: the tools"))


def is_answer(message: Mapping[str, Any]) -> bool:
    """Whether a message is an assistant's turn that says something."""
    says = message["content"].strip() or message.get("tool_calls")
    return message["role"] == "assistant" and bool(says)


def _listed(value: Any, what: str) -> list[Any]:
    if isinstance(value, str):  # a table's cell holds a list as JSON
        try:
            value = jsons.loads(value)
        except ValueError:
            raise UserError(f"{what} is text, and no JSON; give a list of objects") from None
    if not isinstance(value, list):
        kind = "null" if value is None else type(value).__name__
        raise UserError(f"{what} is {kind}; give a list of objects")
    return value


def _turns(value: Any, role: str, place: str) -> list[dict[str, Any]]:
    """A prompt or a completion, which is one turn's text or a list of messages."""
    if isinstance(value, list) and value:
        return _messages(value, place)
    return [{"role": role, "content": _content(value, f"{place}: the {role}'s turn")}]


def _messages(listed: list[Any], place: str) -> list[dict[str, Any]]:
    return [_message(each, f"{place}: turn {n}") for n, each in enumerate(listed, 1)]


def _message(given: Any, what: str) -> dict[str, Any]:
    if not isinstance(given, dict):
        raise UserError(f"{what} is {type(given).__name__}; give an object with role and content")
    # Parquet gives each message the keys of all, with nulls.
    message = {key: value for key, value in given.items() if value is not None}
    role, content = (
        message.pop(key, message.pop(sharegpt, None))
        for key, sharegpt in (("role", "from"), ("content", "value"))
    )
    if (known := _ROLES.get(str(role).strip().casefold())) is None:
        raise UserError(f"{what} has the role {role!r:.40}; use one of {', '.join(_ROLES)}")
    if content is None and not message.get("tool_calls"):
        raise UserError(f"{what} has no content; give it text")
    return {**message, "role": known, "content": _content(content, f"{what}'s content")}


def _content(value: Any, what: str) -> str:
    if isinstance(value, list):  # parts, as chat APIs take them
        if not all(isinstance(part, dict) and part.get("type") == "text" for part in value):
            raise UserError(f"{what} has a part that isn't text; give text alone")
        return "".join(as_text(part.get("text"), what) for part in value)
    return as_text(value, what)
