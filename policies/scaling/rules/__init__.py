"""The scale rules, by family. Each takes a primitive's inputs to be independent Gaussians."""

import collections

from policies.scaling.rules import elementwise, hints, movement, products, reductions
from policies.scaling.rules.registry import REGISTRY, fall_back, run_on_values


def coverage() -> str:
    """A Markdown table of every rule."""
    groups = collections.defaultdict(list)
    for name, rule in REGISTRY.items():
        groups[rule.summary].append(f"`{name}`")
    rows = [f"| {', '.join(names)} | {summary} |" for summary, names in groups.items()]
    return "\n".join(["| Primitives | Scale of the result |", "| --- | --- |", *rows])
