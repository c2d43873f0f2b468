"""Which of a row's fields the config asks for, and the `Record` that their values make."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from zoo.data.config import DataConfig
from zoo.data.readers import conversations, records
from zoo.data.readers.records import Record
from zoo.errors import UserError


def choose(config: DataConfig, present: Sequence[str], place: str) -> dict[str, int]:
    """Where each field to read is among `present`, by its role. Refuses a row that lacks one.

    A row with no text is read as a conversation, unless the config says what it must be.
    """
    if config.prompt_field:
        wanted = {"prompt": config.prompt_field, "completion": config.completion_field}
        return _find(wanted, present, place)
    names = set(map(records.normalized, present))
    may_be_chat = not (config.task or config.label_field or config.pair_field)
    if config.task == "chat" or (may_be_chat and config.text_field == "text" not in names):
        for needed, optional in conversations.LAYOUTS:
            if names >= set(needed.values()):
                return _find(needed | {n: n for n in optional if n in names}, present, place)
    if config.task == "chat":
        layouts = "; ".join(" and ".join(needed.values()) for needed, _ in conversations.LAYOUTS)
        raise UserError(
            f"{place}: no conversation ({layouts}) among {records.shown(present)}; "
            "set data.prompt_field and data.completion_field"
        )
    return _find(records.wanted_fields(config), present, place)


def record(values: Mapping[str, Any], place: str) -> Record:
    """The record for a row's values, which are by the roles that `choose` gave."""
    if "text" not in values:
        conversation = conversations.of(values, place)
        return Record(conversation.text, place, conversation=conversation)
    texts: dict[str, Any] = {}
    for role, value in values.items():
        if role == "label" and isinstance(value, int | float):
            value = json.dumps(value)
        texts[role] = records.as_text(value, f"{place}: the {role}", f"set data.{role}_field")
    return Record(place=place, **texts)


def _find(wanted: Mapping[str, str], present: Sequence[str], place: str) -> dict[str, int]:
    return {role: records.find_field(role, name, present, place) for role, name in wanted.items()}
