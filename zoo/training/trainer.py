"""`Trainer`: a model and its optimizer on a mesh, under a precision policy."""

import contextlib
import copy
import itertools
import math
import os
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import jax
import numpy as np
import optax
from flax import nnx
from jax.sharding import Mesh

import policies
from policies.extend import host
from zoo import tasks
from zoo.data import DataConfig
from zoo.errors import UserError
from zoo.models import ModelConfig, sharding, weights
from zoo.runtime import chips, interrupts, meshes
from zoo.state import Settings, State, StateSpec, as_policy, flattened
from zoo.tasks import preference
from zoo.training import exporting, float16
from zoo.training.evaluation import Evaluator
from zoo.training.objective import Loss, Metrics, Objective
from zoo.training.scoring import Scorer
from zoo.training.step import Step

Callback = Callable[["Trainer", Metrics], object]


class DivergedError(UserError):
    """Too many steps in a row weren't finite."""


class Trainer:
    """Trains a copy of an NNX model under a precision policy, on any number of devices.

    A batch is any pytree of arrays whose first axis counts examples. In the mean over batches or
    microbatches, each counts as the sum of its `weights`, or without that key as its examples.

    Args:
      model: the model, which is not modified. If it has shapes in place of arrays, as from
        `nnx.eval_shape`, assign `state` before the first step.
      tx: any Optax optimizer.
      policy: a `Policy`, or a preset's name.
      loss: `loss(model, batch, key)` gives a mean loss, or that and a dict of metrics, which are
        means too. `key` is a new PRNG key at each step, and None in evaluation. It may also be a
        `Task`. By default it is the zoo model's own, on `inputs`, `targets` and `weights`.
        With experts, add the `balance_loss` that `Decoder.forward` gives.
      side_models: frozen models, such as a teacher, which the loss gets as keyword arguments.
        They run in NNX's `eval` mode.
      mesh: the sizes of the axes `data`, `fsdp`, `expert` and `tensor`, such as `{"fsdp": 8}`, or
        a `jax.sharding.Mesh` with some of those. By default all devices go to `data`.
      microbatches: how many parts a batch is split into, for gradient accumulation.
      gradient_release: whether each scanned layer is updated as soon as its gradient exists.
      edq: whether the metrics have effective descent quality (EDQ) and lost updates.
      seed: seeds the keys, the dither and stochastic rounding.
      wrt: the variables to train. This and the rest are as in `Policy.prepare`.
      offload: what waits in the host's memory.
      kernel: what runs the update.
      example: the model's argument, to size delayed scaling's histories.
      dither: whether to dither weights that were published in bfloat16.
      auto_float16: whether bfloat16 matmuls run in float16, with a loss scale, on a GPU that has no
        bfloat16. A warning says so.

    Attributes:
      policy: the policy in use. To resume on another card, give this one and `auto_float16=False`.
      steps: how many steps have been taken.

    Examples:
      >>> import numpy as np, optax, zoo
      >>> from flax import nnx
      >>> def loss(model, batch, key):
      ...     return ((model(batch["x"]) - batch["y"]) ** 2).mean()
      >>> trainer = zoo.Trainer(nnx.Linear(2, 1, rngs=nnx.Rngs(0)), optax.sgd(0.1), loss=loss)
      >>> batch = {"x": np.eye(2), "y": np.ones((2, 1))}
      >>> trainer.fit([batch] * 50)["step"], trainer.evaluate([batch])["loss"] < 0.01
      (50, True)
    """

    def __init__(
        self,
        model: nnx.Module,
        tx: optax.GradientTransformation,
        *,
        policy: Any = "collage_plus",
        loss: Loss | None = None,
        side_models: Mapping[str, nnx.Module] | None = None,
        mesh: Mesh | Mapping[str, int] | None = None,
        microbatches: int = 1,
        gradient_release: bool = False,
        edq: bool = False,
        seed: int = 0,
        wrt: nnx.filterlib.Filter = nnx.Param,
        offload: str = "none",
        kernel: str = "auto",
        example: Any = None,
        dither: bool = True,
        auto_float16: bool = True,
    ) -> None:
        if not isinstance(model, nnx.Module):
            raise UserError(f"a Trainer takes an nnx.Module, not {type(model).__name__}")
        if gradient_release and microbatches != 1:
            raise UserError(f"gradient release keeps no sum for microbatches={microbatches}")
        policy, mesh = as_policy(policy), meshes.as_mesh(mesh)
        sharding.check_experts(mesh, model)
        if auto_float16 and isinstance(mesh, Mesh):
            family = getattr(getattr(model, "config", None), "family", "")
            policy, note = float16.choose(policy, chips.capability(mesh.devices.flat[0]), family)
            if note:
                warnings.warn(note, stacklevel=2)
        settings = Settings(policy, wrt, microbatches, gradient_release, offload, kernel, example)
        spec = StateSpec(model, tx, mesh, settings)
        self.policy, self.mesh, self.spec = policy, mesh, spec
        self._edq = edq
        self._minimize(Objective(loss or _own_task(model), model, mesh, side_models))
        self.scorer = Scorer(lambda x: spec.objects(x)[0], policy, mesh)
        self.steps, self._is_stopping, self._starts_as_reference = 0, False, False
        self._state: State = {}
        if not weights.is_abstract(model):
            if offload != "none":
                host.check(spec.weight_shardings.values())
            self._state = self._prepared(model, seed, dither)

    @property
    def state(self) -> State:
        """Every array of the model and the optimizer, by name. Assign a saved one to resume.

        The next step overwrites these arrays; `jax.device_get` gives a copy that lasts.
        """
        if not self._state:
            raise UserError("the trainer's model had no arrays; assign trainer.state first")
        return self._state

    @state.setter
    def state(self, state: State) -> None:
        found, wanted = (
            {name: (x.shape, x.dtype) for name, x in each.items()}
            for each in (state, self.spec.shapes)
        )
        if other := [name for name in wanted | found if found.get(name) != wanted.get(name)]:
            raise UserError(
                f"the state differs in {other[0]}; give one of the same model, optimizer and policy"
            )
        self._state = jax.device_put(dict(state), self.spec.shardings)
        self.steps = int(state["step"])

    @property
    def model(self) -> Any:
        """The model as it is now, under the policy. The next step overwrites its arrays."""
        return self.spec.objects(self.state)[0]

    @property
    def memory(self) -> policies.Memory:
        """The bytes that the weights, the gradients and the optimizer's state take."""
        return self.spec.memory_of(self.spec.shapes)

    def step(self, batch: Any, *, measure: bool = True) -> Metrics:
        """Takes one step. It skips the update if the gradient isn't finite.

        Args:
          batch: the examples.
          measure: whether to compute `grad_norm`, and EDQ if the trainer has `edq`.

        Returns:
          The `step`'s number, the `loss` and its metrics, and with `measure` also `grad_norm` and
            how many steps were `skipped` so far. They are arrays, which may not be ready yet.
        """
        if self._starts_as_reference and not self.steps and "reference" in batch:
            batch = preference.against_itself(batch)
        batch = meshes.placed_batch(self.mesh, batch)
        self.program.compile(batch)  # This may take minutes, so Ctrl-C must be able to end it.
        # The step deletes the old state, and an interrupt before the assignment would lose the new.
        with interrupts.postponed():
            self._state, metrics, figures = self.program(self.state, batch, measure)
            self.steps += 1
        metrics = {"step": self.steps, **metrics}
        if measure:
            # A copy, since the next step overwrites the state.
            metrics.update(
                grad_norm=figures.grad_norm, skipped=self._state["optimizer/skipped"].copy()
            )
            if figures.descent is not None:
                metrics.update(figures.descent.total(), layers=figures.descent.by_layer())
        return metrics

    def fit(
        self,
        batches: Iterable[Any],
        callbacks: Sequence[Callback] = (),
        *,
        steps: int | None = None,
        measure: Callable[[int], bool] = lambda step: True,
        max_skipped: int = 40,
    ) -> Metrics:
        """Takes a step for each batch. After a Ctrl-C, the trainer has its last whole step.

        Args:
          batches: any iterable, which may be endless.
          callbacks: each is called after every step, in order, as `callback(trainer, metrics)`. It
            may add to the metrics, or call `trainer.stop()`. One that is a context manager is
            entered first, and left at the end.
          steps: the most steps to take in this call.
          measure: takes a step's number, and says whether to measure it, as in `step`.
          max_skipped: how many steps in a row may be skipped; 0 for any number.

        Returns:
          The last step's metrics, as numbers.

        Raises:
          DivergedError: once too many steps in a row were skipped.
        """
        self._is_stopping, metrics = False, {}
        with contextlib.ExitStack() as stack:
            for callback in callbacks:
                if isinstance(callback, contextlib.AbstractContextManager):
                    stack.enter_context(callback)
            for batch in itertools.islice(batches, steps):
                metrics = self.step(batch, measure=measure(self.steps + 1))
                for callback in callbacks:
                    callback(self, metrics)
                # The check waits for the devices, so most steps go without it.
                if max_skipped and self.steps % max_skipped == 0:
                    self.check_skipped(metrics, max_skipped)
                if self._is_stopping:
                    break
        if not metrics and steps != 0:
            raise UserError("there are no batches to train on; an iterator may have been used up")
        return as_numbers(metrics)

    def stop(self) -> None:
        """Ends `fit` once every callback has seen the current step."""
        self._is_stopping = True

    def widen_forward(self) -> None:
        """Runs the loss inside `policies.wide_forward` from now on, in evaluation too.

        Call it before the last steps of a run with 4-bit matmuls. The step is compiled again.
        """
        if not self.objective.is_forward_wide:
            objective = copy.copy(self.objective)  # Another trainer may share this one.
            objective.is_forward_wide = True
            self._minimize(objective)

    def evaluate(self, batches: Iterable[Any]) -> dict[str, float]:
        """Measures the model under its policy and in NNX's `eval` mode, and changes nothing.

        Args:
          batches: the examples.

        Returns:
          The mean of the `loss`, and of each of its metrics, over all the batches.
        """
        return self.evaluator(self.state, batches).means

    def with_reference(self, batches: Iterable[Any]) -> list[Any]:
        """Scores pairs for `data.Preference`, so that DPO needs no second model.

        Args:
          batches: a finite number of them. Give the held-out ones too before the first step.

        Returns:
          The batches, each with the model's log-probabilities as its `reference`.
        """
        if self.steps:
            raise UserError("the reference is the untrained model; score before the first step")
        self._starts_as_reference, parts = True, self.spec.settings.microbatches
        return [self.scorer.attached(self.state, batch, parts) for batch in batches]

    def export(
        self,
        folder: str | os.PathLike[str],
        *,
        dtype: str | None = None,
        tokenizer: str = "",
        quantize: Any = None,
        held_out: Iterable[Any] = (),
    ) -> dict[str, float]:
        """Writes a zoo model as `python -m zoo export` does, with a model card.

        A model from `from_pretrained` keeps its tokenizer, chat template, generation settings and
        licence. Under a policy with `serving`, the export has the weights that its steps saw.

        Args:
          folder: a new folder for `transformers` and vLLM, or a new `FILE.gguf` for llama.cpp.
          dtype: that of the weights that aren't rounded. "float32" merges the low words in, and is
            the default for a folder without a format. "bfloat16" rounds so that a small fine-tune
            survives.
          tokenizer: a tokenizer's name or folder, in place of the model's own.
          quantize: a served format, or a `Policy` that has `serving`; by default the trainer's own.
            "none" gives the wide weights.
          held_out: batches to measure the loss on. That takes room for a copy of the weights.

        Returns:
          With `held_out`, the loss `before` and `after` rounding. The card has them too.
        """
        given = self.spec, self.state, self.objective, os.fspath(folder), list(held_out), tokenizer
        return exporting.write(*given, quantize=quantize, dtype=dtype)

    def check_skipped(self, metrics: Metrics, most: int) -> None:
        """Raises a `DivergedError` if the last `most` steps were skipped."""
        if (in_a_row := int(self.state["optimizer/skipped_in_a_row"])) >= most:
            cause = "the gradient" if math.isfinite(metrics["loss"]) else "the loss"
            raise DivergedError(
                f"stopped at step {metrics['step']}: {cause} wasn't finite, and {in_a_row} steps "
                "in a row were skipped; lower optimizer.learning_rate, or choose a wider policy"
            )

    def _minimize(self, objective: Objective) -> None:
        spec, self.objective = self.spec, objective
        self.program = Step(spec, objective, self._edq)
        self.evaluator = Evaluator(lambda x: spec.objects(x)[0], objective, self.policy, self.mesh)

    def _prepared(self, model: nnx.Module, seed: int, dither: bool) -> State:
        graphdef, variables = nnx.split(model)

        def prepare(variables: Any) -> State:
            return flattened(*self.spec.prepare(nnx.merge(graphdef, variables), seed, dither))

        placed = jax.device_put(variables, sharding.variable_shardings(self.mesh, model))
        return dict(jax.jit(prepare, out_shardings=self.spec.shardings)(placed))


def as_numbers(metrics: Metrics) -> Metrics:
    """A step's metrics as Python's numbers. This waits for the step."""
    return {
        name: np.asarray(value).item() if isinstance(value, jax.Array) else value
        for name, value in metrics.items()
    }


def _own_task(model: Any) -> tasks.Task:
    if not isinstance(getattr(model, "config", None), ModelConfig):
        raise UserError("a model from outside the zoo has no loss of its own; give loss=")
    return tasks.task_for(DataConfig(), model.config)
