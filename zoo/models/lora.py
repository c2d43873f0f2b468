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
    """Adds `scale * a @ b` to a dense layer's kernel, without forming it. It starts at zero."""

    def __init__(self, kernel: nnx.Param[Any], config: LoraConfig, key: jax.Array) -> None:
        *stack, inputs, outputs = kernel.shape
        *stack_axes, first, second = layers.axes_of(kernel)
        bound = inputs**-0.5
        a = jax.random.uniform(key, (*stack, inputs, config.rank), minval=-bound, maxval=bound)
        b = jnp.zeros((*stack, config.rank, outputs))
        self.a = nnx.Param(a, **axes(*stack_axes, first, "rank"))
        self.b = nnx.Param(b, **axes(*stack_axes, "rank", second))
        self.scale = config.scale

    def __call__(self, x: jax.Array) -> jax.Array:
        return (self.scale * (x @ self.a[...])) @ self.b[...]


def adapt(model: models.Model, config: LoraConfig, key: jax.Array) -> models.Model:
    """Gives each targeted layer of `model` an `Adapter`, in place."""
    for index, layer in enumerate(_targets(model, config) if config.rank else ()):
        layer.lora = nnx.data(Adapter(layer.kernel, config, jax.random.fold_in(key, index)))
    return model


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
            yield name, _merged(weight, *pair, config.scale)
        elif not is_adapter(name):
            yield name, jnp.asarray(weight, jnp.float32)


@jax.jit
def _merged(kernel: Any, a: jax.Array, b: jax.Array, scale: float) -> jax.Array:
    return kernel.astype(jnp.float32) + scale * jnp.matmul(a, b, precision="highest")


def _targets(model: models.Model, config: LoraConfig) -> list[Dense]:
    dense = {"/".join(map(str, path)): layer for path, layer in nnx.iter_graph(model)}
    # Not heads: `transformers` renames them as it loads, and PEFT then passes over their adapters.
    dense = {n: x for n, x in dense.items() if isinstance(x, Dense) and n.startswith("blocks/")}
    chosen = set()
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
