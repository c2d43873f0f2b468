"""`metrics.jsonl`, with one line for each step, and TensorBoard events."""

import contextlib
import json
import math
import os
import time
from collections.abc import Mapping, Sequence
from typing import Any

from etils import epath
from flax import traverse_util
from tensorboardX.event_file_writer import EventsWriter
from tensorboardX.proto.event_pb2 import Event, SessionLog
from tensorboardX.proto.summary_pb2 import Summary

from zoo.checkpoints import workdir
from zoo.errors import UserError
from zoo.runtime import atomic, jsons

Record = dict[str, Any]
_FLUSH_SECONDS = 60


def read(root: epath.Path) -> list[Record]:
    """A run's records, without a last line that a kill cut short."""
    path = root / workdir.METRICS
    records = []
    for line in path.read_bytes().splitlines() if path.exists() else ():
        with contextlib.suppress(ValueError):
            records.append(jsons.loads(line))
    return [r for r in records if isinstance(r, dict) and isinstance(r.get("step"), int)]


class Log:
    """A run's metric files. Opening it drops records after `step`, which the run will redo."""

    def __init__(self, root: epath.Path, step: int) -> None:
        self._root, self._path, self._step = root, root / workdir.METRICS, step
        kept = [record for record in read(root) if step and record["step"] <= step]
        workdir.write_whole(self._path, "".join(map(_line, kept)))
        self._unsent: list[str] = []
        self._flushed = time.monotonic()
        with self._writing():
            # Not SummaryWriter, whose thread dies on a full disk and leaves the run waiting.
            self._events = EventsWriter(str(root / "events"), f".{step}")
            restart = SessionLog(status=SessionLog.START)  # TensorBoard drops the later steps
            self._add_event(step + 1 if step else 0, session_log=restart)

    def write(self, records: Sequence[Record]) -> None:
        """Appends `records`. TensorBoard gets the last."""
        self._step = records[-1]["step"]
        with self._writing():
            if workdir.is_remote(self._path):
                self._unsent += map(_line, records)
            else:
                with self._path.open("a") as file:
                    file.write("".join(map(_line, records)))
            values = [
                Summary.Value(tag=tag, simple_value=value)
                for tag, value in traverse_util.flatten_dict(records[-1], sep="/").items()
                if tag != "step" and math.isfinite(value)
            ]
            self._add_event(records[-1]["step"], summary=Summary(value=values))
        if time.monotonic() - self._flushed > _FLUSH_SECONDS:
            self.flush()

    def flush(self) -> None:
        """Writes everything out. Call it before a checkpoint, so that a resume finds each step."""
        with self._writing():
            if self._unsent:  # a file in a bucket can't be appended to
                self._path.write_bytes(self._path.read_bytes() + "".join(self._unsent).encode())
                self._unsent = []
            elif not workdir.is_remote(self._path):
                with open(self._path, "ab") as file:
                    os.fsync(file.fileno())
            self._events.flush()
        self._flushed = time.monotonic()

    def __enter__(self) -> "Log":
        return self

    def __exit__(self, failure: type[BaseException] | None, *_: object) -> None:
        # On a full disk this fails too, and must not hide the error that stopped the run.
        unreported = contextlib.suppress(UserError) if failure else contextlib.nullcontext()
        with unreported, self._writing(), contextlib.closing(self._events):
            self.flush()

    def _writing(self) -> contextlib.AbstractContextManager[None]:
        return atomic.writing(f"the metrics of step {self._step} in {self._root}")

    def _add_event(self, step: int, **content: Any) -> None:
        self._events.write_event(Event(wall_time=time.time(), step=step, **content))


def finite(value: Any) -> Any:
    """`value` with null for each number that JSON can't hold."""
    if isinstance(value, Mapping):
        return {key: finite(item) for key, item in value.items()}
    return None if isinstance(value, float) and not math.isfinite(value) else value


def _line(record: Record) -> str:
    return json.dumps(finite(record)) + "\n"


def cross_entropy(record: Record) -> Any:
    """An evaluation's loss, without the divergence from any teacher."""
    return record.get("eval_cross_entropy", record.get("eval_loss"))
