"""A model's weights as a flat mapping, by paths such as `blocks/mlp/up/kernel`."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from policies.tracing import paths
from zoo import models
from zoo.models import lora
from zoo.models.config import ModelConfig

Weights = dict[str, Any]


def of(model: nnx.Module) -> Weights:
    return by_name(nnx.state(model, nnx.Param))


def by_name(tree: Any) -> dict[str, Any]:
    """The leaves of any pytree, by their paths."""
    return {paths.name_of(path): leaf for path, leaf in jax.tree.leaves_with_path(tree)}


def shapes(config: ModelConfig) -> dict[str, tuple[int, ...]]:
    """Each parameter's shape. Allocates nothing."""
    return {name: leaf.shape for name, leaf in of(abstract(config)).items()}


def into_model(config: ModelConfig, weights: Mapping[str, Any]) -> models.Model:
    """The model that holds `weights`. Any adapters among them are as `lora.scaled` gives them."""
    return lora.attach(filled(abstract(config), weights), weights)


def filled(model: models.Model, weights: Mapping[str, Any]) -> models.Model:
    """A copy of an abstract model that holds `weights`. Each may be a `FrozenArray`."""
    graphdef, state = nnx.split(model)
    given = jax.tree.map_with_path(lambda path, _: weights[paths.name_of(path)], state)
    return nnx.merge(graphdef, jax.tree.map(jnp.asarray, given))


def transfer(
    weights: Mapping[str, Any], source: ModelConfig, target: ModelConfig, seed: int
) -> tuple[Weights, list[str]]:
    """Adapts `weights` to `target`'s heads. Also returns the modules that are newly initialized."""
    stale = ("classifier/",) if source.labels != target.labels else ()
    wanted = shapes(target)
    kept = {n: w for n, w in weights.items() if n in wanted and not n.startswith(stale)}
    missing = sorted(set(wanted) - set(kept))

    @jax.jit  # so that the other weights are never made
    def fresh(key: jax.Array) -> Weights:
        whole = of(models.build(target, nnx.Rngs(key)))
        return {name: whole[name] for name in missing}

    new = jax.device_get(fresh(jax.random.key(seed))) if missing else {}
    return {**kept, **new}, sorted({name.partition("/")[0] for name in missing})


def abstract(config: ModelConfig) -> models.Model:
    """The model with shapes in place of arrays."""
    return nnx.eval_shape(lambda: models.build(config, nnx.Rngs(0)))
