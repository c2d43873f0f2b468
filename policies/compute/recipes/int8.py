"""int8 with a scale for each row. Weights' gradients stay wide, as in SwitchBack."""

import math

import jax
import jax.numpy as jnp

from policies.compute.recipes.base import GRADIENT, Recipe
from policies.errors import PolicyError
from policies.numerics import Axes, Quantized, Quantizer, noise


class Int8(Recipe):
    name, granularities = "int8", ("tensor", "row")
    reuses_operands, narrows_weight_gradient = True, False

    def quantizer(self, tensor: int) -> Quantizer:
        rounding = "stochastic" if tensor == GRADIENT else "nearest"
        return Quantizer("int8", block="row", scale="float32", rounding=rounding)

    def quantize(self, tensor: int, x: jax.Array, contracted: Axes, past: jax.Array) -> Quantized:
        quantizer, terms = self.quantizer(tensor), math.prod(x.shape[axis] for axis in contracted)
        peak = jnp.max(jnp.abs(x), tuple(contracted), keepdims=True).astype(jnp.float32)
        # A very long row gets fewer levels, so that its int32 sum can't overflow.
        room = max(1, quantizer.largest / _levels(tensor, terms))
        bits = noise.from_rows(x, contracted) if tensor == GRADIENT else None
        return quantizer.quantize(x, contracted, peak * room, bits)


def _levels(tensor: int, terms: int) -> int:
    """The largest code that is safe in a sum of `terms` products."""
    product = (2**31 - 1) // terms
    if product < 127:
        raise PolicyError(
            f"a sum of {terms:,} int8 products could overflow; override with fp8=None"
        )
    # A gradient's partner was quantized for another sum, and may reach 127.
    return product // 127 if tensor == GRADIENT else math.isqrt(product)


RECIPES = [Int8]
