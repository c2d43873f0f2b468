"""fp8 with a float32 scale for each row.

A row's largest element then has an exact code. A trained model has a few activations that are far
larger than the rest, and under a power of two their rounding makes up much of its error. A rotation
would harm fp8, since it would spread that element over others that are rounded.
"""

from policies.compute.recipes.base import FP8, Recipe
from policies.numerics import Quantizer


class Rowwise(Recipe):
    name, reuses_operands = "rowwise", True
    without_rows, wider = "current", "int8_rotated"

    def quantizer(self, tensor: int) -> Quantizer:
        return Quantizer(FP8[tensor], block="row", scale="float32")


RECIPES = [Rowwise]
