"""Which checkpoints have the lowest held-out loss. Their manifests say, so no kill loses it."""

import collections
import contextlib
from typing import NamedTuple

from etils import epath

from zoo.checkpoints import store
from zoo.runtime import hosts


class Score(NamedTuple):
    """A checkpoint's evaluation, which is `held_out` in its manifest's `data`."""

    loss: float
    examples: str  # identifies those it was measured on: only losses on the same ones compare


def read(folder: epath.Path) -> dict[int, Score]:
    """The scores by step, of the checkpoints that have one. All hosts call it."""
    found = []
    with hosts.together():
        for step in store.steps(folder) if hosts.is_first() else ():
            with contextlib.suppress(store.DamagedCheckpointError):
                if score := store.read_manifest(folder / str(step)).data.get("held_out"):
                    found.append((step, score))
    return {step: Score(**score) for step, score in hosts.gather(found)[0]}


def steps(scores: dict[int, Score], count: int) -> dict[str, list[int]]:
    """The `count` best steps for each set of examples, best first. A tie goes to the earlier."""
    ranked = collections.defaultdict(list)
    for step in sorted(scores, key=lambda step: (scores[step].loss, step)):
        ranked[scores[step].examples].append(step)
    return {examples: each[:count] for examples, each in ranked.items()}
