"""Block scaling (MXFP8): an e8m0 scale for each 32 elements."""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from policies.compute.recipes.base import FP8, Placement, Recipe
from policies.numerics import Quantized, Quantizer


class Block(Recipe):
    name = "block"

    def quantizer(self, tensor: int) -> Quantizer:
        return Quantizer(FP8[tensor], block=32, scale="e8m0")

    def dot(self, left: Quantized, right: Quantized, numbers: Any, place: Placement) -> jax.Array:
        """JAX's MXFP8 matmul, on operands of the one layout that its fast path takes."""
        contracted, batch = numbers
        operands, shapes = [], []
        for side, operand in enumerate((left, right)):
            # The contracted axes were moved last, which moved the batch axes forward.
            shared = [axis - sum(c < axis for c in contracted[side]) for axis in batch[side]]
            moved = [jnp.moveaxis(array, shared, range(len(shared))) for array in operand]
            leading, free = moved[0].shape[: len(shared)], moved[0].shape[len(shared) : -1]
            operands.append([x.reshape(math.prod(leading), math.prod(free), -1) for x in moved])
            shapes.append(free)
        (lhs, lhs_scale), (rhs, rhs_scale) = operands
        total = lax.scaled_dot(
            lhs,
            rhs,
            lhs_scale=lhs_scale,
            rhs_scale=rhs_scale,
            dimension_numbers=(((2,), (2,)), ((0,), (0,))),
            preferred_element_type=jnp.float32,
        )
        return total.reshape((*leading, *shapes[0], *shapes[1]))


KINDS = [Block]
