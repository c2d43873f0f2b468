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
    if not (wanted := _wanted(config, present)):
        layouts = "; ".join(" and ".join(needed.values()) for needed, _ in conversations.LAYOUTS)
        raise UserError(
            f"{place}: no conversation ({layouts}) among {_shown(present)}; "
            "set data.prompt_field and data.completion_field"
        )
    columns = {}
    for role, name in wanted.items():
        found = [i for i, other in enumerate(present) if other == name]
        found = found or [i for i, other in enumerate(present) if _is_like(other, name)]
        if len(found) > 1:
            raise UserError(f"{place}: {len(found)} fields are called {name!r}; rename all but one")
        if not found:
            chat = ", or data.prompt_field and data.completion_field" * _may_be_chat(config)
            raise UserError(
                f"{place}: no field {name!r} among {_shown(present)}; set data.{role}_field{chat}"
            )
        columns[role] = found[0]
    return columns


def has(config: DataConfig, present: Sequence[str]) -> bool:
    """Whether the fields to read are all among `present`."""
    wanted = set(map(records.normalized, _wanted(config, present).values()))
    return bool(wanted) and wanted <= set(map(records.normalized, present))


def has_text(config: DataConfig, present: Sequence[str]) -> bool:
    return any(_is_like(name, config.text_field) for name in present)


def record(values: Mapping[str, Any], place: str) -> Record:
    """The record for a row's values, which are by the roles that `choose` gave."""
    if "text" in values:
        found = Record(place=place, **{r: _text(value, r, place) for r, value in values.items()})
    else:
        conversation = conversations.of({r: _by_turn(value) for r, value in values.items()}, place)
        found = Record(conversation.text, place, conversation=conversation)
    if max(len(found.text), len(found.pair)) > records.MAX_RECORD:
        raise records.too_long(place)
    return found


def _wanted(config: DataConfig, present: Sequence[str]) -> dict[str, str]:
    """The name of each field to read, by its role; none if a conversation is needed and absent."""
    names = set(map(records.normalized, present))
    if config.prompt_field:
        named = {"prompt": config.prompt_field, "completion": config.completion_field}
        others = names - set(map(records.normalized, named.values()))
        layouts = (extra for needed, extra in conversations.LAYOUTS if needed == named)
        optional = next(layouts, conversations.CONTEXT)
        return named | {name: name for name in optional if name in others}
    must_be_chat = config.task == conversations.ONLY
    if must_be_chat or (_may_be_chat(config) and not has_text(config, present)):
        for needed, optional in conversations.LAYOUTS:
            if names >= set(needed.values()):
                return needed | {name: name for name in optional if name in names}
    if must_be_chat:
        return {}
    named = {"text": config.text_field, "pair": config.pair_field, "label": config.label_field}
    return {role: name for role, name in named.items() if name}


def _may_be_chat(config: DataConfig) -> bool:
    is_told = config.task or config.label_field or config.pair_field or config.prompt_field
    return not is_told and config.text_field == DataConfig.text_field


def _text(value: Any, role: str, place: str) -> Any:
    if role == "label" and isinstance(value, int | float):
        return json.dumps(value)
    remedy = f"set data.{role}_field"
    if role == "text" and isinstance(value, list):
        remedy += " to a field with text, or leave it out to read conversations"
    return records.as_text(value, f"{place}: the {role}", remedy)


def _by_turn(value: Any) -> Any:
    """A list of messages, which TFDS and Hugging Face's `Sequence` store as a list for each key."""
    lists = list(value.values()) if isinstance(value, dict) else []
    if lists and all(isinstance(each, list) and len(each) == len(lists[0]) for each in lists):
        return [dict(zip(value, turn, strict=True)) for turn in zip(*lists, strict=True)]
    return value


def _is_like(one: str, other: str) -> bool:
    return records.normalized(one) == records.normalized(other)


def _shown(names: Sequence[str]) -> str:
    return ", ".join(repr(name[:40]) for name in names[:12]) or "none"
