"""The routers of a mixture of experts, which compute in float32 and aren't quantized.

A small error in a router's scores sends a token to another expert, and a router costs little.
`find` goes by names and shapes, since `freeze` has no trace to follow.
"""

import collections
import math
import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

from policies.spec.base import Spec
from policies.spec.fields import Override
from policies.tracing import paths

_DEFAULTS = Override("*", compute_dtype="float32", fp8=None, frozen=None, saved_activations=None)
# A router's name is that of the weight or of one of the two modules around it, as in
# `router_logits`, `router/kernel` and `Router_0/Dense_0/kernel`.
_NEAR = 3
_ROUTER = re.compile("router", re.IGNORECASE)
_GATE = re.compile("((?<![a-z])g|G)at(e|ing)(?![a-z])")  # as in `moe_gate` and `TopKGating_0`
_EXPERT = re.compile("expert", re.IGNORECASE)


def find(weights: Mapping[str, Any]) -> frozenset[str]:
    """The names of the routers' weights, among `weights` by name.

    A router has `router` in its name. In a layer that has experts and nothing of that name, it is
    the part with `gate` or `gating` in its name. A gated MLP has no experts beside its gate.
    """
    found = set(filter(_is_called_router, weights))
    for parts in _layers(weights):
        gates = [w for part, w in parts.items() if _GATE.search(part) and not _EXPERT.search(part)]
        if not gates or any(_ROUTER.search(part) and "bias" not in part for part in parts):
            continue
        # The layer may also hold a shared MLP's gate, or the experts' own. Those are larger.
        gate = min(gates, key=_size)
        shapes = [shape for part in parts.values() for shape in part.values()]
        is_stacked = any(_has_experts_for(own, shape) for own in gate.values() for shape in shapes)
        is_named = any(_EXPERT.search(part) and _size(w) > _size(gate) for part, w in parts.items())
        if is_stacked or is_named:
            found.update(gate)
    return frozenset(found)


def settings(policy: Spec, name: str, routers: Collection[str] = ()) -> Spec:
    """`policy.at(name)`, or a router's settings if `name` is among `routers` or is called one.

    Only an override that names the router applies to its arithmetic. One for its whole layer, such
    as `blocks/-1` or `mlp`, can only change how it is stored while it trains.
    """
    if name not in routers and not _is_called_router(name):
        return policy.at(name)
    renamed = _GATE.sub("?", _ROUTER.sub("?", name))
    naming = [each for each in policy.overrides if not paths.matches(each.pattern, renamed)]
    own = [
        Override(each.pattern, **changes)
        for each in naming
        if (changes := {k: v for k, v in each.changes().items() if k in _DEFAULTS.changes()})
    ]
    return policy.replace(overrides=(*policy.overrides, _DEFAULTS, *own)).at(name)


def _layers(weights: Mapping[str, Any]) -> Iterable[dict[str, dict[str, tuple[int, ...]]]]:
    """For each module, the shapes of the weights in each of its parts."""
    layers: dict[str, dict[str, Any]] = collections.defaultdict(dict)
    for name, weight in weights.items():
        path = name.split("/")
        for depth, part in enumerate(path):
            layers["/".join(path[:depth])].setdefault(part, {})[name] = tuple(weight.shape)
    return layers.values()


def _size(shapes: Mapping[str, Sequence[int]]) -> int:
    return sum(map(math.prod, shapes.values()))


def _is_called_router(name: str) -> bool:
    """Whether a weight has a router's name. A module called `router` may also hold the experts."""
    for depth, part in enumerate(reversed(name.split("/")[-_NEAR:])):
        if _ROUTER.search(part):
            return True
        if depth and _EXPERT.search(part):
            return False
    return False


def _has_experts_for(gate: Sequence[int], stack: Sequence[int]) -> bool:
    """Whether `stack` has a matrix for each of a gate's outputs: [e, d, f] for [d, e].

    Both may have a further axis of layers, before or after their first.
    """
    if len(gate) < 2 or len(stack) != len(gate) + 1:
        return False
    return sorted(stack[:-1]) == sorted(gate) and stack[-2] in gate[:-1]
