"""The scale rules, a file for each kind of primitive. They assume independent Gaussian inputs."""

import collections

from policies.scaling.rules import elementwise, hints, movement, products, reductions
from policies.scaling.rules.registry import REGISTRY, fall_back, run_on_values


def coverage() -> str:
    """Lists the primitives that have a scale rule.

    Returns:
      A Markdown table of the primitives, and the scale that each rule gives its result.

    Examples:
      >>> from policies import scaling
      >>> "| `div` | a / b |" in scaling.coverage()
      True
    """
    groups = collections.defaultdict(list)
    for name, rule in REGISTRY.items():
        groups[rule.summary].append(f"`{name}`")
    rows = [f"| {', '.join(names)} | {summary} |" for summary, names in groups.items()]
    return "\n".join(["| Primitives | Scale of the result |", "| --- | --- |", *rows])
