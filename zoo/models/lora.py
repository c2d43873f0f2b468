"""Low-rank adapters (Hu et al., arXiv 2106.09685): the `lora.*` keys, adding them, merging them."""

import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from policies.tracing import paths
from zoo import models
from zoo.models import layers
from zoo.models.family import fused_parts
from zoo.models.layers.common import Dense, axes
from zoo.runtime.settings import Section

# Heads that a trained model lacks, so they are trained whole.
NEW_HEADS = ("classifier/", "pooler/")


@dataclasses.dataclass(frozen=True)
class LoraConfig(Section):
    """The `lora.*` keys, which docs/frozen.md describes."""

    prefix = "lora."

    rank: int = 0  # 0: no adapters
    alpha: float = 16.0
    targets: Any = ("blocks",)

    def check(self) -> None:
        self.require_at_least(0, "rank")
        if self.alpha <= 0:
            raise self.error("alpha", "must be more than 0")
        self.read_list("targets")
        if not self.targets:
            raise self.error("targets", "must name a dense layer, such as query")

    @property
    def scale(self) -> float:
        return self.alpha / self.rank


class Adapter(nnx.Module):
    """Adds `scale * a @ b` to a dense layer's kernel, without forming it."""

    def __init__(self, kernel: nnx.Param[Any], a: Any, b: Any, scale: float = 1.0) -> None:
        *stack_axes, first, second = layers.axes_of(kernel)
        self.a = nnx.Param(a, **axes(*stack_axes, first, "rank"))
        self.b = nnx.Param(b, **axes(*stack_axes, "rank", second))
        self.scale = scale

    def __call__(self, x: jax.Array) -> jax.Array:
        return (self.scale * (x @ self.a[...])) @ self.b[...]


def adapt(model: models.Model, config: LoraConfig, key: jax.Array) -> models.Model:
    """Gives each targeted layer of `model` an `Adapter`, in place, and changes no result.

    It starts at zero, or as the adapter that the layer has.
    """
    for index, layer in enumerate(_targets(model, config) if config.rank else ()):
        if (old := layer.lora) is None:
            a, b = _at_zero(layer.kernel.shape, config.rank, jax.random.fold_in(key, index))
        else:
            a, b = old.a[...], old.b[...] * (old.scale / config.scale)
        layer.lora = nnx.data(Adapter(layer.kernel, a, b, config.scale))
    return model


def attach(model: models.Model, weights: Mapping[str, Any]) -> models.Model:
    """Gives `model` the adapters among `weights`, in place. They must be as `scaled` gives them."""
    for name, layer in _dense_layers(model).items():
        if pair := factors(weights, f"{name}/kernel"):
            layer.lora = nnx.data(Adapter(layer.kernel, *pair))
    return model


def scaled(weights: Mapping[str, Any], config: LoraConfig) -> dict[str, jax.Array]:
    """The adapters among `weights`, each with its scale multiplied into `b`."""
    found = {name: weight for name, weight in weights.items() if is_adapter(name)}
    return {name: w * config.scale if name.endswith("b") else w for name, w in found.items()}


def is_adapter(name: str) -> bool:
    return name.endswith(("/lora/a", "/lora/b"))


def factors(weights: Mapping[str, Any], kernel: str) -> tuple[Any, Any] | None:
    """The `(a, b)` that adapt the parameter named `kernel`, if any do."""
    adapter = kernel.removesuffix("kernel") + "lora/"
    return (weights[adapter + "a"], weights[adapter + "b"]) if adapter + "a" in weights else None


def merged(weights: Mapping[str, Any], config: LoraConfig) -> Iterator[tuple[str, jax.Array]]:
    """Each weight but the adapters, in float32 with its adapter added. They come one at a time."""
    for name, weight in weights.items():
        if pair := factors(weights, name):
            yield name, merge(weight, *pair, config.scale)
        elif not is_adapter(name):
            yield name, jnp.asarray(weight, jnp.float32)


@jax.jit
def merge(kernel: Any, a: jax.Array, b: jax.Array, scale: float = 1.0) -> jax.Array:
    return kernel.astype(jnp.float32) + scale * jnp.matmul(a, b, precision="highest")


def _at_zero(shape: tuple[int, ...], rank: int, key: jax.Array) -> tuple[jax.Array, jax.Array]:
    *stack, inputs, outputs = shape
    bound = inputs**-0.5
    a = jax.random.uniform(key, (*stack, inputs, rank), minval=-bound, maxval=bound)
    return a, jnp.zeros((*stack, rank, outputs))


def _dense_layers(model: models.Model) -> dict[str, Dense]:
    nodes = {"/".join(map(str, path)): node for path, node in nnx.iter_graph(model)}
    # Not heads: `transformers` renames them as it loads, and PEFT then passes over their adapters.
    return {n: x for n, x in nodes.items() if isinstance(x, Dense) and n.startswith("blocks/")}


def _targets(model: models.Model, config: LoraConfig) -> list[Dense]:
    dense, chosen = _dense_layers(model), set()
    for pattern in config.targets:
        found = {n for n in dense if any(paths.matches(pattern, x) for x in _names(model, n))}
        if not found:
            raise config.error(
                "targets", f"has {pattern!r}, which is none of these layers: {', '.join(dense)}"
            )
        chosen |= found
    return [dense[name] for name in sorted(chosen)]


def _names(model: models.Model, name: str) -> Iterator[str]:
    """A layer's path, and its last name in `transformers`, such as `q_proj`."""
    yield name
    for kind in model.config.traits.architectures:
        for ours, theirs in kind.modules.items():
            if name in fused_parts(ours):
                yield theirs.rpartition(".")[2]
