"""`metrics.jsonl`, with one line for each step, and TensorBoard events."""

import json
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from etils import epath
from tensorboardX import SummaryWriter

from zoo.training import workdir

Record = dict[str, Any]


def read(root: epath.Path) -> list[Record]:
    """A run's records, without a last line that a kill cut short."""
    path = root / workdir.METRICS
    records = []
    for line in path.read_bytes().splitlines() if path.exists() else ():
        try:
            records.append(json.loads(line))
        except ValueError:
            continue
    return [record for record in records if isinstance(record, dict) and "step" in record]


class Log:
    """Opening it drops what came after `step`, since the run will take those steps again."""

    def __init__(self, root: epath.Path, step: int) -> None:
        kept = [record for record in read(root) if step and record["step"] <= step]
        workdir.write_whole(root / workdir.METRICS, "".join(map(_line, kept)))
        self._path = root / workdir.METRICS
        self._events = SummaryWriter(str(root), purge_step=step + 1 if step else 0)

    def write(self, records: Sequence[Record]) -> None:
        """Appends `records`. TensorBoard gets the last."""
        with self._path.open("a") as file:
            file.write("".join(map(_line, records)))
        for tag, value in _scalars(records[-1]):
            if tag != "step" and math.isfinite(value):
                self._events.add_scalar(tag, value, records[-1]["step"])

    def close(self) -> None:
        self._events.close()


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
