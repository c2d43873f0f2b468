"""Trains each policy for each seed, and sums the runs up."""

import dataclasses
import itertools
import re
import statistics
from collections.abc import Sequence
from typing import Any

import numpy as np
from etils import epath

import policies
from policies.extend import unknown
from zoo.checkpoints import workdir
from zoo.config import Run
from zoo.errors import UserError
from zoo.models import lazy
from zoo.models.weights import regrouped
from zoo.runs import display, init_from, loop, metrics, resume, same_run, setup
from zoo.runs.comparison import plot
from zoo.runs.trainer import RunTrainer
from zoo.runtime import globs, hosts, terminal
from zoo.training import DivergedError

Weights = dict[str, np.ndarray[Any, Any]]

_COLUMNS = {
    "policy": ("policy", "{}"),
    "eval_loss": ("loss", "{:.4f}"),
    "gap": ("gap", "{:+.4f}"),
    "drift": ("drift", "{:.3f}"),
    "bytes_per_parameter": ("bytes", "{:.2f}"),
    "tokens_per_second": ("tokens/s", "{:,.0f}"),
}


@dataclasses.dataclass(frozen=True)
class Result:
    """One policy with one seed. A run that diverged has NaN for its figures."""

    records: list[metrics.Record]
    eval_loss: float
    gap: float
    drift: float


def compare(
    base: Run, names: Sequence[str], reference: str | None, seeds: Sequence[int], folder: str
) -> int:
    """Runs the comparison, and returns the exit status. Runs in `folder` are reused or resumed."""
    names, seeds = list(dict.fromkeys(names)), list(dict.fromkeys(seeds))
    if not names:
        raise UserError(f"--policies is empty; list some of {', '.join(policies.names())}")
    reference = reference or ("mixed_bf16" if "mixed_bf16" in names else names[0])
    if reference not in names:
        raise UserError(unknown("--reference", reference, names))
    for seed in seeds:
        base.updated({"seed": seed})  # raises for an invalid seed
    out, root = terminal.console(quiet=not hosts.is_first()), workdir.absolute(folder)
    with hosts.together():  # a new run gets the same batches as those that are there
        base = resume.with_saved_choices(base, globs.below(root, "*/seed*"))
    # All are set up before any trains, so that a mistake in the last costs no time.
    order = sorted(names, key=lambda name: name != reference)
    setups = {
        name: setup.set_up(_variant(base, name), f"{root}/{name}/seed{seeds[0]}") for name in order
    }

    if not all(len(dataset.held_out) for _, dataset in setups.values()):
        raise UserError(
            "compare measures the held-out loss, and nothing is held out; "
            "set data.held_out or data.held_out_source"
        )
    for name, seed in itertools.product(names, seeds):
        run = dataclasses.replace(setups[name][0].run, seed=seed)
        same_run.check_unchanged(run, root / name / f"seed{seed}")
    if not out.is_terminal:  # on a terminal, each run says this itself
        first, dataset = setups[reference]
        display.show_devices(out, first.mesh)
        display.show_data(out, first.run, dataset)
        display.show_steps(out, first.run, dataset, 0, 0)
    # A loss with the divergence from a teacher compares only with another of its kind, and one
    # without labels says nothing of the model's quality.
    runs = [trainer.run for trainer, _ in setups.values()]
    kinds = {(x.teacher, x.teacher_policy, x.teacher_weight, x.label_weight) for x in runs}
    with_kl = len(kinds) == 1 and bool(runs[0].label_weight)
    results: dict[str, list[Result]] = {name: [] for name in names}
    for seed in seeds:
        for name, (shared, dataset) in setups.items():
            trainer, place = shared.with_start(seed=seed), root / name / f"seed{seed}"
            terminal.say(out, f"{name}, seed {seed}")
            inner = out if out.is_terminal else terminal.console(quiet=True)
            try:
                outcome = loop.train(trainer, dataset, str(place), inner)
            except DivergedError as error:
                if name == reference:
                    raise
                terminal.say(out, f"warning: {name} {error}")
                results[name].append(Result(_records(place, with_kl), np.nan, np.nan, np.nan))
                continue
            if outcome.signal:
                return outcome.exit_status
            if outcome.warning and inner.quiet:
                terminal.say(out, outcome.warning)
            if trainer.run.is_dithered and not outcome.trainer.run.is_dithered:
                terminal.say(out, f"warning: {place} began without dither; delete it to start anew")
            records = _records(place, with_kl)
            weights = _comparable(outcome.trainer, outcome.trainer.state)
            trainer = outcome.trainer.with_start()  # It knows how a resumed run began.
            del outcome  # free its state before the first states below and the next run's are made
            if name == reference or trainer.run.is_dithered:
                start = _stored_start(trainer.with_start(init_dither=False))
            if trainer.run.is_dithered:  # take the dither out: the run didn't learn it
                weights = _without_offsets(weights, _stored_start(trainer), start)
            loss = records[-1].get("eval_loss") if records else None
            loss = np.nan if loss is None else loss
            if name == reference:
                reference_loss, reference_weights = loss, weights
                travelled = _distance(weights, start) or np.nan
            drift = _distance(weights, reference_weights) / travelled
            results[name].append(Result(records, loss, loss - reference_loss, drift))

    if not hosts.is_first():
        return 0
    memory = {name: setups[name][0].memory for name in names}
    summary = [_summarise(name, results[name], memory[name], reference, seeds) for name in names]
    workdir.write_json(root / "summary.json", [metrics.finite(row) for row in summary])
    curves = {name: [result.records for result in results[name]] for name in names}
    workdir.write_whole(root / "comparison.png", plot.draw(curves, summary))
    rows = [[form.format(row[key]) for key, (_, form) in _COLUMNS.items()] for row in summary]
    out.print(terminal.table([title for title, _ in _COLUMNS.values()], rows))
    terminal.say(
        out, f"Gap and drift are from {reference}. See summary.json and comparison.png in {folder}"
    )
    return 0


