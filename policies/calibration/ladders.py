"""For each field that can be calibrated: the formats that a matmul may take, and their prices.

A ladder's rungs start at the policy's own setting, and widen to the one that the cost is measured
from. So what the policy spares stays spared, with one exception. A recipe's `wide_layers` only
guesses which layers are sensitive, so those may take any of the recipes that are wider than it.
"""

import dataclasses
import functools
import math
from collections.abc import Collection, Mapping
from typing import Any, ClassVar

import jax
import jax.numpy as jnp

from policies.calibration import sites
from policies.calibration.sites import WEIGHTLESS, Place, Site
from policies.compute import frozen, grouped, quantized_matmul
from policies.compute.quantized_products import FULL_ACCUMULATION
from policies.compute.recipes.base import LEFT
from policies.numerics import frozen_array, is_frozen
from policies.numerics.served import FORMATS
from policies.policy import Policy
from policies.spec import Fp8, routers, served
from policies.spec.base import without
from policies.spec.spared import Spared
from policies.tracing import Equation, PyTree, interpreter, paths


@dataclasses.dataclass
class Ladder:
    """The rungs of one field of `policy`, for a model that has `params` and trains some of them."""

    policy: Policy
    params: PyTree
    trained: Collection[str]
    field: ClassVar[str]

    @functools.cached_property
    def weights(self) -> dict[str, Any]:
        return paths.weights(self.params)

    @property
    def wide(self) -> Policy:
        """The policy with every matmul on the top rung."""
        return without(self.policy, self.field)

    def rungs(self, name: str, scope: str, eqn: Equation) -> tuple[tuple[Any, ...], int]:
        """The settings for a matmul that reads the weight `name`, and which is the policy's own."""
        raise NotImplementedError

    def product(self, rung: Any, eqn: Equation, inputs: list[Any], sides: list[int]) -> jax.Array:
        """The matmul on a narrow rung. Its operands are float32, and those on `sides` weights."""
        raise NotImplementedError

    def gradients(self, name: str, sides: list[int]) -> list[int]:
        """The operands whose gradients a rung changes."""
        return []

    def price(self, site: Site, rung: Any) -> float:
        """What is to be made small: time or bytes."""
        raise NotImplementedError

    def label(self, rung: Any) -> tuple[str, str]:
        """A narrow rung's character in the map, and its name."""
        raise NotImplementedError

    def alike(self, names: Collection[str]) -> list[list[str]]:
        """Groups of weights that must take the same rung in a layer."""
        return []

    def policy_for(self, found: list[Site], chosen: Mapping[Place, int]) -> Policy:
        added = sites.overrides(self.field, found, chosen)
        return self.policy.replace(overrides=[*self.policy.overrides, *added])


class Matmuls(Ladder):
    field = "fp8"

    @functools.cached_property
    def _spared(self) -> Spared:
        return Spared(self.weights)

    @functools.cached_property
    def _routers(self) -> Collection[str]:
        return routers.find(self.weights)

    def rungs(self, name: str, scope: str, eqn: Equation) -> tuple[tuple[Any, ...], int]:
        if name in self._routers:
            recipe = routers.settings(self.policy, name, self._routers).fp8
        else:
            recipe = self.policy.at(scope, name).fp8
        if recipe is None or not quantized_matmul.takes(recipe, eqn):
            return (None,), 0
        if name == WEIGHTLESS:
            return (recipe, None) if recipe.attention else (None,), 0
        if self._spared.as_head(recipe, name):
            return (None,), 0
        found = [recipe]
        while (wider := found[-1].kind.wider) and quantized_matmul.takes(Fp8(scaling=wider), eqn):
            found.append(Fp8(scaling=wider))
        if self._spared.as_late(recipe, name):
            return (*found[1:], None), len(found) - 1
        return (*found, None), 0

    def product(self, rung: Fp8, eqn: Equation, inputs: list[Any], sides: list[int]) -> jax.Array:
        # A propagated scale depends on the whole model, so a measured one stands in for it.
        recipe = Fp8() if rung.kind.propagates else rung
        return quantized_matmul.matmul(recipe, eqn, inputs, sides)

    def gradients(self, name: str, sides: list[int]) -> list[int]:
        return [side for side in (0, 1) if side not in sides or name in self.trained]

    def price(self, site: Site, rung: Fp8 | None) -> float:
        """The time of both passes, at a rate that doubles as the bits halve."""
        time = 1 if rung is None else _bits(_elements(rung)) / 16
        if site.name == WEIGHTLESS:
            return 3 * time * site.flops
        of_weight = time if rung is None or rung.kind.narrows_weight_gradient else 1
        return (2 * time + of_weight * (site.name in self.trained)) * site.flops

    def label(self, rung: Fp8) -> tuple[str, str]:
        elements = _elements(rung)
        name = f"fp8 ({rung.scaling})" if elements.startswith("float8") else rung.scaling
        return "i" if elements == "int8" else str(_bits(elements)), name

    def policy_for(self, found: list[Site], chosen: Mapping[Place, int]) -> Policy:
        policy = super().policy_for(found, chosen)
        if not chosen.get(Place(WEIGHTLESS)):
            return policy

        def spared(recipe: Any) -> Any:
            is_recipe = isinstance(recipe, Fp8)
            return dataclasses.replace(recipe, attention=False) if is_recipe else recipe

        overrides = [dataclasses.replace(each, fp8=spared(each.fp8)) for each in policy.overrides]
        return policy.replace(fp8=spared(policy.fp8), overrides=overrides)


