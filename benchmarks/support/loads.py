"""Made-up loads for a layer of experts."""

import numpy as np

# An expert's chance of being chosen goes as its rank to the minus this power.
SKEWS = {"balanced": 0.0, "skewed": 1.0}


def draw(load: str, tokens: int, experts: int, active: int) -> np.ndarray:
    """How many tokens each expert gets, if each token chooses `active` different ones at random."""
    rng = np.random.default_rng(0)
    scores = -SKEWS[load] * np.log(1 + rng.permutation(experts))
    chosen = np.argsort(scores + rng.gumbel(size=(tokens, experts)))[:, -active:]
    return np.bincount(chosen.ravel(), minlength=experts).astype(np.int32)
