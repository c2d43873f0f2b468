"""A model's weights as a flat mapping, by paths such as `blocks/mlp/up/kernel`."""

import collections
import functools
from collections.abc import Callable, Collection, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

import policies
from policies.extend import depths, is_frozen, is_published, paths
from zoo import models
from zoo.models import formats, lazy
from zoo.models.config import ModelConfig
from zoo.models.layers import stacks
from zoo.models.lazy import Lazy

Weights = dict[str, Any]


def parameters(model: nnx.Module) -> Weights:
    return by_name(nnx.state(model, nnx.Param))


def by_name(tree: Any) -> dict[str, Any]:
    """The leaves of any pytree, by their paths."""
    return {paths.name_of(path): leaf for path, leaf in jax.tree.leaves_with_path(tree)}


def shapes(config: ModelConfig) -> dict[str, tuple[int, ...]]:
    """Each parameter's shape. Allocates nothing."""
    return {name: leaf.shape for name, leaf in parameters(abstract(config)).items()}


def into_model(config: ModelConfig, weights: Mapping[str, Any]) -> models.Model:
    """The model that holds `weights`, without any adapters."""
    return filled(abstract(config), weights)


def filled(model: models.Model, weights: Mapping[str, Any]) -> models.Model:
    """A copy of an abstract model that holds `weights`. Each may be a `FrozenArray`.

    Any variable that is no parameter, and that `weights` lack, gets its initial value.
    """
    graphdef, state = nnx.split(model)
    others = by_name(nnx.state(model, nnx.Not(nnx.Param)))
    weights = {**_initial(model.config, others.keys() - weights.keys(), 0), **weights}
    given = jax.tree.map_with_path(
        lambda path, _: weights[paths.name_of(path)],
        state,
        is_leaf=lambda path, node: is_frozen(node) and paths.name_of(path) in weights,
        is_leaf_takes_path=True,
    )
    return nnx.merge(graphdef, jax.tree.map(jnp.asarray, given))


def as_published(model: models.Model) -> models.Model:
    """Gives an abstract model the shapes of its config's `published_formats`, in place."""

    def held(name: str, weight: Any) -> Any:
        format = formats.of_weight(model.config.published_formats, name)
        return format.like(name, weight.shape) if format and len(weight.shape) > 1 else weight

    nnx.update(model, paths.map_weights(held, nnx.state(model, nnx.Param)))
    return model


def published_shapes(config: ModelConfig) -> Weights:
    """Each weight as it was published, quantized or not, with shapes in place of its arrays."""
    return paths.weights(nnx.state(as_published(abstract(config)), nnx.Param))


def published_formats(config: ModelConfig, stays: Callable[[str], bool]) -> tuple[str, ...]:
    """`config.published_formats`, for only the weights whose names `stays` accepts."""
    found: dict[str, list[Any]] = collections.defaultdict(lambda: [None] * config.layers)
    for name in filter(stays, shapes(config) if config.published_formats else ()):
        for layer in depths.layers_in(name, config.layers):
            found[depths.uncut(name)][layer] = formats.of_weight(config.published_formats, name)
    return formats.listed(found)


@functools.lru_cache(maxsize=8)
def quantizes_more(config: ModelConfig, policy: policies.Policy) -> bool:
    """Whether freezing under `policy` quantizes any weight that wasn't published quantized."""
    params = nnx.state(as_published(abstract(config)), nnx.Param)
    held = paths.weights(jax.eval_shape(policy.freeze, params))
    return any(is_frozen(weight) and not is_published(weight) for weight in held.values())


def transfer(
    weights: Mapping[str, Lazy], source: ModelConfig, target: ModelConfig, seed: int
) -> tuple[dict[str, Lazy], list[str]]:
    """Adapts `weights` to `target`'s heads and stacks. Also gives the modules that start afresh."""
    stale = ("classifier/",) if source.labels != target.labels else ()
    wanted, weights = shapes(target), regrouped(weights, target)
    kept = {n: w for n, w in weights.items() if n in wanted and not n.startswith(stale)}
    missing = sorted(set(wanted) - set(kept))
    new = {n: lazy.as_lazy(x) for n, x in jax.device_get(_initial(target, missing, seed)).items()}
    return {**kept, **new}, sorted({name.partition("/")[0] for name in missing})


def regrouped(weights: Mapping[str, Any], config: ModelConfig) -> dict[str, Lazy]:
    """`weights` in the stacks that `config` has, however the model that they came from was cut."""
    weights = {name: lazy.as_lazy(weight) for name, weight in weights.items()}
    if not config.depths and all(name == depths.uncut(name) for name in weights):
        return dict(weights)
    found = {name: weight for name, weight in weights.items() if not name.startswith("blocks/")}
    by_path: dict[str, dict[range, Any]] = collections.defaultdict(dict)
    for name in weights.keys() - found.keys():
        by_path[_in_block(name)][depths.layers_in(name, config.layers)] = weights[name]
    stacked = [name for name in shapes(config) if name.startswith("blocks/")]
    for prefix in sorted({name.removesuffix(f"/{_in_block(name)}") for name in stacked}):
        layers = depths.layers_in(prefix, config.layers)
        for path, held in sorted(by_path.items()):
            if layers in held:
                found[f"{prefix}/{path}"] = held[layers]
            elif any(sources := stacks.sources_of(layers, held)):
                found[f"{prefix}/{path}"] = _restacked(sources)
    return found


def _in_block(name: str) -> str:
    """A weight's path within its block."""
    return depths.uncut(name).removeprefix("blocks/")


def _restacked(sources: list[tuple[Lazy, int] | None]) -> Lazy:
    """A stack of layers of other stacks. Those that are held alike stay so."""
    held = {id(weight): weight for weight, _ in filter(None, sources)}
    forms = [jax.tree.map(lambda x: (x.shape[1:], x.dtype), each.like) for each in held.values()]
    is_stack = lazy.is_stack(next(iter(held.values())))
    if any(form != forms[0] for form in forms):
        held = {key: weight.astype(jnp.float32) for key, weight in held.items()}
    elif not is_stack:
        held = {key: weight.decoded() for key, weight in held.items()}
    first, count = next(iter(held.values())), len(sources)
    like = jax.tree.map(lambda x: jax.ShapeDtypeStruct((count, *x.shape[1:]), x.dtype), first.like)

    def layer(index: Any) -> Any:
        if (source := sources[index]) is None:
            # Only an adapter can be missing from some layers, and zeros add nothing there.
            return np.zeros(lazy.part_shape(like), like.dtype)
        return held[id(source[0])].read(source[1])

    def vectors(_: lazy.Layer) -> Any:
        whole = {key: weight.on_host(None) for key, weight in held.items()}
        return np.stack([whole[id(weight)][index] for weight, index in filter(None, sources)])

    return Lazy(like, layer if is_stack else vectors)


def _initial(config: ModelConfig, names: Collection[str], seed: int) -> Weights:
    """The values that the variables `names` have in a new model."""

    @jax.jit  # so that the others are never made
    def make(key: jax.Array) -> Weights:
        whole = by_name(nnx.state(models.build(config, nnx.Rngs(key))))
        return {name: whole[name] for name in names}

    return make(jax.random.key(seed)) if names else {}


def abstract(config: ModelConfig) -> models.Model:
    """The model with shapes in place of arrays."""
    return nnx.eval_shape(lambda: models.build(config, nnx.Rngs(0)))


def is_abstract(model: nnx.Module) -> bool:
    return any(isinstance(x, jax.ShapeDtypeStruct) for x in jax.tree.leaves(nnx.state(model)))
