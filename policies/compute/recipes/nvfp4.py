"""NVFP4, as in "Pretraining Large Language Models with NVFP4" (arXiv 2509.25149).

The elements are e2m1, with an e4m3 scale for each 16, and a float32 scale for the tensor.
"""

import warnings

import jax

from policies.compute.recipes.base import GRADIENT, Recipe
from policies.errors import EmulationWarning
from policies.numerics import Axes, Quantized, Quantizer
from policies.tracing.target import Target


class Nvfp4(Recipe):
    name, wider = "nvfp4", "rowwise"
    weight_gradient_rotation, square_weight_blocks = 16, True

    def quantizer(self, tensor: int) -> Quantizer:
        rounding = "stochastic" if tensor == GRADIENT else "nearest"
        return Quantizer("float4_e2m1fn", block=16, scale="e4m3", rounding=rounding)

    def quantize(self, tensor: int, x: jax.Array, contracted: Axes, past: jax.Array) -> Quantized:
        if not (chip := Target.for_array(x, None, None)).has_nvfp4:
            warnings.warn(
                f"NVFP4 matmuls are emulated on this chip ({chip.kind}). They round as on a B200, "
                "but are slower than bfloat16's",
                EmulationWarning,
                stacklevel=1,  # One place stands for all matmuls, so Python shows this once.
            )
        return super().quantize(tensor, x, contracted, past)


RECIPES = [Nvfp4]
