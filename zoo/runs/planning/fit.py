"""`plan --fit`: the least lossy settings that fit a device, and of those the fastest.

The search tries candidates in that order, and the first that fits wins. Compiling is slow, so it
skips a candidate whose estimated size is too large. Each step that it does compile shows how much
working memory the estimate left out, and that is added to the estimates of similar candidates.
"""

import dataclasses
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

import policies
from zoo.config import Run
from zoo.errors import UserError
from zoo.runs.planning import candidates, plan
from zoo.runs.planning.candidates import REMATS, Candidate
from zoo.runs.planning.ladder import label
from zoo.runs.planning.plan import Plan
from zoo.runs.planning.topology import Topology
from zoo.runtime import terminal

# The search chooses these config keys.
KEYS = ("policy", "microbatches", "model.remat", "gradient_release", "offload")
MOST_COMPILED = 8


class Trial(NamedTuple):
    """A candidate, and what the compiler made of it."""

    candidate: Candidate
    plan: Plan

    def working_bytes_of(self, other: Candidate) -> int:
        """A lower bound on the memory that `other` needs beyond its estimate.

        It is this trial's own excess over its estimate, or 0 if `other` may avoid that excess.
        """
        tried, remat = self.candidate, self.candidate.run.model.remat
        if REMATS.index(other.run.model.remat) > REMATS.index(remat):
            return 0  # The excess may be saved activations, which `other` recomputes.
        if remat != "full" and other.offload.activations and not tried.offload.activations:
            return 0  # The excess may be saved activations, which `other` keeps on the host.
        fetches_alike = other.offload.optimizer and other.run.policy == tried.run.policy
        if tried.offload.optimizer and not fetches_alike:
            return 0  # The excess may be the optimizer's state on its way from the host.
        # A step that the compiler refused for its size has no peak, but is over the capacity.
        peak = self.plan.peak_bytes_per_device or self.plan.capacity_bytes_per_device + 1
        # Working memory shrinks with the microbatch, as the residual stream does.
        share = min(other.stream_bytes / tried.stream_bytes, 1)
        return int(max(peak - tried.device_bytes, 0) * share)


def fit(
    runs: Sequence[Run], topology: Topology, host_limit: int | None, kernel: str, say: terminal.Say
) -> Trial:
    """The best settings for the first of `runs` that can fit. Their models must be completed."""
    if topology.missing_extra:
        raise UserError(
            f"--fit compiles for {topology.name}, which needs the {topology.missing_extra} extra: "
            f"{topology.how_to_install}"
        )

    def each_candidate() -> Iterator[Candidate]:
        for index, run in enumerate(runs):
            whole = dataclasses.replace(run, microbatches=1, offload="none")
            try:
                trainer = plan.trainer_on(whole, topology, kernel)
            except policies.PolicyError as error:
                # A narrower policy may not suit the optimizer, but the run's own policy must.
                if index == 0:
                    raise
                say(f"Passing over {label(run.policy)}: {error}")
                continue
            say(f"Looking under {label(run.policy)}")
            for each in candidates.ranked(trainer):
                # The trainer's policy may be in float16, which training must choose for itself.
                asked = dataclasses.replace(each.run, policy=run.policy)
                yield dataclasses.replace(each, run=asked, rank=index)

    def compiled(run: Run) -> Plan:
        return plan.make_plan(run, topology, find_microbatch=False, kernel=kernel)

    return search(each_candidate(), compiled, topology.bytes_per_device, host_limit, say)


def search(
    ordered: Iterable[Candidate],
    compiled: Callable[[Run], Plan],
    limit: int,
    host_limit: int | None,
    say: terminal.Say,
) -> Trial:
    """The first candidate that fits in `limit` bytes of a device, and `host_limit` of the host."""
    trials: list[Trial] = []
    passed_over: list[Candidate] = []
    refused: set[tuple[int, bool, str]] = set()  # A refusal holds for any microbatch and remat.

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
        except (policies.PolicyError, UserError) as error:
            # Gradient release and offload don't suit every run. Any other error is the user's.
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
        # The last compile is kept for the smallest candidate, below.
        if len(trials) + 1 >= MOST_COMPILED or expected(candidate) > limit:
            passed_over.append(candidate)
        elif fits(candidate):
            return trials[-1]
    if len(trials) + 1 >= MOST_COMPILED:
        say(f"None of {len(trials)} fits, so only the smallest is left to try")
    # Estimates from other trials prove nothing, so we compile the smallest candidate before we
    # give up. If it is refused, that adds no trial, and we go on to the next smallest.
    passed_over.sort(key=lambda c: (c.device_bytes, c.stream_bytes))
    count = len(trials)
    for candidate in passed_over:
        if candidate.device_bytes > limit or len(trials) > count:
            break
        if fits(candidate):
            return trials[-1]

    held = (trial.plan for trial in trials if host_holds(trial.plan.host_bytes_per_device))
    peaks = [peak for found in held if (peak := found.peak_bytes_per_device)]
    tried = [*passed_over, *(trial.candidate for trial in trials)]
    raise _nothing_fits(tried, peaks, limit, host_limit)


def _nothing_fits(
    tried: Sequence[Candidate], peaks: Sequence[int], limit: int, host_limit: int | None
) -> UserError:
    on_host = "" if host_limit is None else f" and {terminal.size(host_limit)} on the host"
    if peaks:
        least = terminal.size(min(peaks))
    else:
        least = f"at least {terminal.size(min(each.device_bytes for each in tried))}"
    adapters = "" if tried[0].run.lora.rank else "; or train only adapters, with lora.rank"
    axes = "mesh.expert or mesh.fsdp" if tried[0].run.model.experts else "mesh.fsdp"
    return UserError(
        f"nothing fits in the {terminal.size(limit)} that a run has on each device{on_host}: "
        f"the smallest step takes {least}; "
        f"use more devices with {axes}, or lower batch_size or seq_len{adapters}"
    )


def describe(run: Run) -> str:
    values = {**run.by_key(), "policy": label(run.policy)}
    return " ".join(f"{key}={str(values[key]).lower()}" for key in KEYS)


def _sizes(found: Plan) -> str:
    peak, on_host = found.peak_bytes_per_device, found.host_bytes_per_device
    text = f"{terminal.size(peak) if peak else 'an unknown size'} on the device"
    return f"{text}, {terminal.size(on_host)} on the host" if on_host else text
