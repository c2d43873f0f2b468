"""DPO's reference: what the model that a run starts from says of the rows that the run will see.

The rows are scored under the run's own policy, in the microbatches that the run first meets them
in, since under some policies the rows of a microbatch share a scale.
"""

import dataclasses
import functools
import hashlib
import itertools
import json
import math
from collections.abc import Callable

from etils import epath
from rich.console import Console

from zoo import data
from zoo.checkpoints import checksums, store, workdir
from zoo.errors import UserError
from zoo.pretrained import bases, origins
from zoo.runs import display, epochs, feeding, imitation, init_from, same_run
from zoo.runs.scores import Scored, Scores
from zoo.runs.trainer import RunTrainer
from zoo.runtime import hosts, terminal
from zoo.state import State

FILE = "reference.npz"
ROLE = "reference_model"  # its key in a checkpoint's provenance
_SAVES = 10  # at most so many while scoring, so that a kill loses little
_FEWEST = 100  # microbatches between two saves


class Reference:
    """Scores a run's rows, and keeps them in its workdir. All hosts make each call.

    Attributes:
      dataset: the run's data, whose batches have their `reference` once that has been scored. Its
        provenance has the starting model and the first state's checksum, for checkpoints to record.
    """

    def __init__(self, dataset: data.Data, root: epath.Path, out: Console) -> None:
        self._plain, self._root, self._out = dataset, root, out
        with hosts.together():
            self._scores = scores = Scores.read(root / FILE)
        found = [scores.weights, scores.covered, len(scores.rows)]
        hosts.require_same({f"the {FILE} that they see": found}, "give all one shared --workdir")
        self.dataset = dataclasses.replace(
            dataset,
            train=Scored(dataset.train, scores),
            held_out=Scored(dataset.held_out, scores),
            provenance=dict(dataset.provenance),
        )

    def begin(self, trainer: RunTrainer, name: str) -> None:
        """Scores a new run's rows. It goes on from where the same command was killed.

        `name` is the model that the trainer's weights came from; empty for fresh ones.
        """
        run, weights = trainer.run, _checksum(trainer.state)
        if name:
            self.dataset.provenance[ROLE] = hosts.from_first(lambda: vars(bases.identify(name)))
        settings = json.dumps(run.to_dict(), sort_keys=True)
        self._keep_only(weights if settings == self._scores.settings else "")
        self._scores.weights, self._scores.settings = weights, settings
        self._score(trainer, lambda: trainer.state, 0, run.steps * run.batch_size)

    def resume(self, trainer: RunTrainer) -> None:
        """Scores what a saved run still lacks, whichever checkpoint it goes on from.

        Call it before one is restored, since the device may have no room for two states.
        """
        with hosts.together():
            manifests = [each for _, each in store.manifests(self._root / workdir.CHECKPOINTS)]
        steps = [manifest.step for manifest in manifests]
        hosts.require_same(
            {"the checkpoints that they see": steps}, "give all one shared --workdir"
        )
        if not manifests:
            return
        newest, starts, stops = manifests[0], [], []
        for manifest in manifests:
            saved, seen = origins.saved_run(manifest), manifest.data["examples"]
            run = epochs.resumed(trainer.run, self._plain, saved, manifest.step, seen)
            if manifest is newest:
                same_run.check(run, self._plain, manifest, self._root)
            starts.append(seen)
            stops.append(seen + (run.steps - manifest.step) * run.batch_size)
        self._keep_only(newest.data["provenance"]["reference"])
        self._scores.settings = ""
        if base := bases.in_role(newest, ROLE):
            self.dataset.provenance[ROLE] = vars(base)
        first = functools.cache(lambda: self._first_state(trainer, newest))
        self._score(trainer, first, min(starts), max(stops))

    def _keep_only(self, weights: str) -> None:
        """Forgets the scores unless they are those of the model with this checksum."""
        if self._scores.weights != weights:
            self._scores.rows.clear()
            self._scores.weights, self._scores.covered = weights, 0

    def _first_state(self, trainer: RunTrainer, manifest: store.Manifest) -> State:
        """Makes the state that a saved run began with again, or refuses."""
        saved, base = origins.saved_run(manifest), bases.in_role(manifest, ROLE)
        stage = imitation.has_run(self._root)
        elsewhere = str(self._root / imitation.FOLDER) if stage else trainer.run.init_from
        name = hosts.from_first(lambda: base.find(elsewhere) if base else saved.init_from)
        if name is not None:
            again = trainer.with_start(init_from=name, init_dither=saved.init_dither)
            state = again.start(saved.seed, init_from.first_weights(again))
            if _checksum(state) == self._scores.weights:
                return state
        raise UserError(
            f"{self._root} needs its reference, {saved.init_from or 'its first weights'}, for "
            f"pairs that aren't in its {FILE}, but that is gone or has changed; put it back, or "
            f"use a new --workdir, with --config.init_from={self._root} to make the trained model "
            "the reference"
        )

    def _score(
        self, trainer: RunTrainer, first: Callable[[], State], start: int, stop: int
    ) -> None:
        """Scores the training examples from `start` to `stop`, and those that are evaluated."""
        run, dataset, scores = trainer.run, self._plain, self._scores
        self.dataset.provenance["reference"] = scores.weights
        if scores.data != dataset.fingerprint:
            scores.data, scores.covered = dataset.fingerprint, 0
        start, size = max(start, scores.covered), run.batch_size // run.microbatches
        count = max(math.ceil((stop - start) / size), 0)
        trained = itertools.islice(dataset.train_batches(size, run.seed, start), count)
        evaluated = [*feeding.probe_batches(dataset, run), *feeding.eval_batches(dataset, run)]
        batches, total = itertools.chain(trained, evaluated), count + len(evaluated)
        between_saves, is_announced = max(total // _SAVES, _FEWEST), False
        for done, batch in enumerate(display.counting(self._out, batches, total), 1):
            if not scores.has(batch):
                if not is_announced:
                    terminal.say(self._out, "Scoring the pairs with the starting model")
                    is_announced = True
                scores.add(batch, trainer.scorer(first(), batch))
            scores.covered = start + min(done, count) * size
            if is_announced and (done == total or done % between_saves == 0):
                with hosts.together():
                    if hosts.is_first():
                        scores.write(self._root / FILE)


def _checksum(state: State) -> str:
    """Identifies the model in `state`, on any mesh."""
    arrays = {name: array for name, array in state.items() if name.startswith("model/")}
    sums = checksums.checksums(arrays)
    return hashlib.sha256(json.dumps(sums, sort_keys=True).encode()).hexdigest()
