"""The state of training as arrays by name, and the model and the optimizer behind them."""

import dataclasses
import functools
import warnings
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import optax
from flax import nnx
from jax.sharding import Mesh

import policies
from policies.extend import is_frozen, paths, stacks
from zoo.models import lazy, sharding
from zoo.models.lazy import Lazy
from zoo.models.weights import by_name
from zoo.runtime import meshes, pruning

# Every array of the model and the optimizer, by name. A flat dict is the cheapest thing to pass to
# `jit` at every step, and it is what a checkpoint holds.
State = dict[str, jax.Array]


@dataclasses.dataclass(frozen=True)
class Settings:
    """How a model is trained. `Trainer` documents each field."""

    policy: policies.Policy
    wrt: nnx.filterlib.Filter
    microbatches: int
    gradient_release: bool
    offload: str
    kernel: str
    example: Any


class StateSpec:
    """The names, shapes and shardings of a `State`. Making one allocates nothing.

    Attributes:
      fresh: the model before any policy is applied, with shapes in place of its arrays. Its stacks
        are cut for the depths that the policy names, and its quantized weights are widened.
      shapes: each array's shape, dtype and sharding.
      weight_shardings: the sharding of each of the parameters of `fresh`.
      frozen: the shapes of the weights that aren't trained, in the formats that hold them.
      frozen_arrays: the names of those weights' arrays.
    """

    def __init__(
        self, model: nnx.Module, tx: optax.GradientTransformation, mesh: Mesh, settings: Settings
    ) -> None:
        self.mesh, self.settings, self._tx = mesh, settings, tx
        given = nnx.eval_shape(lambda m: stacks.cut(m, settings.policy.patterns), model)
        self.fresh: Any = _widened(given)
        self.weight_shardings = by_name(sharding.param_shardings(mesh, self.fresh))
        self._model, self._optimizer = model, optimizer = nnx.eval_shape(self.prepare, given)
        self._structure = jax.tree.structure(_variables(model, optimizer))

        state, params = paths.unbox(optimizer.opt_state), sharding.sharded_shapes(mesh, model)
        inner = policies.state_shardings(state, params, offload=settings.offload)
        placed = by_name({"model": sharding.param_shardings(mesh, model), "optimizer": inner})
        everywhere = meshes.replicated(mesh)
        self.shapes = {
            name: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=placed.get(name, everywhere))
            for name, x in flattened(model, optimizer).items()
        }
        self.shardings = {name: shape.sharding for name, shape in self.shapes.items()}
        self._untrained = nnx.All(nnx.Param, nnx.Not(settings.wrt))
        self.frozen = self.frozen_weights(self.shapes)
        self.frozen_arrays = tuple(by_name({"model": self.frozen}))
        self.decoder = functools.cache(self._decoder)

    def prepare(
        self, model: nnx.Module, seed: Any = 0, dither: bool = False, **changes: Any
    ) -> tuple[Any, policies.Optimizer]:
        """Calls `policy.prepare` with these settings and `changes`. `model` is a traced copy."""
        settings = dataclasses.replace(self.settings, **changes)
        # We place the arrays ourselves. Flax would refuse an annotation outside `jax.set_mesh`.
        for _, param in nnx.to_flat_state(nnx.state(model, nnx.Param)):
            param.set_metadata(eager_sharding=False)
        # This is traced several times, so the caller gives the warning, once.
        with warnings.catch_warnings(action="ignore", category=policies.OffloadWarning):
            return settings.policy.prepare(
                model,
                self._tx,
                wrt=settings.wrt,
                seed=seed,
                example=settings.example,
                kernel=settings.kernel,
                shardings=self.weight_shardings,
                offload=settings.offload,
                dither=dither,
            )

    def memory_of(self, state: Mapping[str, Any]) -> policies.Memory:
        return policies.memory(
            *self.objects(state),
            microbatches=self.settings.microbatches,
            gradient_release=self.settings.gradient_release,
        )

    def objects(self, state: Mapping[str, Any]) -> tuple[Any, policies.Optimizer]:
        """Rebuilds the NNX model and optimizer around the arrays in `state`."""
        model, optimizer = nnx.clone((self._model, self._optimizer))
        values = jax.tree.unflatten(self._structure, [state[name] for name in self.shapes])
        nnx.update(model, values["model"])
        optimizer.opt_state, optimizer.step = nnx.data(values["optimizer"]), values["step"]
        return model, optimizer

    def held_weights(
        self, state: Mapping[str, Any], policy: policies.Policy | None = None
    ) -> dict[str, Lazy]:
        """`trained_weights`, and the frozen ones in the formats that hold them."""
        frozen = {name: lazy.as_lazy(x) for name, x in self.frozen_weights(state).items()}
        return self.trained_weights(state, policy) | frozen

    def frozen_weights(self, state: Mapping[str, Any]) -> dict[str, Any]:
        """The weights that aren't trained, around the very arrays of `state`."""
        return self._stored(state, self._untrained)

    def trained_weights(
        self, state: Mapping[str, Any], policy: policies.Policy | None = None
    ) -> dict[str, Lazy]:
        """The trained weights, with their low words. The arrays of `state` may be `Lazy` too.

        A weight that `policy` will round to the dtype that it was trained in is its high word
        alone: high + low may be a tie, which a cast could round the other way.
        """
        own = self.settings.policy

        def trained(name: str, high: Lazy) -> Lazy:
            if policy and policy.at(name).param_dtype == own.at(name).param_dtype:
                return high.decoded()
            inputs, decode = self.decoder(name)
            if inputs == (f"model/{name}",):
                return high
            words = lazy.as_lazy({key: state[key] for key in inputs})
            like = jax.ShapeDtypeStruct(high.shape, jnp.float32)
            return Lazy(like, lambda layer: decode(words.read(layer))[name])

        held = self._stored(state, self.settings.wrt)
        return {name: trained(name, lazy.as_lazy(high)) for name, high in held.items()}

    def _decoder(self, name: str) -> pruning.Pruned:
        """Computes a part of a trained weight from the same part of the arrays that it needs."""
        return self._with_low_words.pruned([name])

    @functools.cached_property
    def _with_low_words(self) -> pruning.Traced:
        """We trace this, since a layout may keep a low word anywhere, even in a moment's bytes."""
        parts = {
            name: jax.ShapeDtypeStruct(lazy.part_shape(x), x.dtype)
            for name, x in self.shapes.items()
        }
        return pruning.Traced(lambda x: by_name(policies.full_precision(*self.objects(x))), parts)

    def _stored(self, state: Mapping[str, Any], which: nnx.filterlib.Filter) -> dict[str, Any]:
        """The weights that `which` selects, by name, as the model holds them."""
        chosen = paths.by_name(nnx.state(self._model, which))
        return jax.tree.map_with_path(lambda path, _: state[f"model/{paths.name_of(path)}"], chosen)


def flattened(model: nnx.Module, optimizer: policies.Optimizer) -> State:
    """The inverse of `StateSpec.objects`."""
    return by_name(_variables(model, optimizer))


def as_policy(policy: Any) -> policies.Policy:
    """A policy from a preset's name, or from its fields as a mapping or as JSON."""
    if isinstance(policy, str):
        is_json = policy.lstrip().startswith("{")
        return policies.Policy.from_json(policy) if is_json else policies.get(policy)
    return policies.Policy.from_dict(policy)


def _widened(abstract: nnx.Module) -> Any:
    def wide(_: str, weight: Any) -> Any:
        return jax.ShapeDtypeStruct(weight.shape, jnp.float32) if is_frozen(weight) else weight

    graphdef, state = nnx.split(abstract)
    return nnx.merge(graphdef, paths.map_weights(wide, state))


def _variables(model: nnx.Module, optimizer: policies.Optimizer) -> dict[str, Any]:
    return {"model": nnx.state(model), "optimizer": optimizer.opt_state, "step": optimizer.step}
