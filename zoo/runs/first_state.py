"""A run's state before its first step, from fresh weights or from trained ones."""

import collections
import functools
import math
from collections.abc import Collection, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from policies.extend import is_frozen, paths, stacks, widen
from zoo import models
from zoo.config import Run, objects
from zoo.models import lazy
from zoo.models.weights import by_name, parameters
from zoo.runtime import pruning
from zoo.state import State, StateSpec, flattened

_LARGE = 2**30  # elements


class FirstState:
    """Makes first states. It keeps its compiled programs, for runs that differ in their start."""

    def __init__(self, run: Run, spec: StateSpec) -> None:
        self._run, self._spec = run, spec
        self.fresh = functools.cache(self._fresh)
        self.encoder = functools.cache(self._encoder)
        self.fresh_layer = functools.cache(self._fresh_layer)
        # To quantize a fresh stack, XLA stores it in float32. So a large one is made by layer.
        self.made_by_layer = frozenset(
            name
            for name, like in spec.frozen.items()
            if is_frozen(like) and lazy.is_stack(like) and math.prod(like.shape) > _LARGE
        )

    def __call__(self, seed: int, weights: Mapping[str, Any]) -> State:
        """Each of `weights` is written into its arrays a part at a time. The others are fresh."""
        drawn = {name: self._lazily(name, seed) for name in sorted(self.made_by_layer)}
        weights = {**drawn, **weights}
        buffers = lazy.allocate({name: self.arrays_of[name] for name in weights})
        state = dict(self.fresh(frozenset(weights))(np.uint32(seed)))
        for name, weight in weights.items():
            placed = lazy.as_lazy(weight).placed(self._spec.weight_shardings[name])
            state |= lazy.fill(buffers.pop(name), placed, self.encoder(name))
        return state

    @functools.cached_property
    def arrays_of(self) -> dict[str, dict[str, jax.ShapeDtypeStruct]]:
        """For each weight, the state's arrays that belong to it: its words, moments and scales."""
        found: dict[str, dict[str, Any]] = collections.defaultdict(dict)
        for key, shape in self._spec.shapes.items():
            if owners := [name for name in self._spec.weight_shardings if f"/{name}/" in f"{key}/"]:
                found[max(owners, key=len)][key] = shape
        return dict(found)

    def _fresh(self, given: Collection[str]) -> Any:
        """The program for the arrays that belong to none of the weights in `given`."""
        taken = {key for name in given for key in self.arrays_of[name]}
        placed = {key: x for key, x in self._spec.shardings.items() if key not in taken}

        def fresh_state(seed: jax.Array) -> State:
            built = models.build(self._run.model, nnx.Rngs(jax.random.key(seed)))
            state = flattened(*self._spec.prepare(objects.adapted(self._run, built, seed), seed))
            return {key: state[key] for key in placed}

        return jax.jit(fresh_state, out_shardings=placed)

    def _lazily(self, name: str, seed: int) -> lazy.Lazy:
        """The fresh value of the stack `name`."""
        like = jax.ShapeDtypeStruct(self._spec.frozen[name].shape, jnp.float32)
        return lazy.Lazy(like, lambda layer: self.fresh_layer(name)(np.uint32(seed), layer))

    def _fresh_layer(self, name: str) -> Any:
        """The program for one layer of a fresh stack. An accelerator draws only that layer."""

        def draw(seed: jax.Array, layer: jax.Array) -> jax.Array:
            built = models.build(self._run.model, nnx.Rngs(jax.random.key(seed)))
            return stacks.layer_of(parameters(built)[name], layer)

        return jax.jit(draw, out_shardings=self._spec.weight_shardings[name])

    def _encoder(self, name: str) -> lazy.Encode:
        """The function from a part of the weight `name` to its part of each of its arrays."""
        if (like := self._spec.frozen.get(name)) is None:
            stored = self._prepared.pruned(self.arrays_of[name]).run
            return lambda part: stored({name: widen(part[...])})
        policy = self._run.policy

        def frozen(part: Any) -> State:
            if not (is_frozen(like) and is_frozen(part)):
                part = part.astype(jnp.float32)
            # `fill` casts a weight that isn't quantized. Without its axes, `freeze` can't tell one.
            held = policy.freeze({name: part}) if is_frozen(like) else {name: part}
            return by_name({"model": held})

        return frozen

    @functools.cached_property
    def _prepared(self) -> pruning.Traced:
        """`policy.prepare`, for a model with only the part of each weight that `fill` takes."""
        spec, shapes = self._spec, {}
        for name, weight in by_name(nnx.state(spec.fresh, nnx.Param)).items():
            goes_by_layer = lazy.has_layers(self.arrays_of[name])
            shape = lazy.part_shape(weight) if goes_by_layer else weight.shape
            shapes[name] = jax.ShapeDtypeStruct(shape, jnp.float32)

        def prepare(parts: dict[str, jax.Array]) -> State:
            model = nnx.clone(spec.fresh)
            params = nnx.state(model, nnx.Param)
            nnx.update(model, paths.map_weights(lambda name, _: parts[name], params))
            # Such a model can't be called, and `fill` itself sends offloaded arrays to the host.
            state = flattened(*spec.prepare(model, example=None, offload="none"))
            trained = (name for name in self.arrays_of if name not in spec.frozen)
            return {key: state[key] for name in trained for key in self.arrays_of[name]}

        return pruning.Traced(prepare, shapes)
