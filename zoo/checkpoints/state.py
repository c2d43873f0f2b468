"""The arrays that make up a run's state, by the names that a checkpoint gives them."""

import functools
import itertools
import warnings
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.interpreters import partial_eval
from jax.sharding import Mesh

import policies
from policies.scaling import unscale
from policies.tracing import paths
from zoo.config import Run, optimizers
from zoo.models import lora, sharding, weights
from zoo.models.weights import abstract, by_name
from zoo.runtime import meshes

# Every array of the model and the optimizer, by name. A flat dict is the cheapest thing to pass to
# `jit` at every step, and it is what a checkpoint holds.
State = dict[str, jax.Array]


class StateSpec:
    """The names, shapes and shardings of a `State`, and the model and optimizer behind them.

    Making one allocates nothing. `run.model` must be completed. `kernel` runs the update, as in
    `policy.wrap`, and may change when a run resumes.
    """

    def __init__(self, run: Run, mesh: Mesh, kernel: str = "auto") -> None:
        self.run, self.mesh, self.kernel = run, mesh, kernel
        self.fresh = fresh = nnx.eval_shape(self._adapted, abstract(run.model))
        run.trained.check(weights.of(fresh))
        self._shardings = sharding.param_shardings(mesh, fresh)
        self.weight_shardings = by_name(self._shardings)
        groups = run.model.layers + 1 if run.gradient_release else 1
        self._tx = optimizers.build(run.optimizer, run.steps, fresh, groups, run.trained)
        self._model, self._optimizer = model, optimizer = nnx.eval_shape(self._prepare, fresh)
        self._structure = jax.tree.structure(_variables(model, optimizer))

        state = paths.unbox(optimizer.opt_state)
        params, inner = sharding.state_shardings(mesh, model, state, run.offload)
        placed = by_name({"model": params, "optimizer": inner, "step": meshes.replicated(mesh)})
        self.shapes = {
            name: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=placed[name])
            for name, leaf in flattened(model, optimizer).items()
        }
        # The weights that aren't trained, as they are held, and the names of their arrays.
        self.frozen = self._stored(self.shapes, nnx.Not(run.trained))
        self.frozen_arrays = tuple(by_name({"model": self.frozen}))
        self._trained = jax.jit(self._with_low_words)

    @property
    def memory(self) -> policies.Memory:
        return self.memory_of(self.shapes)

    def memory_of(self, state: Mapping[str, Any]) -> policies.Memory:
        return policies.memory(
            *self.objects(state),
            microbatches=self.run.microbatches,
            gradient_release=self.run.gradient_release,
        )

    def objects(self, state: Mapping[str, Any]) -> tuple[Any, policies.Optimizer]:
        """Rebuilds the NNX model and optimizer around the arrays in `state`."""
        model, optimizer = nnx.clone((self._model, self._optimizer))
        values = jax.tree.unflatten(self._structure, [state[name] for name in self.shapes])
        nnx.update(model, values["model"])
        optimizer.opt_state, optimizer.step = nnx.data(values["optimizer"]), values["step"]
        return model, optimizer

    def weights(self, state: State) -> dict[str, jax.Array]:
        """The float32 weights by name, with their low words and their adapters merged in."""
        return dict(lora.merged(self.held_weights(state), self.run.lora))

    def held_weights(self, state: State, policy: policies.Policy | None = None) -> dict[str, Any]:
        """The trained weights in float32, and the frozen ones as they are held.

        `state` needs only `weight_arrays`. A weight that `policy` will round to the run's own dtype
        is its high word alone: high + low may be a tie, which a cast could round the other way.
        """
        held = self.trained_weights(state)
        for name, high in self._stored(state, self.run.trained).items():
            if policy and policy.at(name).param_dtype == self.run.policy.at(name).param_dtype:
                held[name] = unscale(high).astype(jnp.float32)
        return held | self._stored(state, nnx.Not(self.run.trained))

    def trained_weights(self, state: State) -> dict[str, jax.Array]:
        """The trained weights in float32. `state` needs only `trained_arrays`."""
        return dict(self._trained({name: state[name] for name in self.trained_arrays}))

    @property
    def weight_arrays(self) -> tuple[str, ...]:
        """The names of the arrays that the weights are computed from."""
        return (*self.trained_arrays, *self.frozen_arrays)

    @functools.cached_property
    def trained_arrays(self) -> tuple[str, ...]:
        """The names of the arrays that the trained weights are computed from.

        They are traced, since a layout may keep a low word anywhere, even in a moment's bytes.
        """
        jaxpr = jax.make_jaxpr(self._with_low_words)(self.shapes).jaxpr
        _, used = partial_eval.dce_jaxpr(jaxpr, [True] * len(jaxpr.outvars))
        return tuple(itertools.compress(sorted(self.shapes), used))  # JAX sorts a dict's keys

    def _stored(self, state: Mapping[str, Any], which: nnx.filterlib.Filter) -> dict[str, Any]:
        """The weights that `which` selects, by name, as the model holds them."""
        chosen = paths.by_name(nnx.state(self._model, which))
        return jax.tree.map_with_path(lambda path, _: state[f"model/{paths.name_of(path)}"], chosen)

    def _with_low_words(self, arrays: State) -> dict[str, jax.Array]:
        # The zeros only complete the tree: nothing reads them, so `jit` never makes them.
        absent = {n: jnp.zeros(x.shape, x.dtype) for n, x in self.shapes.items() if n not in arrays}
        found = by_name(policies.full_precision(*self.objects({**arrays, **absent})))
        return {name: weight for name, weight in found.items() if name not in self.frozen}

    def _adapted(self, model: Any, seed: Any = 0) -> Any:
        return lora.adapt(model, self.run.lora, jax.random.fold_in(jax.random.key(seed), 1))

    def _prepare(self, model: nnx.Module, seed: Any = 0) -> tuple[Any, policies.Optimizer]:
        example = np.zeros((1, self.run.seq_len), np.int32)
        update: dict[str, Any] = {"kernel": self.kernel, "shardings": self._shardings}
        update |= {"wrt": self.run.trained, "offload": self.run.offload}
        # A run says it once, with its memory.
        with warnings.catch_warnings(action="ignore", category=policies.OffloadWarning):
            return self.run.policy.prepare(model, self._tx, seed=seed, example=example, **update)


def flattened(model: nnx.Module, optimizer: policies.Optimizer) -> State:
    """The inverse of `StateSpec.objects`."""
    return by_name(_variables(model, optimizer))


def _variables(model: nnx.Module, optimizer: policies.Optimizer) -> dict[str, Any]:
    return {"model": nnx.state(model), "optimizer": optimizer.opt_state, "step": optimizer.step}
