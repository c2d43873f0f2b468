"""int8 with a scale for each row. Weights' gradients stay wide, as in SwitchBack."""

from policies.compute.recipes.base import GRADIENT, Recipe
from policies.numerics import Quantizer


class Int8(Recipe):
    name, reuses_operands, narrows_weight_gradient = "int8", True, False

    def quantizer(self, tensor: int) -> Quantizer:
        rounding = "stochastic" if tensor == GRADIENT else "nearest"
        return Quantizer("int8", block="row", scale="float32", rounding=rounding)


class RotatedInt8(Int8):
    """int8's steps are all as wide as the row's largest element needs, so outliers cost it most.

    The backward pass starts again from the wide operands. With the rotated ones, it would have to
    rotate both gradients back, which moves more bytes than the forward pass's rotation does.
    """

    name, forward_rotation, reuses_operands = "int8_rotated", 64, False


RECIPES = [Int8, RotatedInt8]
