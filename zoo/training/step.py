"""A run's compiled programs: its first state, its step and its evaluation."""

import copy
import dataclasses
import functools
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import jax
import numpy as np
from flax import nnx
from jax.sharding import Mesh

import policies
from policies.diagnostics.descent import if_asked
from policies.tracing import paths
from zoo import models
from zoo.config import optimizers
from zoo.config.run import Run
from zoo.data import Batch
from zoo.models import losses, placement
from zoo.runtime import sharding

# All that training changes, by name. Flat, since that is the cheapest thing to hand to `jit` at
# every step, and it is what a checkpoint holds.
State = dict[str, jax.Array]


class Trainer:
    """Making one allocates nothing. `run.model` must be completed.

    `kernel` runs the update, as in `policy.wrap`. It may change when a run resumes.
    """

    def __init__(self, run: Run, mesh: Mesh, kernel: str = "auto") -> None:
        self.run, self.mesh, self.kernel = run, mesh, kernel
        fresh = nnx.eval_shape(lambda: models.build(run.model, nnx.Rngs(0)))
        self._shardings = sharding.param_shardings(mesh, fresh)
        groups = run.model.layers + 1 if run.gradient_release else 1
        self._tx = optimizers.build(run.optimizer, run.steps, fresh, groups)
        model, optimizer = nnx.eval_shape(self._prepare, fresh)
        self._fresh = nnx.split(fresh)
        self._model, self._optimizer = model, optimizer
        self._structure = jax.tree.structure(_variables(model, optimizer))

        everywhere, by_example = sharding.replicated(mesh), sharding.batch_sharding(mesh)
        params, inner = sharding.state_shardings(mesh, model, paths.unbox(optimizer.opt_state))
        placed = _by_name({"model": params, "optimizer": inner, "step": everywhere})
        self.shapes = {
            name: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=placed[name])
            for name, leaf in _by_name(_variables(model, optimizer)).items()
        }
        self._start = jax.jit(self._first_state, out_shardings=placed)
        self.step = jax.jit(
            self._on_mesh(self._step),
            in_shardings=(placed, by_example, everywhere),
            out_shardings=(placed, everywhere, everywhere),
            donate_argnums=0,
        )
        self._merged = jax.jit(
            lambda state: _by_name(policies.full_precision(*self.objects(state)))
        )
        self.fp8_rates = jax.jit(self._on_mesh(self._rates), in_shardings=(placed, by_example))
        self._eval = jax.jit(self._on_mesh(self._loss_sum), in_shardings=(placed, by_example))

    @property
    def memory(self) -> policies.Memory:
        return self.memory_of(self.shapes)

    def memory_of(self, state: Mapping[str, Any]) -> policies.Memory:
        return policies.memory(
            *self.objects(state),
            microbatches=self.run.microbatches,
            gradient_release=self.run.gradient_release,
        )

    def with_seed(self, seed: int) -> "Trainer":
        """The same programs, which take the seed as data, for another run."""
        return self.with_start(seed=seed)

    def with_start(self, **keys: Any) -> "Trainer":
        """The same programs, for a run that differs only in keys that decide its first state."""
        other = copy.copy(self)
        other.run = dataclasses.replace(self.run, **keys)
        return other

    def start(self, seed: int, weights: dict[str, Any] | None = None) -> State:
        """The state before the first step, from float32 `weights` by name or from fresh ones."""
        return self._start(np.uint32(seed), weights)

    def objects(self, state: Mapping[str, Any]) -> tuple[Any, policies.Optimizer]:
        """The model and the optimizer that `state` stands for."""
        model, optimizer = nnx.clone((self._model, self._optimizer))
        values = jax.tree.unflatten(self._structure, [state[name] for name in self.shapes])
        nnx.update(model, values["model"])
        optimizer.opt_state, optimizer.step = nnx.data(values["optimizer"]), values["step"]
        return model, optimizer

    def weights(self, state: State) -> dict[str, jax.Array]:
        """The float32 weights by name, low words included."""
        return self._merged(state)

    def evaluate(self, state: State, batches: Iterable[Batch]) -> float:
        """The mean loss over all targets of `batches`."""
        sums = jax.device_get([self._eval(state, batch) for batch in batches])
        total, weight = np.sum(sums, axis=0, dtype=np.float64)
        return float(total / max(weight, 1))

    def _on_mesh(self, fn: Callable[..., Any]) -> Callable[..., Any]:
        """`fn`, in which the model knows its devices."""
        # Delayed scaling keeps a history for each matmul, so their number can't vary with the mesh.
        delayed = self.run.policy.delayed_recipes

        @functools.wraps(fn)
        def placed(*args: Any) -> Any:
            with placement.current(placement.Placement(self.mesh, may_loop=not delayed)):
                return fn(*args)

        return placed

    def _prepare(self, model: nnx.Module, seed: Any = 0) -> tuple[Any, policies.Optimizer]:
        example = np.zeros((1, self.run.seq_len), np.int32)
        update: dict[str, Any] = {"kernel": self.kernel, "shardings": self._shardings}
        return self.run.policy.prepare(model, self._tx, seed=seed, example=example, **update)

    def _rates(self, state: State, batch: Batch) -> policies.Fp8Rates:
        size = self.run.batch_size // self.run.microbatches
        microbatch = jax.tree.map(lambda array: array[:size], batch)
        return policies.fp8_rates(losses.loss, *self.objects(state), microbatch)

    def _first_state(self, seed: jax.Array, weights: dict[str, Any] | None) -> State:
        if weights is None:
            model = models.build(self.run.model, nnx.Rngs(jax.random.key(seed)))
        else:
            graphdef, shapes = self._fresh
            given = jax.tree.map_with_path(lambda path, _: weights[paths.name_of(path)], shapes)
            model = nnx.merge(graphdef, given)
        return _by_name(_variables(*self._prepare(model, seed)))

    def _step(self, state: State, batch: Batch, measure: jax.Array) -> tuple[State, Any, Any]:
        """The next state, the loss, and the `Descent`: zeros unless `measure` is set.

        Without `log_edq` the program has no measurement in it, and the `Descent` is None.
        """
        model, optimizer = self.objects(state)
        key = jax.random.fold_in(jax.random.key(state["optimizer/seed"]), state["step"])
        policy, inputs = self.run.policy, (batch, key if self.run.model.has_dropout else None)
        figures = None
        if self.run.gradient_release and self.run.log_edq:
            loss, figures = policy.release(losses.loss, measure=measure)(model, optimizer, *inputs)
        elif self.run.gradient_release:
            loss = policy.release(losses.loss)(model, optimizer, *inputs)
        else:
            loss, grads = policy.value_and_grad(
                losses.loss, microbatches=self.run.microbatches, weight_fn=losses.weight
            )(model, optimizer, *inputs)
            if self.run.log_edq:
                figures = if_asked(measure, lambda: policies.descent(model, optimizer, grads))
            optimizer.update(model, grads)
        return _by_name(_variables(model, optimizer)), loss, figures

    def _loss_sum(self, state: State, batch: Batch) -> tuple[jax.Array, jax.Array]:
        model, _ = self.objects(state)
        weight = losses.weight(batch)
        return self.run.policy.transform(losses.loss)(model, batch) * weight, weight


def _variables(model: nnx.Module, optimizer: policies.Optimizer) -> dict[str, Any]:
    return {"model": nnx.state(model), "optimizer": optimizer.opt_state, "step": optimizer.step}


def _by_name(tree: Any) -> dict[str, Any]:
    return {paths.name_of(path): leaf for path, leaf in jax.tree.leaves_with_path(tree)}
