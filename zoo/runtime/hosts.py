"""Messages between a run's hosts. All of them must make the same calls, in the same order.

In a run of one process, nothing here communicates.
"""

import contextlib
import json
from collections.abc import Iterator, Mapping
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils

from zoo.errors import UserError
from zoo.runtime import buckets

_BLOCK = 1024  # bytes; messages are padded to few sizes, since each size is compiled


def is_first() -> bool:
    """Whether this is host 0, which writes all files but the other hosts' checkpoint shards."""
    return jax.process_index() == 0


def gather(value: Any) -> list[Any]:
    """Every host's `value`, in order. It is sent as JSON."""
    if jax.process_count() == 1:
        return [value]
    content = json.dumps(value).encode()
    longest = int(multihost_utils.process_allgather(np.int32(len(content))).max())
    padded = np.frombuffer(content.ljust(-(-longest // _BLOCK) * _BLOCK), np.uint8)
    return [json.loads(row.tobytes()) for row in multihost_utils.process_allgather(padded)]


def whole(arrays: Any) -> Any:
    """NumPy copies of sharded arrays, on every host."""
    return multihost_utils.process_allgather(arrays, tiled=True)


def require_same(values: Mapping[str, Any], remedy: str) -> None:
    """Refuses hosts that differ in any of `values`."""
    first, *others = gather(values)
    for host, theirs in enumerate(others, 1):
        for name, value in first.items():
            if theirs.get(name) != value:
                raise UserError(
                    f"hosts 0 and {host} differ in {name}: {value} and {theirs.get(name)}; {remedy}"
                )


@contextlib.contextmanager
def together(kind: type[UserError] = UserError) -> Iterator[None]:
    """Raises on every host if the block fails on any, so that none is left waiting forever.

    Errors of `kind` stay of that kind. The block itself must not communicate.
    """
    own = None
    try:
        with buckets.as_user_errors():
            yield
    except (UserError, OSError) as error:
        own = error
    reports = gather([isinstance(own, kind), str(own)] if own else None)
    if own and all(report == reports[0] for report in reports):
        raise own
    if failures := [(report[0], host, report[1]) for host, report in enumerate(reports) if report]:
        is_of_kind, host, message = min(failures)
        raise (kind if is_of_kind else UserError)(f"on host {host}, {message}")