def _variant(base: Run, name: str) -> Run:
    run = base.variant(name)
    if not re.fullmatch(r"\w[\w.+-]*", name):
        raise UserError(f"the variant {name!r} names a folder; use letters, digits, _ and -")
    return run.updated({"sample_tokens": 0, "auto_float16": False})  # It measures what is named.


def _records(place: epath.Path, with_kl: bool) -> list[metrics.Record]:
    records = metrics.read(place)
    for record in records:
        if "eval_loss" in record and not with_kl:
            record["eval_loss"] = metrics.cross_entropy(record)
    return records


def _stored_start(trainer: RunTrainer) -> Weights:
    """The run's first weights, as its policy stores them."""
    state = trainer.start(trainer.run.seed, init_from.first_weights(trainer))
    return _comparable(trainer, state)


def _comparable(trainer: RunTrainer, state: Any) -> Weights:
    """The weights by their usual names, which don't depend on the depths that a policy names."""
    uncut = dataclasses.replace(trainer.run.model, depths=())
    return lazy.read_all(regrouped(trainer.weights(state), uncut))


def _without_offsets(weights: Weights, dithered: Weights, plain: Weights) -> Weights:
    return {name: w - (dithered[name] - plain[name]) for name, w in weights.items()}


def _distance(weights: Weights, other: Weights) -> float:
    if {k: w.shape for k, w in weights.items()} != {k: w.shape for k, w in other.items()}:
        return np.nan
    squares = (np.sum(np.square(w - other[name]), dtype=np.float64) for name, w in weights.items())
    return float(np.sqrt(sum(squares)))


def _summarise(
    name: str, results: list[Result], memory: policies.Memory, reference: str, seeds: list[int]
) -> dict[str, Any]:
    by_seed = [{key: getattr(r, key) for key in ("eval_loss", "gap", "drift")} for r in results]
    speeds = [s for r in results for record in r.records if (s := record.get("tokens_per_second"))]
    return {
        "policy": name,
        **{key: statistics.fmean(row[key] for row in by_seed) for key in by_seed[0]},
        "bytes_per_parameter": memory.bytes_per_parameter,
        "tokens_per_second": statistics.median(speeds or [np.nan]),
        "reference": reference,
        "seeds": dict(zip(map(str, seeds), by_seed, strict=True)),
    }
