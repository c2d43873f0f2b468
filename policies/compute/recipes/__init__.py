"""Ways to scale a quantized matmul, a file each. The `Recipe` interface is experimental."""

from policies.compute.recipes.base import Recipe
from policies.spec import RECIPES

__all__ = ["Recipe", "names", "register"]

register, names = RECIPES.register, RECIPES.names
RECIPES.register_package(__name__, "KINDS")
