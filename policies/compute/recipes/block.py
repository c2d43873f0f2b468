"""Block scaling (MXFP8): an e8m0 scale for each 32 elements."""

from policies.compute.recipes.base import FP8, Recipe
from policies.numerics import Quantizer


class Block(Recipe):
    name, wider = "block", "int8_rotated"

    def quantizer(self, tensor: int) -> Quantizer:
        return Quantizer(FP8[tensor], block=32, scale="e8m0")


RECIPES = [Block]
