"""A model's matmuls by kind and depth, and a choice among their formats as overrides and a map."""

import collections
import dataclasses
import glob
import itertools
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np

from policies.spec import Override
from policies.tracing import depths, paths

Figures = np.ndarray[Any, Any]  # one for each rung of a site
WEIGHTLESS = ""  # the name of all the matmuls between activations, such as attention's


class Place(NamedTuple):
    """A weight's path, cut around the number of its layer if it has one."""

    before: str
    layer: int | None = None
    after: str = ""
    is_stacked: bool = False

    @property
    def kind(self) -> str:
        return self.before if self.layer is None else self.at("*")

    def at(self, depth: object) -> str:
        return f"{self.before}{'' if depth is None else depth}{self.after}"


def locator(weights: Mapping[str, Any], stacks: Collection[str]) -> Callable[[str, int], Place]:
    """Gives the place of a weight in an iteration of its scan. A policy can cut the `stacks`."""
    unrolled = depths.unrolled(weights)

    def place_of(name: str, iteration: int) -> Place:
        whole = depths.uncut(name)
        if stack := next((each for each in stacks if whole.startswith(f"{each}/")), None):
            layer = depths.layers_in(name, iteration + 1)[iteration]
            return Place(f"{stack}/", layer, whole.removeprefix(stack), is_stacked=True)
        return Place(*unrolled.get(name, (name,)))

    return place_of


@dataclasses.dataclass
class Site:
    """What reads one weight in one layer, and what each rung of a ladder costs there.

    Attributes:
      place: where it lies.
      name: its weight's path in the model that was measured.
      rungs: its settings, from the narrowest to the widest.
      own: the number of the rung that the policy gives it.
      flops: those of its forward pass, on one batch.
      variance: how much each rung would move the mean loss, as a sum of squares over the tokens.
      gradient_error: for each rung, the squared relative errors of its operands' gradients.
    """

    place: Place
    name: str
    rungs: tuple[Any, ...]
    own: int
    flops: float
    variance: Figures
    gradient_error: Figures


def by_kind(sites: Iterable[Site]) -> dict[str, list[Site]]:
    """The sites of each kind, in their order."""
    kinds = collections.defaultdict(list)
    for site in sites:
        kinds[site.place.kind].append(site)
    return dict(kinds)


def overrides(field: str, sites: list[Site], chosen: Mapping[Place, int]) -> list[Override]:
    """An override for each run of layers in which a kind of weight leaves the policy's setting."""
    found: list[Override] = []

    def setting(site: Site) -> tuple[bool, Any]:
        # A pattern also matches any path that ends in it, whose own setting must then be restored.
        is_matched = any(paths.matches(o.pattern, site.place.at(site.place.layer)) for o in found)
        return chosen[site.place] != site.own or is_matched, site.rungs[chosen[site.place]]

    kinds = by_kind(site for site in sites if site.name != WEIGHTLESS)
    for kind in sorted(kinds, key=lambda kind: kind.count("/")):
        for (is_needed, rung), run in itertools.groupby(kinds[kind], setting):
            places = [site.place for site in run]
            patterns = _patterns(places, len(places) == len(kinds[kind])) if is_needed else []
            found += [Override(pattern, **{field: rung}) for pattern in patterns]
    return found


def _patterns(run: list[Place], is_whole_kind: bool) -> list[str]:
    first, last = run[0], run[-1]
    place = first._replace(before=glob.escape(first.before), after=glob.escape(first.after))
    if first.is_stacked and is_whole_kind:
        return [place.before.removesuffix("/") + place.after]
    if first.layer is None or last.layer is None or first == last:
        return [place.at(first.layer)]
    if first.before[-1:] not in ("", "/"):  # A number that is part of a name can't be a slice.
        return [place.at(each.layer) for each in run]
    return [place.at(f"{first.layer}:{last.layer + 1}")]


def drawn(sites: list[Site], labels: Mapping[Place, tuple[str, str]]) -> str:
    """A row for each kind, with a character for each layer. A label is that and what it means."""
    count = 1 + max((site.place.layer or 0 for site in sites), default=0)
    rows = {"layer": "".join(f"{first:<10}" for first in range(0, count, 10))}
    for kind, members in by_kind(sites).items():
        marks = {site.place.layer or 0: labels[site.place][0] for site in members}
        rows[kind or "between activations"] = "".join(marks.get(n, " ") for n in range(count))
    width = max(map(len, rows))
    lines = [f"{kind:{width}}  {row}".rstrip() for kind, row in rows.items()]
    return "\n".join([*lines, "    ".join(map(" = ".join, sorted(set(labels.values()))))])
