"""The weights that a recipe leaves in the compute dtype: those of the head and the last layers.

Like routers, they are known by their names.
"""

import collections
import re
from collections.abc import Mapping
from typing import Any

from policies.spec.fields import Fp8
from policies.tracing import depths

# A matmul that reads an embedding is a tied head.
_HEAD = re.compile(
    r"(^|/)((\w+_)?head|wte|classifier|score|logits\w*)(/|$)|embed[^/]*(/(kernel|weight))?$",
    re.IGNORECASE,
)


class Spared:
    """Says which of a model's `weights`, given by name, a recipe doesn't apply to."""

    def __init__(self, weights: Mapping[str, Any]) -> None:
        self._numbers: dict[str, set[int]] = collections.defaultdict(set)
        for name, weight in weights.items():
            if len(weight.shape) > 1 and (found := depths.numbered(name)):
                self._numbers[found[0]].add(found[1])

    def __call__(self, recipe: Fp8, name: str) -> bool:
        return self.as_head(recipe, name) or self.as_late(recipe, name)

    def as_head(self, recipe: Fp8, name: str) -> bool:
        return not recipe.head and bool(_HEAD.search(name))

    def as_late(self, recipe: Fp8, name: str) -> bool:
        if not recipe.wide_layers:
            return False
        if stack := depths.stack_in(name):
            return depths.selects(recipe.wide_depth, stack)
        if not (found := depths.numbered(name)):
            return False
        # A list may also hold layers without matrices, such as activations, which don't count.
        numbers = sorted(self._numbers[found[0]])
        late = depths.layers_at(recipe.wide_depth, len(numbers))
        return found[1] in numbers[late.start :]
