"""Which of a row's fields the config asks for, and the `Record` that their values make."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from zoo.data.config import PREFERENCE, PROMPTS, DataConfig
from zoo.data.readers import conversations, preferences, records
from zoo.data.readers.records import Record
from zoo.errors import UserError

_MOST_REMARKS = 30


def choose(
    config: DataConfig, present: Sequence[str], place: str, tally: records.Tally
) -> dict[str, int]:
    """Where each field to read is among `present`, by its role. Refuses a row that lacks one.

    A row with no text is read as a conversation, unless the config says what it must be. The
    fields that a conversation leaves unread are noted in `tally`.
    """
    wanted = _wanted(config, present)
    if not wanted and config.task == PROMPTS:
        names = ", ".join(name for each in _prompt_layouts(config) for name in each.values())
        raise UserError(
            f"{place}: no prompt ({names}) among {_shown(present)}; set data.text_field"
        )
    if not wanted:
        _check_has_no_pairs(config, present, place)
        layouts = "; ".join(" and ".join(needed.values()) for needed in conversations.LAYOUTS)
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
            if name == DataConfig.text_field:
                _check_has_no_pairs(config, present, place)
            remedy = f"set data.{role}_field"
            if config.task == PREFERENCE and role != "prompt":
                remedy += (
                    ". Preference tuning needs two answers to each prompt; to train on "
                    "conversations with one, use --config=finetune_chat, or data.task=chat"
                )
            if _may_be_chat(config):
                remedy += ", or data.prompt_field and data.completion_field"
            raise UserError(f"{place}: no field {name!r} among {_shown(present)}; {remedy}")
        columns[role] = found[0]
    if "text" not in columns:
        for index, name in enumerate(present):
            # The remarks have a limit, since every record of a JSON file could bring new fields.
            if name and index not in columns.values() and len(tally.remarks) < _MOST_REMARKS:
                tally.remark(f"Not read: the field {name[:40]!r}")
    return columns


def has(config: DataConfig, present: Sequence[str]) -> bool:
    """Whether the fields to read are all among `present`."""
    wanted = set(map(records.normalized, _wanted(config, present).values()))
    return bool(wanted) and wanted <= set(map(records.normalized, present))


def has_text(config: DataConfig, present: Sequence[str]) -> bool:
    wanted = [config.text_field, "prompt"] if config.task == PROMPTS else [config.text_field]
    return any(_is_like(name, each) for name in present for each in wanted)


def record(values: Mapping[str, Any], place: str) -> Record:
    """The record for a row. The keys of `values` are the roles that `choose` returned."""
    if "text" in values:
        found = Record(place=place, **{r: _text(value, r, place) for r, value in values.items()})
    elif "chosen" in values:
        chosen, rejected = preferences.parse_pair(_by_turns(values), place)
        text = f"{chosen.text}\n{rejected.text}"
        found = Record(text, place, conversation=chosen, rejected=rejected)
    else:
        conversation = conversations.parse_conversation(_by_turns(values), place)
        found = Record(
            conversation.text,
            place,
            conversation=conversation,
            is_written_as_turns="turns" in values,
        )
    if max(len(found.text), len(found.pair)) > records.MAX_RECORD:
        raise records.too_long(place)
    return found


def _wanted(config: DataConfig, present: Sequence[str]) -> dict[str, str]:
    """The name of each field to read, by its role; none if a conversation is needed and absent."""
    names = set(map(records.normalized, present))
    usable = names - set(map(records.normalized, config.ignored_fields.split(",")))
    if config.task == PROMPTS:
        found = (
            x for x in _prompt_layouts(config) if usable >= {*map(records.normalized, x.values())}
        )
        return next((_with_optional(layout, usable) for layout in found), {})
    if config.task == PREFERENCE:
        return _with_optional(_pair_layout(config, usable), usable)
    if config.prompt_field:
        named = {"prompt": config.prompt_field, "completion": config.completion_field}
        return _with_optional(named, usable)
    must_be_chat = config.task == "chat"
    if must_be_chat or (_may_be_chat(config) and not has_text(config, present)):
        for needed in conversations.LAYOUTS:
            if usable >= set(needed.values()):
                return _with_optional(needed, usable)
    if must_be_chat:
        return {}
    named = {"text": config.text_field, "pair": config.pair_field, "label": config.label_field}
    return {role: name for role, name in named.items() if name}


def _pair_layout(config: DataConfig, names: set[str]) -> dict[str, str]:
    """The fields of a pair. The prompt is optional, since the sides may hold it."""
    sides = {"chosen": config.chosen_field, "rejected": config.rejected_field}
    if config.prompt_field:
        return sides | {"prompt": config.prompt_field}
    others = names - set(map(records.normalized, sides.values()))
    return sides | next((x for x in preferences.PROMPT_LAYOUTS if others >= {*x.values()}), {})


def _check_has_no_pairs(config: DataConfig, present: Sequence[str], place: str) -> None:
    """Names the remedy for a row of preferences that another task can't read."""
    sides = config.chosen_field, config.rejected_field
    has_sides = all(any(_is_like(name, side) for name in present) for side in sides)
    if has_sides and config.task != PREFERENCE:
        raise UserError(
            f"{place} is a pair of a chosen and a rejected answer; train on pairs with "
            "--config=finetune_dpo, or data.task=preference"
        )


def _prompt_layouts(config: DataConfig) -> Sequence[dict[str, str]]:
    is_named = config.text_field != DataConfig.text_field
    return [{"prompt": config.text_field}] if is_named else conversations.PROMPT_LAYOUTS


def _with_optional(layout: dict[str, str], names: set[str]) -> dict[str, str]:
    others = names - set(map(records.normalized, layout.values()))
    return layout | {name: name for name in conversations.optional_fields(layout) if name in others}


def _may_be_chat(config: DataConfig) -> bool:
    """Whether the config leaves it open if the rows are texts or conversations."""
    is_decided = config.task or config.label_field or config.pair_field or config.prompt_field
    return not is_decided and config.text_field == DataConfig.text_field


def _text(value: Any, role: str, place: str) -> Any:
    if role == "label" and isinstance(value, int | float):
        return json.dumps(value)
    remedy = f"set data.{role}_field"
    if role == "text" and isinstance(value, list):
        remedy += " to a field with text, or leave it out to read conversations"
    return records.as_text(value, f"{place}: the {role}", remedy)


def _by_turns(values: Mapping[str, Any]) -> dict[str, Any]:
    return {r: x if r == "chat_template_kwargs" else _by_turn(x) for r, x in values.items()}


def _by_turn(value: Any) -> Any:
    """Turns a dict of equally long lists into a list of dicts, and leaves any other value alone.

    TFDS and Hugging Face's `Sequence` store a list of messages in the first form.
    """
    lists = list(value.values()) if isinstance(value, dict) else []
    if lists and all(isinstance(each, list) and len(each) == len(lists[0]) for each in lists):
        return [dict(zip(value, turn, strict=True)) for turn in zip(*lists, strict=True)]
    return value


def _is_like(one: str, other: str) -> bool:
    return records.normalized(one) == records.normalized(other)


def _shown(names: Sequence[str]) -> str:
    return ", ".join(repr(name[:40]) for name in names[:12]) or "none"
