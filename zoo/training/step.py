"""A run's compiled programs: its first state, its step and its evaluation."""

import copy
import dataclasses
import functools
from collections.abc import Callable, Iterable
from typing import Any

import jax
import numpy as np
from flax import nnx
from jax.sharding import Mesh

import policies
from policies.diagnostics.descent import if_asked
from policies.numerics import widen
from zoo import models
from zoo.checkpoints.state import State, StateSpec, flattened
from zoo.config import Run
from zoo.data import Batch
from zoo.models import placement
from zoo.models.weights import by_name, into_model
from zoo.runtime import meshes


class Trainer(StateSpec):
    """A run's jitted functions: `start`, `step`, `evaluate` and `fp8_rates`."""

    def __init__(self, run: Run, mesh: Mesh, kernel: str = "auto") -> None:
        super().__init__(run, mesh, kernel)
        everywhere, by_example = meshes.replicated(mesh), meshes.batch_sharding(mesh)
        placed = {name: shape.sharding for name, shape in self.shapes.items()}
        changing = {name: x for name, x in placed.items() if name not in self.frozen_arrays}
        self._start = jax.jit(
            self._first_state, out_shardings=changing, donate_argnums=2, static_argnums=3
        )
        self.step = jax.jit(
            self._on_mesh(self._step),
            in_shardings=(placed, by_example, everywhere),
            out_shardings=(placed, everywhere, everywhere),
            donate_argnums=0,
        )
        self.fp8_rates = jax.jit(self._on_mesh(self._rates), in_shardings=(placed, by_example))
        self._eval = jax.jit(self._on_mesh(self._sums), in_shardings=(placed, by_example))

    def with_start(self, **keys: Any) -> "Trainer":
        """A copy that shares the compiled programs. `keys`, such as `seed`, set its start."""
        other = copy.copy(self)
        other.run = dataclasses.replace(self.run, **keys)
        return other

    def start(self, seed: int, weights: dict[str, Any] | None = None) -> State:
        """The state before the first step, from `weights` by name or from fresh ones.

        Trained weights are float32. Frozen ones are as `frozen` has them, and aren't copied.
        A trained weight in bfloat16 is donated, and is dithered here if the run asks for that.
        """
        if weights is None and self.frozen:
            placed = jax.tree.map(lambda array: array.sharding, self.frozen)
            frozen = jax.jit(self._fresh_frozen, out_shardings=placed)(np.uint32(seed))
        else:
            frozen = {name: (weights or {})[name] for name in self.frozen}
        trained = {name: w for name, w in (weights or {}).items() if name not in frozen}
        narrow = {name: w for name, w in trained.items() if w.dtype == "bfloat16"}
        others = weights and {name: w for name, w in weights.items() if name not in narrow}
        dithered = tuple(filter(self.run.dithers, narrow))
        return self._start(np.uint32(seed), others, narrow, dithered) | by_name({"model": frozen})

    def evaluate(self, state: State, batches: Iterable[Batch]) -> float:
        """The mean loss over all targets of `batches`."""
        return self.measure(state, batches)[0]

    def measure(self, state: State, batches: Iterable[Batch]) -> tuple[float, dict[str, float]]:
        """The mean loss over all targets of `batches`, and the task's other means, by name."""
        sums = jax.device_get([self._eval(state, batch) for batch in batches])
        loss, weight, others = jax.tree.map(lambda *xs: float(np.sum(xs, dtype=np.float64)), *sums)
        return loss / max(weight, 1), {name: x / max(weight, 1) for name, x in others.items()}

    def with_steps(self, steps: int) -> "Trainer":
        """The trainer of a run that ends at `steps`. Another end needs another schedule."""
        if steps == self.run.steps:
            return self
        return Trainer(dataclasses.replace(self.run, steps=steps), self.mesh, self.kernel)

    def _on_mesh(self, fn: Callable[..., Any]) -> Callable[..., Any]:
        """Wraps `fn`, so that the model is traced with this mesh as its current placement."""
        # Delayed scaling keeps a history for each matmul, so their number can't vary with the mesh.
        delayed = self.run.policy.delayed_recipes

        @functools.wraps(fn)
        def placed(*args: Any) -> Any:
            with placement.current(placement.Placement(self.mesh, may_loop=not delayed)):
                return fn(*args)

        return placed

    def _rates(self, state: State, batch: Batch) -> policies.Fp8Rates:
        size = self.run.batch_size // self.run.microbatches
        microbatch = jax.tree.map(lambda array: array[:size], batch)
        return policies.fp8_rates(self.run.task.loss, *self.objects(state), microbatch)

    def _first_state(
        self, seed: jax.Array, weights: State | None, narrow: State, dithered: tuple[str, ...]
    ) -> State:
        if weights is None:
            model = models.build(self.run.model, nnx.Rngs(jax.random.key(seed)))
        else:
            wide = {name: widen(weight) for name, weight in narrow.items()}
            wide |= policies.dither({name: wide[name] for name in dithered}, seed)
            model = into_model(self.run.model, weights | wide)
        state = flattened(*self._prepare(self._adapted(model, seed), seed))
        return {name: array for name, array in state.items() if name not in self.frozen_arrays}

    def _fresh_frozen(self, seed: jax.Array) -> dict[str, Any]:
        model = self._adapted(models.build(self.run.model, nnx.Rngs(jax.random.key(seed))), seed)
        fresh = by_name(nnx.state(model, nnx.Not(self.run.trained)))
        return dict(self.run.policy.freeze(fresh))

    def _step(self, state: State, batch: Batch, measure: jax.Array) -> tuple[State, Any, Any]:
        """The next state, the loss, and the `Descent`: zeros unless `measure` is set.

        Without `log_edq` the program has no measurement in it, and the `Descent` is None.
        """
        model, optimizer = self.objects(state)
        key = jax.random.fold_in(jax.random.key(state["optimizer/seed"]), state["step"])
        policy, inputs = self.run.policy, (batch, key if self.run.model.has_dropout else None)
        task, figures = self.run.task, None
        if self.run.gradient_release and self.run.log_edq:
            loss, figures = policy.release(task.loss, measure=measure)(model, optimizer, *inputs)
        elif self.run.gradient_release:
            loss = policy.release(task.loss)(model, optimizer, *inputs)
        else:
            loss, grads = policy.value_and_grad(
                task.loss, microbatches=self.run.microbatches, weight_fn=task.weight
            )(model, optimizer, *inputs)
            if self.run.log_edq:
                figures = if_asked(measure, lambda: policies.descent(model, optimizer, grads))
            if self.run.log_edq and optimizer.tx.offload.optimizer:
                # The update writes in place only if it must wait until the state has been read.
                figures, grads = jax.lax.optimization_barrier((figures, grads))
            optimizer.update(model, grads)
        return flattened(model, optimizer), loss, figures

    def _sums(self, state: State, batch: Batch) -> tuple[jax.Array, jax.Array, Any]:
        model, _ = self.objects(state)
        weight = self.run.task.weight(batch)
        loss, others = self.run.policy.transform(self.run.task.evaluation)(model, batch)
        return loss * weight, weight, others
