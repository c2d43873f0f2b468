"""Times several steps in turn, so that a machine's drift falls on all alike."""

import statistics
import time
from collections.abc import Callable, Mapping
from typing import Any

import jax

Step = tuple[Callable[[Any], Any], Any]  # a function from state to state, and the first state


def seconds_per_step(
    steps: Mapping[str, Step], rounds: int = 9, length: int = 8
) -> dict[str, float]:
    """The median over `rounds` of `length` steps each."""
    states = {name: jax.block_until_ready(step(state)) for name, (step, state) in steps.items()}
    times: dict[str, list[float]] = {name: [] for name in steps}
    for _ in range(rounds):
        for name, (step, _) in steps.items():
            began = time.perf_counter()
            for _ in range(length):
                states[name] = step(states[name])
            jax.block_until_ready(states[name])
            times[name].append((time.perf_counter() - began) / length)
    return {name: statistics.median(values) for name, values in times.items()}
