"""Chooses a rung for each site, for the lowest price within an allowance: an integer program."""

import collections
import itertools
from collections.abc import Mapping

import numpy as np

from policies.calibration.ladders import Ladder
from policies.calibration.sites import Figures, Place, Site, by_kind

# Each run of scanned layers that has settings of its own is compiled on its own.
MOST_BANDS = 6
# The solver stops within 1% of the best price, or after this many branches. A limit of time would
# make the answer depend on the machine.
_OPTIONS = {"mip_rel_gap": 0.01, "node_limit": 200}


def cheapest(
    ladder: Ladder, sites: list[Site], costs: Mapping[Place, Figures], allowance: float
) -> dict[Place, int]:
    """The number of each site's rung. The sum of their `costs` is at most `allowance`."""
    from scipy import optimize, sparse  # noqa: PLC0415 (it takes half a second to import)

    # A variable says whether a site takes a rung, or whether a band starts at a layer.
    column = collections.defaultdict[object, int](itertools.count().__next__)
    takes = {s.place: [column[s.place, rung] for rung in range(len(s.rungs))] for s in sites}
    prices = np.array([ladder.price(site, rung) for site in sites for rung in site.rungs])
    shares = np.concatenate([costs[site.place] for site in sites]) / max(allowance, 1e-300)
    is_allowed = shares <= 1  # A cost that isn't a number is ruled out too.
    # A constraint has a factor for each of its variables, and the two bounds of their sum.
    rows: list[tuple[dict[int, float], float, float]] = []
    rows += [(dict(enumerate(np.where(is_allowed, shares, 0))), 0, 1)]
    rows += [(dict.fromkeys(own, 1), 1, 1) for own in takes.values()]
    for one, other in _tied(ladder, sites):
        rows += [({a: 1, b: -1}, 0, 0) for a, b in zip(takes[one], takes[other], strict=True)]
    for members in by_kind(site for site in sites if site.place.is_stacked).values():
        for last, site in itertools.pairwise(members):
            if last.rungs == site.rungs:  # Otherwise the policy has cut the stack here already.
                starts = column[site.place.before, site.place.layer]
                pairs = itertools.product(
                    zip(takes[last.place], takes[site.place], strict=True), (1, -1)
                )
                rows += [({a: sign, b: -sign, starts: -1}, -np.inf, 0) for (a, b), sign in pairs]
    bands = range(len(prices), len(column))
    rows.append((dict.fromkeys(bands, 1), 0, MOST_BANDS - 1))

    terms, lowest, highest = zip(*rows, strict=True)
    matrix = sparse.dok_array((len(rows), len(column)))
    for index, row in enumerate(terms):
        matrix[index, list(row)] = list(row.values())
    solution = optimize.milp(
        np.pad(prices / prices.mean(), (0, len(bands))),
        integrality=1,
        bounds=(0, np.pad(is_allowed, (0, len(bands)), constant_values=True)),
        constraints=(matrix, lowest, highest),
        options=dict(_OPTIONS),
    ).x
    if solution is None:
        return {site.place: len(site.rungs) - 1 for site in sites}
    return {place: int(np.argmax(solution[own])) for place, own in takes.items()}


def _tied(ladder: Ladder, sites: list[Site]) -> list[tuple[Place, Place]]:
    by_path = {site.place.at(site.place.layer): site for site in sites}
    pairs = (pair for group in ladder.alike(by_path) for pair in itertools.pairwise(group))
    found = [(by_path[one], by_path[other]) for one, other in pairs]
    return [(one.place, other.place) for one, other in found if one.rungs == other.rungs]
