"""`plan --fit`: the least lossy settings that fit a device, and of those the fastest.

Candidates are taken in that order, and the first that fits wins. Few are compiled: arithmetic rules
out most, and a step that proves too large rules out those that need as much working memory.
"""

import dataclasses
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

import policies
from zoo.config import Run
from zoo.errors import UserError
from zoo.planning import candidates, plan
from zoo.planning.candidates import REMATS, Candidate
from zoo.planning.ladder import label
from zoo.planning.plan import Plan
from zoo.planning.topology import Topology
from zoo.runtime import terminal

# The settings that are chosen.
KEYS = ("policy", "microbatches", "model.remat", "gradient_release", "offload")
MOST_COMPILED = 8

Say = Callable[[str], None]


class Trial(NamedTuple):
    """A candidate, and what the compiler made of it."""

    candidate: Candidate
    plan: Plan

    def working_bytes_of(self, other: Candidate) -> int:
        """The least that `other` needs beyond its estimate, to judge by this trial."""
        tried, run = self.candidate, self.candidate.run
        if REMATS.index(other.run.model.remat) > REMATS.index(run.model.remat):
            return 0
        # The excess may be saved arrays that `other` offloads, or state that it doesn't fetch.
        keeps_more = run.model.remat != "full" and not tried.offload.activations
        fetches_alike = other.offload.optimizer and other.run.policy == run.policy
        if (keeps_more and other.offload.activations) or (
            tried.offload.optimizer and not fetches_alike
        ):
            return 0
        peak = self.plan.peak_bytes_per_device or self.plan.capacity_bytes_per_device + 1
        share = min(other.stream_bytes / tried.stream_bytes, 1)
        return int(max(peak - tried.device_bytes, 0) * share)


def fit(
    runs: Sequence[Run], topology: Topology, host_limit: int | None, kernel: str, say: Say
) -> Trial:
    """The best settings for the first of `runs` that can fit. Their models must be completed."""
    if topology.missing_extra:
        raise UserError(
            f"--fit compiles for {topology.name}, which needs the {topology.missing_extra} extra: "
            f"pip install '.[{topology.missing_extra}]' in the project's folder"
        )

    def each_candidate() -> Iterator[Candidate]:
        for index, run in enumerate(runs):
            whole = dataclasses.replace(run, microbatches=1, offload="none")
            try:
                trainer = plan.trainer_on(whole, topology, kernel)
            except policies.PolicyError as error:  # such as an optimizer with formats of its own
                if not index:
                    raise
                say(f"Passing over {label(run.policy)}: {error}")
                continue
            say(f"Looking under {label(run.policy)}")
            yield from (dataclasses.replace(each, rank=index) for each in candidates.of(trainer))

    def compiled(run: Run) -> Plan:
        return plan.make_plan(run, topology, find_microbatch=False, kernel=kernel)

    return search(each_candidate(), compiled, topology.bytes_per_device, host_limit, say)


def search(
    ordered: Iterable[Candidate],
    compiled: Callable[[Run], Plan],
    limit: int,
    host_limit: int | None,
    say: Say,
) -> Trial:
    """The first candidate that fits in `limit` bytes of a device, and `host_limit` of the host."""
    trials: list[Trial] = []
    passed_over: list[Candidate] = []
    refused: set[tuple[int, bool, str]] = set()

    def expected(candidate: Candidate) -> int:
        working = (trial.working_bytes_of(candidate) for trial in trials)
        return candidate.device_bytes + max(working, default=0)

    def host_holds(size: int) -> bool:
        return host_limit is None or size <= host_limit

    def fits(candidate: Candidate) -> bool:
        run = candidate.run
        if (kind := (candidate.rank, run.gradient_release, run.offload)) in refused:
            return False
        say(f"Compiling {describe(run)}")
        try:
            found = compiled(run)
        except (policies.PolicyError, UserError) as error:  # such as offload with no effect
            if not run.gradient_release and run.offload == "none":
                raise
            say(f"  refused: {error}")
            refused.add(kind)
            return False
        trials.append(Trial(candidate, found))
        is_held = bool(found.fits) and host_holds(found.host_bytes_per_device)
        say(f"  {_sizes(found)}: {'fits' if is_held else 'too large'}")
        return is_held

    for candidate in ordered:
        if not host_holds(candidate.host_bytes):
            continue
        if len(trials) + 1 >= MOST_COMPILED or expected(candidate) > limit:
            passed_over.append(candidate)
        elif fits(candidate):
            return trials[-1]
    if len(trials) + 1 >= MOST_COMPILED:
        say(f"None of {len(trials)} fits, so only the smallest is left to try")
    # What a trial says of other candidates is no proof, so the smallest gets its own.
    passed_over.sort(key=lambda c: (c.device_bytes, c.stream_bytes))
    count = len(trials)
    for candidate in passed_over:
        if candidate.device_bytes > limit or len(trials) > count:  # a refusal is no trial
            break
        if fits(candidate):
            return trials[-1]

    held = (trial.plan for trial in trials if host_holds(trial.plan.host_bytes_per_device))
    peaks = [peak for found in held if (peak := found.peak_bytes_per_device)]
    tried = [*passed_over, *(trial.candidate for trial in trials)]
    least = min(peaks or [candidate.device_bytes for candidate in tried])
    raise UserError(
        f"nothing fits in the {terminal.size(limit)} that a run has on each device"
        + ("" if host_limit is None else f" and {terminal.size(host_limit)} on the host")
        + f": the smallest step takes {'' if peaks else 'at least '}{terminal.size(least)}; "
        "use more devices with mesh.fsdp, or lower batch_size or seq_len"
        + ("" if tried[0].run.lora.rank else "; or train only adapters, with lora.rank")
    )


def describe(run: Run) -> str:
    values = {**run.by_key(), "policy": label(run.policy)}
    return " ".join(f"{key}={str(values[key]).lower()}" for key in KEYS)


def _sizes(found: Plan) -> str:
    peak, on_host = found.peak_bytes_per_device, found.host_bytes_per_device
    text = f"{terminal.size(peak) if peak else 'an unknown size'} on the device"
    return f"{text}, {terminal.size(on_host)} on the host" if on_host else text
