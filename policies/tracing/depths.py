"""Depths in patterns, and the names of stacks that hold only some of a model's layers.

A depth is a component of a pattern that is an index or a slice, as in `blocks/0` or `blocks/-4:`.
Scanned layers share their settings, so a depth can only select whole stacks. A model that has
several names each after its layers, as in `blocks/8:12_of_12/mlp`. A name alone therefore says
whether a depth selects it. Exports keep the usual names.

A depth that the model lacks is an error, even in a slice. A model from outside the zoo that scans
over its layers has one path for them all.
"""

import collections
import math
import re
import sys
from collections.abc import Mapping
from typing import Any

from policies.errors import PolicyError

# A whole component that is an index, a last share of the layers or a slice, or the name of a stack.
DEPTH = re.compile(r"(?<![^/])(-?\d+|-\d+%:|(-?\d+)?:(-?\d+)?(:[1-9]\d*)?)(_of_\d+)?(?![^/])")
_STACK = re.compile(r"/(?P<layers>\d+:[\d:]+)_of_(?P<total>\d+)(?![^/])")
_NUMBER = re.compile(r"(?<![^/_])\d+(?![^/])")


def layers_at(depth: str, total: int) -> range:
    """The layers that `depth` selects, in a model that has `total`.

    A share such as `-15%:` is rounded up to whole layers, but never takes the first.
    """
    if depth.endswith("%:"):
        return range(max(total - math.ceil(total * int(depth[1:-2]) / 100), 1), total)
    bounds = [int(bound) if bound else None for bound in depth.partition("_")[0].split(":")]
    layers = range(total)[slice(*bounds)] if ":" in depth else range(total)[bounds[0] :][:1]
    if not layers or any(abs(bound or 0) > total for bound in bounds[:2]):
        raise PolicyError(
            f"a pattern names the depth {depth!r}, which this model lacks; "
            f"its layers are 0 to {total - 1}"
        )
    return layers


def stack_name(layers: range, total: int) -> str:
    step = f":{layers.step}" if layers.step > 1 else ""
    return f"{layers.start}:{layers.stop}{step}_of_{total}"


def uncut(name: str) -> str:
    """The path that `name` would have if all layers were one stack."""
    return _STACK.sub("", name)


def stack_in(name: str) -> str | None:
    """The component of `name` that names a stack, if it has one."""
    return stack[0][1:] if (stack := _STACK.search(name)) else None


def unrolled(weights: Mapping[str, Any]) -> dict[str, tuple[str, int, str]]:
    """For each weight of an unrolled layer: its path before the layer's number, that, and the rest.

    The number is the first one in the path that varies, as in `layers/3` or `Model_0/Block_3`.
    """
    lists: dict[str, dict[str, tuple[str, int, str]]] = collections.defaultdict(dict)
    for name in weights:
        for number in _NUMBER.finditer(name):
            before, after = name[: number.start()], name[number.end() :]
            lists[before][name] = before, int(number[0]), after
    found = {}
    for before in sorted(lists, key=len, reverse=True):  # An outer list replaces an inner one.
        shapes = [weights[name].shape for name in lists[before]]
        # The numbered parts of a scanned layer all have the layers' axis first.
        is_scanned = len({shape[:1] for shape in shapes}) == 1 and max(map(len, shapes)) > 2
        if len({number for _, number, _ in lists[before].values()}) > 1 and not is_scanned:
            found.update(lists[before])
    return found


def layers_in(name: str, count: int) -> range:
    """The layers of the stack that `name` lies in. If it names none, they are the first `count`."""
    stack = _STACK.search(name)
    return layers_at(stack["layers"], int(stack["total"])) if stack else range(count)


def selects(depth: str, component: str) -> bool:
    """Whether `depth` selects a component: a stack's name, or an unrolled layer's index."""
    if not (stack := _STACK.match(f"/{component}")):
        # An unrolled layer's path doesn't say how many follow it, so it can't count from the end.
        return (
            "-" not in depth
            and component.isdecimal()
            and int(component) in layers_at(depth, sys.maxsize)
        )
    held, asked = (set(layers_at(each, int(stack["total"]))) for each in (component, depth))
    if held & asked and held - asked:
        raise PolicyError(
            f"the depth {depth!r} takes only some layers of the stack {component}; "
            "give the model to policy.prepare or policy.apply, which cut its stacks to fit"
        )
    return held <= asked
