"""The weights that a recipe leaves in the compute dtype: those of the head and the last layers.

Like routers, they are known by their names.
"""

import functools
import re
from collections.abc import Mapping
from typing import Any

from policies.spec.fields import Fp8
from policies.tracing import depths

# A matmul that reads an embedding is a tied head.
_HEAD = re.compile(
    r"(^|/)((?!multi)(\w+_)?(head|logits)|logits_\w+|wte|classifier|score)(/|$)"
    r"|^(params/)?output/(kernel|weight)$|embed[^/]*(/(kernel|weight))?$",
    re.IGNORECASE,
)


class Spared:
    """Says which of a model's `weights`, given by name, a recipe doesn't apply to."""

    def __init__(self, weights: Mapping[str, Any]) -> None:
        self._weights = weights

    def __call__(self, recipe: Fp8, name: str) -> bool:
        return self.as_head(recipe, name) or self.as_late(recipe, name)

    def as_head(self, recipe: Fp8, name: str) -> bool:
        return not recipe.head and bool(_HEAD.search(name))

    def as_late(self, recipe: Fp8, name: str) -> bool:
        if not recipe.wide_layers:
            return False
        if stack := depths.stack_in(name):
            return depths.selects(recipe.wide_depth, stack)
        if name not in self._layers:
            return False
        own_list, own, _ = self._layers[name]
        numbers = sorted({n for before, n, _ in self._layers.values() if before == own_list})
        return own in numbers[depths.layers_at(recipe.wide_depth, len(numbers)).start :]

    @functools.cached_property
    def _layers(self) -> dict[str, tuple[str, int, str]]:
        # A list may also hold layers without matrices, such as norms, which don't count.
        return depths.unrolled({name: w for name, w in self._weights.items() if len(w.shape) > 1})
