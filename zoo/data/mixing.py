"""Several sources, mixed by weight. Each is loaded by itself, and their examples are mixed."""

import dataclasses
import functools
import hashlib
import itertools
import math
from collections.abc import Callable, Sequence
from fractions import Fraction
from typing import Any

import numpy as np

from zoo.data import prepared, tasks, tokenizers
from zoo.data.batches import Batch, Data, Examples, Numbers
from zoo.data.config import DataConfig
from zoo.errors import UserError
from zoo.models import ModelConfig

Loader = Callable[[DataConfig, ModelConfig], Data]
_NONE_HELD_OUT: dict[str, Any] = {"held_out": 0.0, "held_out_source": "", "held_out_split": ""}


@dataclasses.dataclass(frozen=True)
class Joined:
    """Every example of each part, once."""

    parts: Sequence[Examples]

    def __len__(self) -> int:
        return sum(map(len, self.parts))

    def batch(self, rows: Numbers, epochs: Numbers, seed: int) -> Batch:
        starts = np.cumsum([0, *map(len, self.parts)])
        owners = np.searchsorted(starts, rows, side="right") - 1
        return self._gather(owners, rows - starts[owners], epochs, seed)

    def fingerprint(self) -> str:
        return _hash([part.fingerprint() for part in self.parts])

    def _gather(self, owners: Numbers, rows: Numbers, epochs: Numbers, seed: int) -> Batch:
        """A batch with each example from the part that `owners` gives for it."""
        # Text has no `segments`. Beside conversations, all of its row is segment 1.
        batch = {
            name: np.full((len(rows), *array.shape[1:]), name == "segments", array.dtype)
            for name, array in self._example.items()
        }
        for owner in np.unique(owners):
            own = owners == owner
            for name, array in self.parts[owner].batch(rows[own], epochs[own], seed).items():
                batch[name][own] = array
        return batch

    @functools.cached_property
    def _example(self) -> Batch:
        """Each array that any part has, for its shape and dtype."""
        first = np.zeros(1, np.int64)
        batches = (part.batch(first, first, 0) for part in self.parts if len(part))
        return {name: array for batch in batches for name, array in batch.items()}


@dataclasses.dataclass(frozen=True)
class Mixed(Joined):
    """As many examples as the parts have together, drawn from each by its share.

    Each epoch takes up a part where the last one left it, so all its examples get their turn.
    """

    shares: Sequence[Fraction]

    def batch(self, rows: Numbers, epochs: Numbers, seed: int) -> Batch:
        total = len(self)
        places = zip(rows.tolist(), epochs.tolist(), strict=True)
        drawn = [self._draw(epoch * total + row, seed) for row, epoch in places]
        owners, own_rows, own_epochs = np.array(drawn).T
        return self._gather(owners, own_rows, own_epochs, seed)

    def fingerprint(self) -> str:
        return _hash([super().fingerprint(), *map(str, self.shares)])

    def _draw(self, number: int, seed: int) -> tuple[int, int, int]:
        """The part of the mix's example `number`, and its row and epoch there."""
        for owner, share in enumerate(self._shares_of_rest):
            # A part takes evenly spaced numbers, and the next parts count only those left.
            before = number * share.numerator // share.denominator
            if (number + 1) * share.numerator // share.denominator > before:
                count = len(self.parts[owner])
                epoch, place = divmod(before, count)
                return owner, (seed + place * _stride(count)) % count, epoch
            number -= before
        raise AssertionError("the last part takes all that is left")

    @functools.cached_property
    def _shares_of_rest(self) -> list[Fraction]:
        return [share / sum(self.shares[n:]) for n, share in enumerate(self.shares)]


def load(config: DataConfig, model: ModelConfig, load_one: Loader, *, whole: bool) -> Data:
    """The mix that `data.weights` describes. `load_one` loads a single source."""
    configs, weights = zip(*config.parts, strict=True)
    names = [each.source for each in configs]
    configs = _held_out_by_kind(configs, model)
    parts = _load_alike(configs, model, load_one)
    _check_alike(dict(zip(names, parts, strict=True)))
    exact = [Fraction(str(weight)) for weight in weights]  # so that 0.3,0.1 is 3,1
    shares = [weight / sum(exact) for weight in exact]
    train = Mixed([part.train for part in parts], shares)
    held_out = [part.held_out for part in parts]
    if config.held_out_source:  # a part has all of it or none
        held_out = [max(held_out, key=len)]
    held_out.sort(key=len)  # a short evaluation could miss the smallest, unless it is first
    notes = []
    for name, part, share in zip(names, parts, shares, strict=True):
        if not whole:
            notes.append(
                f"{name}: {float(share):.1%} of the mix; an epoch takes its {len(part.train):,} "
                f"examples {float(share * len(train) / len(part.train)):,.2f} times"
            )
        notes += (f"{name}: {note}" for note in part.notes)
    return dataclasses.replace(parts[0], train=train, held_out=Joined(held_out), notes=tuple(notes))


def _held_out_by_kind(configs: Sequence[DataConfig], model: ModelConfig) -> tuple[DataConfig, ...]:
    """Leaves a held-out source to the sources that are text if it is, or else conversations."""
    if not (other := configs[0].held_out_source and configs[0].held_out_config):
        return tuple(configs)
    task = tasks.for_source(other, model)
    alike = [tasks.for_source(each, model) is task for each in configs]
    return tuple(
        each if fits or not any(alike) else dataclasses.replace(each, **_NONE_HELD_OUT)
        for each, fits in zip(configs, alike, strict=True)
    )


def _load_alike(configs: Sequence[DataConfig], model: ModelConfig, load_one: Loader) -> list[Data]:
    """Loads each source, with a prepared folder's tokenizer and with the most classes."""
    found: dict[DataConfig, Data] = {}
    tokenizer = configs[0].tokenizer
    for config in sorted(dict.fromkeys(configs), key=lambda each: not prepared.exists(each.source)):
        found[config] = load_one(dataclasses.replace(config, tokenizer=tokenizer), model)
        if tokenizer == tokenizers.BYTES:
            tokenizer = found[config].tokenizer.name
    labels = max((found[config].labels for config in configs), key=len)
    for config, part in found.items():
        if part.labels != labels and set(part.labels) <= set(labels):
            found[config] = load_one(config, dataclasses.replace(model, labels=labels))
    return [found[config] for config in configs]


def _check_alike(parts: dict[str, Data]) -> None:
    (first_name, first), *others = parts.items()
    for name, part in others:
        both = f"{first_name} and {name} can't be mixed"
        if (part.tokenizer.digest, part.vocabulary) != (first.tokenizer.digest, first.vocabulary):
            raise UserError(
                f"{both}: their ids are from different tokenizers; set data.tokenizer, and "
                "prepare each with it"
            )
        if part.labels != first.labels:
            classes = " against ".join(", ".join(each.labels[:12]) for each in (first, part))
            raise UserError(f"{both}: their classes are {classes}; give one source all of them")


@functools.cache
def _stride(count: int) -> int:
    """A step that visits each of `count` rows once, and spreads a part of an epoch over all."""
    golden = round(count * (math.sqrt(5) - 1) / 2)
    return next(step for step in itertools.count(golden) if math.gcd(step, count) == 1)


def _hash(texts: Sequence[str]) -> str:
    return hashlib.sha256(" ".join(texts).encode()).hexdigest()
