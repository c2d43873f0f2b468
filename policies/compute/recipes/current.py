"""Current scaling: each tensor, or each row, is scaled by its own maximum."""

from policies.compute.recipes.base import Recipe


class Current(Recipe):
    name, granularities, wider = "current", ("tensor", "row"), "int8_rotated"


RECIPES = [Current]
