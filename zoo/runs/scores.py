"""A reference's log-probabilities, looked up by the content of a row, and their file."""

import dataclasses
import hashlib
import io
import json
from collections.abc import Iterator

import numpy as np
from etils import epath
from numpy.typing import NDArray

from zoo.checkpoints import workdir
from zoo.data.batches import Batch, Examples, Numbers


@dataclasses.dataclass
class Scores:
    """A row's key is its hash, which no shuffle, mix or change of hosts affects.

    Attributes:
      weights: the checksum of the model that scored the rows.
      settings: the config of a run that has only just begun, and empty once it has resumed.
      data: the fingerprint of the training examples that `covered` counts.
      covered: up to which place in the run's order of examples the rows have been scored.
      rows: for each row, the log-probabilities of its pairs' sides.
    """

    weights: str = ""
    settings: str = ""
    data: str = ""
    covered: int = 0
    rows: dict[int, NDArray[np.float32]] = dataclasses.field(default_factory=dict)

    def has(self, batch: Batch) -> bool:
        return all(key in self.rows for key in _keys(batch))

    def add(self, batch: Batch, reference: NDArray[np.float32]) -> None:
        """A row that is known keeps its first scores."""
        for key, segments, sums in zip(_keys(batch), batch["segments"], reference, strict=True):
            self.rows.setdefault(key, sums[: segments.max() // 2].copy())

    def attached(self, batch: Batch) -> Batch:
        """An unknown row gets NaN and no error, since batches are made ahead of the last step."""
        rows, length = batch["inputs"].shape
        reference = np.zeros((rows, length // 2, 2), np.float32)
        for row, key in zip(reference, _keys(batch), strict=True):
            sums = self.rows.get(key, row + np.nan)
            row[: len(sums)] = sums
        return batch | {"reference": reference}

    def write(self, path: epath.Path) -> None:
        content, sums = io.BytesIO(), list(self.rows.values())
        np.savez(
            content,
            header=json.dumps([self.weights, self.settings, self.data, self.covered]),
            keys=np.array(list(self.rows), np.uint64),
            ends=np.cumsum([len(each) for each in sums]),
            sums=np.concatenate(sums),
        )
        workdir.write_whole(path, content.getvalue())

    @classmethod
    def read(cls, path: epath.Path) -> "Scores":
        """A file that is missing or damaged gives none. A zip file has checksums of its own."""
        if not path.exists():
            return cls()
        content = io.BytesIO(path.read_bytes())
        try:
            file = np.load(content)
            weights, settings, data, covered = json.loads(file["header"].item())
            sums = np.split(file["sums"], file["ends"][:-1])
            rows = dict(zip(file["keys"].tolist(), sums, strict=True))
        except Exception:  # One flipped bit can raise nearly any error, from zipfile or NumPy.
            return cls()
        return cls(weights, settings, data, covered, rows)


@dataclasses.dataclass(frozen=True)
class Scored:
    """Examples whose batches have their `reference`."""

    examples: Examples
    scores: Scores

    def __len__(self) -> int:
        return len(self.examples)

    def batch(self, rows: Numbers, epochs: Numbers, seed: int) -> Batch:
        return self.scores.attached(self.examples.batch(rows, epochs, seed))

    def fingerprint(self) -> str:
        return self.examples.fingerprint()


def _keys(batch: Batch) -> Iterator[int]:
    names = ("inputs", "targets", "weights", "segments")
    for row in np.stack([batch[name] for name in names], axis=1).astype("<f8"):
        yield int.from_bytes(hashlib.sha256(row.tobytes()).digest()[:8])
