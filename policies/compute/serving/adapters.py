"""Finds a model's adapters. A served file holds each weight with its adapter added."""

import dataclasses
import inspect
from collections.abc import Callable
from typing import Any

import jax
from flax import nnx

from policies.compute import modules
from policies.errors import PolicyError
from policies.numerics.adapted import plus_low_rank


@dataclasses.dataclass(frozen=True)
class Adapter:
    """What a module adds to a weight. The module gives it from a method `adds_to()`.

    The layer must add the module's result to its own. That result must be linear in each factor.

    Attributes:
      weight: the weight's path, from the layer that holds the module.
      factors: the paths of the module's parameters, from the module. The layer's input is
        multiplied by them in this order. In a scan, they are stacked as the weight is.
      add: `add(weight, *factors, **dict(options))` gives the sum in float32.
      options: pairs of a name and a hashable value.
    """

    weight: str
    factors: tuple[str, ...]
    add: Callable[..., jax.Array] = plus_low_rank
    options: tuple[tuple[str, Any], ...] = ()


def find(model: Any) -> dict[str, Adapter]:
    """The adapters in `model` by their weights. All paths in the result are the weights' names."""
    root, found = modules.binding_of(model).path, {}

    def name(*parts: Any) -> str:
        return "/".join(filter(None, map(str, (root, *parts))))

    def note(adapter: Adapter, layer: Any, module: Any) -> None:
        weight = name(*layer, adapter.weight)
        factors = tuple(name(*module, factor) for factor in adapter.factors)
        found[weight] = dataclasses.replace(adapter, weight=weight, factors=factors)

    for path, node in nnx.iter_graph(model, graph=True):
        if isinstance(node, nnx.Module) and hasattr(node, "adds_to"):
            # A policy's own subclass wraps each method, and might trace this one.
            note(inspect.unwrap(type(node).adds_to)(node), path[:-1], path)  # type: ignore[attr-defined]
        elif isinstance(node, nnx.LoRALinear) and not hasattr(node.lora, "adds_to"):
            _check_call(node, nnx.LoRALinear, name(*path))
            _check_call(node.lora, nnx.LoRA, name(*path, "lora"))
            note(Adapter("kernel", ("lora_a", "lora_b")), path, (*path, "lora"))
        elif isinstance(node, nnx.LoRA) and isinstance(node.base_module, nnx.Linear):
            _check_call(node, nnx.LoRA, name(*path))
            note(Adapter("base_module/kernel", ("lora_a", "lora_b")), path, path)
    return found


def _check_call(module: Any, kind: type, name: str) -> None:
    """Refuses a subclass of Flax's adapter with a call of its own, which may scale the product."""
    if inspect.unwrap(type(module).__call__) is not inspect.unwrap(kind.__call__):
        raise PolicyError(
            f"serving can't tell what the {type(module).__name__} at {name or 'the root'!r} adds "
            f"to its weight, since it replaces the call of nnx.{kind.__name__}; give the adapter a "
            "method adds_to() that returns a policies.extend.serving.Adapter"
        )