class Weights(Ladder):
    """The base of the ladders whose rungs are formats for a weight."""

    top: ClassVar[str | None]

    @functools.cached_property
    def formats(self) -> dict[str, str]:
        """The format of each weight that the policy rounds."""
        raise NotImplementedError

    def wider(self, format: str) -> str | None:
        raise NotImplementedError

    def rungs(self, name: str, scope: str, eqn: Equation) -> tuple[tuple[Any, ...], int]:
        found = [self.formats[name]] if name in self.formats else []
        while found and (wider := self.wider(found[-1])):
            found.append(wider)
        return (*found, self.top), 0

    def product(self, rung: str, eqn: Equation, inputs: list[Any], sides: list[int]) -> jax.Array:
        side, inputs, axis = sides[0], list(inputs), -1 if eqn.primitive.name == "gather" else -2
        if eqn.primitive.name == "dot_general":
            axis = max(eqn.params["dimension_numbers"][0][side], default=0) - inputs[side].ndim
        if inputs[side].ndim > 1:
            inputs[side] = frozen_array.quantize(inputs[side], rung, axis).dequantize()
        return exact_product(eqn, inputs)

    def price(self, site: Site, rung: str | None) -> float:
        """The bytes of the weight in this layer, with its scales."""
        return self.size(site) * (2 if rung == self.top else _bytes_per_weight(rung))

    def size(self, site: Site) -> int:
        return math.prod(self.weights[site.name].shape[site.place.is_stacked :])

    def label(self, rung: str) -> tuple[str, str]:
        return str(_bits(rung)), rung


class Frozen(Weights):
    field, top = "frozen", "bfloat16"

    @property
    def wide(self) -> Policy:
        return super().wide.replace(frozen=self.top)

    @functools.cached_property
    def formats(self) -> dict[str, str]:
        held = paths.weights(jax.eval_shape(lambda x: frozen.freeze(self.policy, x), self.params))
        return {
            name: weight.held_as
            for name, weight in held.items()
            if is_frozen(weight) and name not in self.trained and not is_frozen(self.weights[name])
        }

    def wider(self, format: str) -> str | None:
        return "int8" if _bits(format) < 8 else None


class Served(Weights):
    field, top = "serving", None

    @functools.cached_property
    def formats(self) -> dict[str, str]:
        return served.formats(self.policy, self.weights | paths.variables(self.params))

    def wider(self, format: str) -> str | None:
        return FORMATS[format].wider

    def alike(self, names: Collection[str]) -> list[list[str]]:
        return served.fused(names)


LADDERS: dict[str, type[Ladder]] = {each.field: each for each in (Served, Frozen, Matmuls)}


def exact_product(eqn: Equation, inputs: list[Any]) -> Any:
    if eqn.primitive.name == "gather":  # Its input is the rows that it has looked up.
        return inputs[0]
    if eqn.primitive is grouped.PRIMITIVE:
        return grouped.bind(eqn, inputs, jnp.float32, FULL_ACCUMULATION)
    options = {"precision": FULL_ACCUMULATION, "preferred_element_type": jnp.dtype("float32")}
    return interpreter.bind(eqn, inputs, **options)[0]


def _elements(recipe: Fp8) -> str:
    return str(recipe.kind(recipe).quantizer(LEFT).dtype)


def _bits(format: str) -> int:
    """Those of an element of a dtype, or of a weight's format."""
    dtype = FORMATS[format].codes if format in FORMATS else format
    return 4 if dtype == "nf4" else jax.dtypes.itemsize_bits(jnp.dtype(dtype))


@functools.cache
def _bytes_per_weight(format: str) -> float:
    like = jax.ShapeDtypeStruct((4096, 4096), jnp.float32)
    held = jax.eval_shape(lambda weight: frozen_array.quantize(weight, format), like)
    return float(sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(held)) / like.size)
