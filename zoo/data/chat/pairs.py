"""Finds the pairs whose chosen and rejected sides have the same ids, and so teach nothing."""

import numpy as np
from numpy.typing import NDArray

from zoo.data.batches import Numbers
from zoo.data.chat.corpus import Corpus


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
        longer, kept = int(corpus.lengths[chosen : chosen + 2].max()), int(limits[chosen]) + 1
        whole[index] = taught(chosen, longer) == taught(chosen + 1, longer)
        if longer > kept:
            within[index] = taught(chosen, kept) == taught(chosen + 1, kept)
    return whole, whole | within
