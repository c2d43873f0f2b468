"""Pairs of a chosen and a rejected answer, once they are ids."""

import hashlib
import itertools

import numpy as np
from numpy.typing import NDArray

from zoo.data.batches import Batch, Numbers
from zoo.data.chat.corpus import Corpus


def keys(batch: Batch) -> NDArray[np.uint64]:
    """A hash of each pair in a batch, as `[rows, length // 2]`; 0 past a row's last pair.

    It covers only the pair's own tokens and targets, so it is the same in any row, mix or run.
    """
    rows, length = batch["segments"].shape
    found = np.zeros((rows, length // 2), np.uint64)
    for row, segments in enumerate(batch["segments"]):
        is_chosen = segments % 2
        columns = [batch["inputs"][row], batch["targets"][row], batch["weights"][row], is_chosen]
        tokens = np.stack(columns, axis=1).astype("<i4")
        # The padding comes last, so the segments before it are in order.
        numbers = np.arange(1, segments.max() + 2, 2)
        bounds = np.searchsorted(segments[segments > 0], numbers)
        for index, (start, stop) in enumerate(itertools.pairwise(bounds)):
            digest = hashlib.sha256(tokens[start:stop].data).digest()
            found[row, index] = int.from_bytes(digest[:8])
    return found


def sameness(corpus: Corpus, limits: Numbers) -> tuple[NDArray[np.bool_], NDArray[np.bool_]]:
    """Whether each pair's sides are the same when whole, and whether they are within `limits`."""

    def taught(number: int, most: int) -> bytes:
        """A side's first `most` tokens, without what follows the last target among them."""
        start = corpus.offsets[number]
        is_target = corpus.is_target.read(start, start + min(corpus.lengths[number], most))
        stop = start + len(np.trim_zeros(is_target, "b"))
        return corpus.tokens.read(start, stop).tobytes()

    whole, within = np.zeros((2, len(corpus.table) // 2), bool)
    for index, chosen in enumerate(range(0, len(corpus.table), 2)):
        longer, kept = corpus.lengths[chosen : chosen + 2].max(), limits[chosen] + 1
        whole[index] = taught(chosen, longer) == taught(chosen + 1, longer)
        if longer > kept:
            within[index] = taught(chosen, kept) == taught(chosen + 1, kept)
    return whole, whole | within
