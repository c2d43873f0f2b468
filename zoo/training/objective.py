"""What is minimized: a task or a plain loss function, with the frozen models that it reads."""

import contextlib
import functools
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax.sharding import Mesh

import policies
from zoo.errors import UserError
from zoo.models import sharding, weights
from zoo.tasks import Task

Metrics = dict[str, Any]
Loss = Task | Callable[..., Any]


class Objective:
    """A loss that always gives its metrics too.

    The side models' arrays are arguments of the compiled programs. As constants they would be
    copied into each program, and as part of the state they would be saved with it.

    Attributes:
      abstract: the side models that have shapes in place of arrays, which is enough to compile.
      lent: their arrays, on the mesh, while those are loaded.
      is_forward_wide: whether the loss runs inside `policies.wide_forward`.
    """

    def __init__(
        self,
        loss: Loss,
        model: Any,
        mesh: Mesh | None = None,
        side_models: Mapping[str, nnx.Module] | None = None,
    ) -> None:
        found = dict(side_models or {})
        if isinstance(loss, Task):
            self._loss, self.weight = loss.loss, loss.weight
            found = {**loss.side_models(model.config), **found}
        else:
            self._loss, self.weight = loss, Task().weight
        self._graphdefs = {name: nnx.graphdef(each) for name, each in found.items()}
        self._side = {name: nnx.state(each) for name, each in found.items()}
        self.side_shardings = {
            name: sharding.variable_shardings(mesh, each) if mesh else None
            for name, each in found.items()
        }
        self.side_shapes = jax.eval_shape(lambda side: side, self._side)
        self.abstract: dict[str, Any] = {k: x for k, x in found.items() if weights.is_abstract(x)}
        self.lent: dict[str, Any] = {}
        self.is_forward_wide = False

    @property
    def side_arrays(self) -> Any:
        return self._placed | self.lent

    @functools.cached_property
    def _placed(self) -> Any:
        """They go to the mesh on first use, since one that is only planned for can hold nothing."""
        own = {name: each for name, each in self._side.items() if name not in self.abstract}
        self._side = jax.device_put(own, {name: self.side_shardings[name] for name in own})
        return self._side

    def side_models(self, arrays: Any) -> dict[str, nnx.Module]:
        found = {name: nnx.merge(self._graphdefs[name], each) for name, each in arrays.items()}
        for model in found.values():
            model.eval()
        return found

    def loss(
        self, model: nnx.Module, batch: Any, key: jax.Array | None, side: Mapping[str, nnx.Module]
    ) -> tuple[jax.Array, Metrics]:
        with policies.wide_forward() if self.is_forward_wide else contextlib.nullcontext():
            result = self._loss(model, batch, key, **side)
        loss, metrics = result if isinstance(result, tuple) and len(result) == 2 else (result, {})
        if not isinstance(metrics, Mapping):
            raise UserError("the loss function must give a loss, or a loss and a dict of metrics")
        for name, value in {**metrics, "loss": loss}.items():
            if isinstance(value, Mapping | tuple | list | None) or jnp.ndim(value):
                raise UserError(f"the loss function's {name!r} must be one number; take its mean")
        return loss, dict(metrics)
