"""The compiled training step."""

import collections
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from policies.extend import Figures, arranged_for_cpu, measured_release, step_figures
from zoo.models import placement
from zoo.runtime import allocator, compiler, meshes
from zoo.state import State, StateSpec, flattened
from zoo.training.objective import Metrics, Objective

# How many launches may wait for the devices. A few keep them busy. With many, their batches fill
# the memory, and JAX 0.10 can deadlock on several CPU devices.
MOST_QUEUED = 8


class Step:
    """A step as a function of the state, which it donates. Each shape of batch is compiled once."""

    def __init__(self, spec: StateSpec, objective: Objective, edq: bool) -> None:
        self._spec, self._objective, self._edq = spec, objective, edq
        # `plan` gives a mesh with no devices if the chip's compiler isn't installed.
        has_devices = isinstance(spec.mesh, jax.sharding.Mesh)
        self._is_on_cpu = has_devices and spec.mesh.devices.flat[0].platform == "cpu"
        self._compiled: dict[Any, jax.stages.Compiled] = {}
        self._losses: collections.deque[jax.Array] = collections.deque(maxlen=MOST_QUEUED)

    def __call__(self, state: State, batch: Any, measure: bool) -> tuple[State, Metrics, Figures]:
        """The next state, the loss and its metrics, and figures: zeros unless `measure`."""
        if len(self._losses) == MOST_QUEUED:
            self._losses[0].block_until_ready()
        step, side = self.compile(batch), self._objective.side_arrays
        state, metrics, figures = step(state, side, batch, np.bool_(measure))
        self._losses.append(metrics["loss"])
        return state, metrics, figures

    def compile(self, batch: Any) -> jax.stages.Compiled:
        """`batch` may have shapes in place of arrays."""
        arrays, structure = jax.tree.flatten(batch)
        signature = (structure, *((array.shape, array.dtype) for array in arrays))
        if signature not in self._compiled:
            step = self._compiled[signature] = self.trace(batch).lower().compile()
            if self._is_on_cpu and (memory := step.memory_analysis()):
                allocator.keep_scratch(memory.temp_size_in_bytes, jax.local_device_count())
        return self._compiled[signature]

    def trace(self, batch: Any) -> jax.stages.Traced:
        spec, objective = self._spec, self._objective
        everywhere = meshes.replicated(spec.mesh)
        by_example = meshes.batch_shardings(spec.mesh, batch)
        is_narrow = spec.settings.policy.compute_dtype == "bfloat16" or spec.settings.policy.recipes
        arranged = arranged_for_cpu(self._step) if self._is_on_cpu and is_narrow else self._step
        step = jax.jit(
            placement.on_mesh(arranged, spec.mesh),
            in_shardings=(spec.shardings, objective.side_shardings, by_example, everywhere),
            out_shardings=(spec.shardings, everywhere, everywhere),
            donate_argnums=0,
            compiler_options=compiler.options(spec.mesh, spec.settings.offload != "none"),
        )
        return step.trace(spec.shapes, objective.side_shapes, batch, np.False_)

    def _step(
        self, state: State, side: Any, batch: Any, measure: jax.Array
    ) -> tuple[State, Metrics, Figures]:
        settings, objective, edq = self._spec.settings, self._objective, self._edq
        model, optimizer = self._spec.objects(state)
        key = jax.random.fold_in(jax.random.key(state["optimizer/seed"]), state["step"])
        inputs = model, optimizer, batch, key, objective.side_models(side)
        if settings.gradient_release:
            step = measured_release(settings.policy, objective.loss, True, measure, edq)
            (loss, metrics), figures = step(*inputs)
        else:
            (loss, metrics), grads = settings.policy.value_and_grad(
                objective.loss,
                has_aux=True,
                microbatches=settings.microbatches,
                weight_fn=lambda batch, *_: objective.weight(batch),
            )(*inputs)
            figures = step_figures(measure, edq, model, optimizer, grads)
            if edq and optimizer.tx.offload.optimizer:
                # The update writes in place only if it must wait until the state has been read.
                figures, grads = jax.lax.optimization_barrier((figures, grads))
            optimizer.update(model, grads)
        if metrics and settings.microbatches > 1:
            metrics = self._over_microbatches(metrics, batch)
        # The state can't grow, so a variable that the loss added, as `sow` does, is dropped.
        new = flattened(model, optimizer)
        return {name: new[name] for name in state}, {**metrics, "loss": loss}, figures

    def _over_microbatches(self, metrics: Metrics, batch: Any) -> Metrics:
        """The mean of each metric, which has a value for each microbatch."""
        count = self._spec.settings.microbatches

        def in_parts(array: jax.Array) -> jax.Array:
            return array.reshape(count, -1, *array.shape[1:]) if array.ndim else array.repeat(count)

        weights = jax.vmap(self._objective.weight)(jax.tree.map(in_parts, batch))
        shares = weights / jnp.where(weights.any(), weights.sum(), 1)
        # A microbatch with no weight may have a mean of 0/0.
        return {name: jnp.sum(shares * x, where=shares != 0) for name, x in metrics.items()}
