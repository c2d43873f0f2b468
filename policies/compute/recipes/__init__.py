"""Ways to scale a quantized matmul, a file each. The `Recipe` interface is experimental."""

from policies.compute.recipes.base import Recipe
from policies.spec import RECIPES

__all__ = ["Recipe", "names", "register"]

RECIPES.register_package(__name__, "RECIPES")


def register(recipe: type[Recipe]) -> type[Recipe]:
    """Adds a recipe, so that `Fp8(scaling=name)` can select it.

    Args:
      recipe: a subclass of `Recipe`. No other recipe may have its `name`.

    Returns:
      The same class, so that this can be a decorator.

    Examples:
      >>> import policies
      >>> class Int8(policies.recipes.Recipe):
      ...     name = "int8_rows"
      ...     def quantizer(self, tensor):
      ...         return policies.Quantizer("int8", block="row", scale="float32")
      >>> Int8 = policies.recipes.register(Int8)  # doctest: +SKIP
      >>> fp8 = policies.Fp8(scaling="int8_rows")  # doctest: +SKIP
    """
    return RECIPES.register(recipe)


def names() -> list[str]:
    """Lists the recipes.

    Returns:
      The values that `Fp8.scaling` takes, registered ones included.

    Examples:
      >>> from policies import recipes
      >>> "delayed" in recipes.names()
      True
    """
    return RECIPES.names()
