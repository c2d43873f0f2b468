"""Several sources, mixed by weight. Each is loaded by itself, and their examples are mixed."""

import dataclasses
import functools
import hashlib
import itertools
import math
from collections.abc import Callable, Sequence
from fractions import Fraction

import numpy as np

from zoo.data import leaks, prepared, tokenizers
from zoo.data.batches import Batch, Data, Examples, Numbers
from zoo.data.config import DataConfig
from zoo.errors import UserError
from zoo.models import ModelConfig

Loader = Callable[[DataConfig, ModelConfig], Data]
Kind = Callable[[DataConfig, ModelConfig], object]  # gives the task that reads a source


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
        batch = {k: np.zeros((len(rows), *x.shape[1:]), x.dtype) for k, x in self._example.items()}
        if "segments" in batch:  # Plain text has none, so each of its rows is one segment.
            batch["segments"][...] = 1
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

    Each epoch goes on in a part from where the last one stopped, so every example gets its turn.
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
            # Each part takes evenly spaced numbers. The later parts number the rest from 0 again.
            before = number * share.numerator // share.denominator
            if (number + 1) * share.numerator // share.denominator > before:
                count = len(self.parts[owner])
                epoch, place = divmod(before, count)
                return owner, (seed + place * _stride(count)) % count, epoch
            number -= before
        raise AssertionError("the last part takes all that is left")

    @functools.cached_property
    def _shares_of_rest(self) -> list[Fraction]:
        """Each part's share of the examples that the parts before it leave."""
        return [share / sum(self.shares[n:]) for n, share in enumerate(self.shares)]


def load(
    config: DataConfig, model: ModelConfig, load_one: Loader, kind: Kind, *, whole: bool
) -> Data:
    """The mix that `data.weights` describes. `load_one` loads one source, of some `kind`."""
    configs, weights = zip(*config.parts, strict=True)
    names = [each.source for each in configs]
    configs = _held_out_by_kind(_for_their_sources(configs), model, kind)
    parts = _load_alike(configs, model, load_one)
    _check_alike(dict(zip(names, parts, strict=True)))
    if not whole:
        parts = [
            leaks.without_held_out(part, parts[:n] + parts[n + 1 :]) for n, part in enumerate(parts)
        ]
        for name, part in zip(names, parts, strict=True):
            if not len(part.train):
                raise UserError(f"the other sources hold out all of {name}; take it out of the mix")
    exact = [Fraction(str(weight)) for weight in weights]  # so that 0.3,0.1 is 3,1
    shares = [weight / sum(exact) for weight in exact]
    train = Mixed([part.train for part in parts], shares)
    held_out = [part.held_out for part in parts]
    if config.held_out_source:  # Every part that was given this source has a whole copy of it.
        held_out = [next(held_out[n] for n, each in enumerate(configs) if each.held_out_source)]
    held_out.sort(key=len)  # A short evaluation could miss the smallest part, unless it is first.
    notes = []
    for name, part, share in zip(names, parts, shares, strict=True):
        if not whole:
            notes.append(
                f"{name}: {float(share):.1%} of the mix; an epoch takes its {len(part.train):,} "
                f"examples {float(share * len(train) / len(part.train)):,.2f} times"
            )
        notes += (f"{name}: {note}" for note in part.notes)
    return dataclasses.replace(parts[0], train=train, held_out=Joined(held_out), notes=tuple(notes))


def _for_their_sources(configs: Sequence[DataConfig]) -> tuple[DataConfig, ...]:
    """Resets, for each prepared folder, the keys that are meant for the other sources.

    Those are the date and, if the mix has any ordinary files, the keys that say how to read them.
    """
    has_files = not all(prepared.exists(each.source) for each in configs)
    keys = ("date", *prepared.READING_KEYS) if has_files else ("date",)
    defaults = {key: getattr(DataConfig, key) for key in keys}
    return tuple(
        dataclasses.replace(each, **defaults) if prepared.exists(each.source) else each
        for each in configs
    )


def _held_out_by_kind(
    configs: Sequence[DataConfig], model: ModelConfig, kind: Kind
) -> tuple[DataConfig, ...]:
    """Gives a held-out source only to the sources of its own kind: text, or conversations."""
    if not configs[0].held_out_source or not (other := configs[0].held_out_config):
        return tuple(configs)
    held_out_kind = kind(other, model)
    alike = [each for each in configs if kind(each, model) is held_out_kind] or configs
    return tuple(each if each in alike else _with_none_held_out(each) for each in configs)


def _with_none_held_out(config: DataConfig) -> DataConfig:
    share = prepared.share_held_out(config.source) if prepared.exists(config.source) else 0.0
    return dataclasses.replace(config, held_out=share, held_out_source="", held_out_split="")


def _load_alike(configs: Sequence[DataConfig], model: ModelConfig, load_one: Loader) -> list[Data]:
    """Loads the sources so that they agree on their tokenizer and on their classes.

    Prepared folders go first, since they may bring the tokenizer. A source that lacks some of
    another's classes is loaded again, with all of them.
    """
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
