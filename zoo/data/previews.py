"""One row of a batch as text, with its targets marked."""

import itertools

import numpy as np

from zoo.data.batches import Batch, Data, Numbers
from zoo.data.tokenizers import Tokenizer

_SEQUENCE = ("inputs", "targets", "weights")


def marked(row: Batch, dataset: Data, is_encoder: bool, *, has_pairs: bool = False) -> str:
    """The row's text, without its padding. Each target is between ⟦ and ⟧."""
    tokenizer = dataset.tokenizer
    if not is_encoder:
        segments = row.get("segments", np.ones_like(row["inputs"]))
        numbers = range(1, segments.max() + 1)
        texts = [
            _sequence({name: row[name][segments == n] for name in _SEQUENCE}, tokenizer)
            for n in numbers
        ]
        if has_pairs:
            return "\n".join(
                f"--- Pair {n // 2 + 1}, {('chosen', 'rejected')[n % 2]} ---\n{text}"
                for n, text in enumerate(texts)
            )
        return "\n--- and, in the same row ---\n".join(texts)
    present = row.get("mask", np.ones_like(row["inputs"])) != 0
    if dataset.labels:
        label = dataset.labels[int(row["targets"])]
        return f"{tokenizer.spelled(row['inputs'][present].tolist())} ⟦{label}⟧"
    is_target = row["weights"][present] != 0
    ids = np.where(is_target, row["targets"][present], row["inputs"][present])
    return _bracketed(ids, is_target, tokenizer)


def _sequence(row: Batch, tokenizer: Tokenizer) -> str:
    """A decoder's row as text. Every target but the last is also the next input."""
    ids = np.append(row["inputs"], row["targets"][-1])
    is_target = np.append(False, row["weights"] != 0)
    count = len(ids) if is_target[-1] else len(ids) - 1
    return _bracketed(ids[:count], is_target[:count], tokenizer)


def _bracketed(ids: Numbers, is_target: Numbers, tokenizer: Tokenizer) -> str:
    pieces, start = [], 0
    for counts, run in itertools.groupby(is_target.tolist()):
        stop = start + len(list(run))
        # A token's spelling can depend on those before it, as a word's leading space does.
        context = ids[max(start - 8, 0) : start].tolist()
        whole = tokenizer.spelled(context + ids[start:stop].tolist())
        text = whole[len(tokenizer.spelled(context)) :]
        pieces.append(f"⟦{text}⟧" if counts else text)
        start = stop
    return "".join(pieces)
