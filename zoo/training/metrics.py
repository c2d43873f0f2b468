"""`metrics.jsonl`, with one line for each step, and TensorBoard events."""

import contextlib
import json
import math
import os
import time
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from etils import epath
from tensorboardX.event_file_writer import EventsWriter
from tensorboardX.proto.event_pb2 import Event, SessionLog
from tensorboardX.proto.summary_pb2 import Summary

from zoo.checkpoints import workdir

Record = dict[str, Any]
_FLUSH_SECONDS = 60


def read(root: epath.Path) -> list[Record]:
    """A run's records, without a last line that a kill cut short."""
    path = root / workdir.METRICS
    records = []
    for line in path.read_bytes().splitlines() if path.exists() else ():
        with contextlib.suppress(ValueError):
            records.append(json.loads(line))
    return [record for record in records if isinstance(record, dict) and "step" in record]


class Log:
    """A run's metric files. Opening it drops records after `step`, which the run will redo."""

    def __init__(self, root: epath.Path, step: int) -> None:
        self._root, self._path = root, root / workdir.METRICS
        kept = [record for record in read(root) if step and record["step"] <= step]
        workdir.write_whole(self._path, "".join(map(_line, kept)))
        self._unsent: list[str] = []
        self._flushed = time.monotonic()
        with workdir.writing(root):
            # Not SummaryWriter, whose thread dies on a full disk and leaves the run waiting.
            self._events = EventsWriter(str(root / "events"), f".{step}")
            restart = SessionLog(status=SessionLog.START)  # TensorBoard drops the later steps
            self._add_event(step + 1 if step else 0, session_log=restart)

    def write(self, records: Sequence[Record]) -> None:
        """Appends `records`. TensorBoard gets the last."""
        with workdir.writing(self._root):
            if workdir.is_remote(self._path):
                self._unsent += map(_line, records)
            else:
                with self._path.open("a") as file:
                    file.write("".join(map(_line, records)))
            values = [
                Summary.Value(tag=tag, simple_value=value)
                for tag, value in _scalars(records[-1])
                if tag != "step" and math.isfinite(value)
            ]
            self._add_event(records[-1]["step"], summary=Summary(value=values))
        if time.monotonic() - self._flushed > _FLUSH_SECONDS:
            self.flush()

    def flush(self) -> None:
        """Writes everything out. Call it before a checkpoint, so that a resume finds each step."""
        with workdir.writing(self._root):
            if self._unsent:  # a file in a bucket can't be appended to
                self._path.write_bytes(self._path.read_bytes() + "".join(self._unsent).encode())
                self._unsent = []
            elif not workdir.is_remote(self._path):
                with open(self._path, "ab") as file:
                    os.fsync(file.fileno())
            self._events.flush()
        self._flushed = time.monotonic()

    def close(self) -> None:
        self.flush()
        self._events.close()

    def _add_event(self, step: int, **content: Any) -> None:
        self._events.write_event(Event(wall_time=time.time(), step=step, **content))


def finite(value: Any) -> Any:
    """`value` with null for each number that JSON can't hold."""
    if isinstance(value, Mapping):
        return {key: finite(item) for key, item in value.items()}
    return None if isinstance(value, float) and not math.isfinite(value) else value


def _line(record: Record) -> str:
    return json.dumps(finite(record)) + "\n"


def _scalars(record: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, float]]:
    for key, value in record.items():
        if isinstance(value, Mapping):
            yield from _scalars(value, f"{prefix}{key}/")
        else:
            yield prefix + key, value
