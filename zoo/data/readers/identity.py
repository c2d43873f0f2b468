"""Hashes that find copies of a record, and conversations that are the start of another."""

import hashlib
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from zoo.data.readers.records import Conversation, Record


def starts(record: Record) -> list[int]:
    """The 64-bit hash that a conversation would have if it ended at each of its answers.

    The last one is the record's own, and a plain text has only that one. They cover the text alone,
    so that duplicates land in the same split. A pair is known by its prompt, whatever its answers.
    """
    if record.rejected:
        return _up_to_each_question(record.rejected)
    if record.conversation and (found := _up_to_each("assistant", record.conversation.messages)):
        return found
    content = f"{record.text.strip()}\0{record.pair.strip()}".encode()
    return [int.from_bytes(hashlib.sha256(content).digest()[:8])]


class HeldOut:
    """The set of held-out records. Each is given by its `starts`."""

    def __init__(self, records: Iterable[Sequence[int]] = ()) -> None:
        self._wholes: set[int] = set()
        self._starts: set[int] = set()
        for each in records:
            self.add(each)

    def add(self, starts: Sequence[int]) -> None:
        self._wholes.add(starts[-1])
        self._starts.update(starts[:-1])

    def overlaps(self, starts: Sequence[int]) -> bool:
        """Whether a record is a held-out one, goes on from one, or is the start of one."""
        return starts[-1] in self._starts or not self._wholes.isdisjoint(starts)


def _up_to_each_question(side: Conversation) -> list[int]:
    """A hash of a pair's prompt up to and including each of the user's turns."""
    prompt = side.messages[: min(side.targets, default=len(side.messages))]
    return _up_to_each("user", prompt)


def _up_to_each(role: str, messages: Sequence[Mapping[str, Any]]) -> list[int]:
    """A hash of the messages up to and including each turn of `role`."""
    found, running, separator = [], hashlib.sha256(), ""
    for message in messages:
        said = message["content"]
        if message["role"] == "assistant":  # Files often drop reasoning once later turns follow.
            said = said.rpartition("</think>")[2]
        running.update(f"{separator}{message['role']}: {said.strip()}".encode())
        separator = "\n"
        if message["role"] == role:
            ended = running.copy()
            ended.update(b"\0")
            found.append(int.from_bytes(ended.digest()[:8]))
    return found
