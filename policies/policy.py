"""The declarative object: how each tensor is stored and multiplied."""

import dataclasses
import json
import warnings
from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeVar

import optax
from flax import nnx

from policies import storage
from policies.compute import modules
from policies.compute.transform import transform
from policies.errors import PolicyError, unknown
from policies.optimizers import history, weights, wrapper
from policies.optimizers.kernels import Kernels
from policies.optimizers.nnx_optimizer import Optimizer
from policies.optimizers.state import PolicyState
from policies.spec.fields import (
    DTYPES,
    Formats,
    Fp8,
    Override,
    dtype_name,
    formats_of,
    from_fields,
    normalise_fields,
)
from policies.tracing import paths
from policies.tracing.paths import PyTree
from policies.training import gradients, release

Model = TypeVar("Model", bound=nnx.Module)

SCALINGS = ("none", "loss", "propagate")
GRADIENT_DTYPES = (*DTYPES, "float8_e5m2")


@dataclasses.dataclass(frozen=True, kw_only=True)
class Policy:
    """How weights and optimizer state are stored, and how the model computes.

    Attributes:
      param_dtype: the dtype of the weights that the model holds.
      compute_dtype: the dtype of activations, and of the operands of every matmul.
      fp8: a recipe that puts matmuls in fp8, or None.
      optimizer: a variant's name, or `Formats` with a format for each tensor.
      scaling: how float16 is kept in range. `"loss"` is dynamic loss scaling, and
        `"propagate"` is Scalify, which `Fp8(scaling="propagate")` turns on too.
      gradient_dtype: of the gradients' data when scales propagate; by default `param_dtype`.
      accumulation_dtype: of the sum of microbatches' gradients. bfloat16 is rounded stochastically.
      strict: refuses a matmul that escapes, and a primitive that has no scale rule.
      overrides: `Override`s, or a mapping from each pattern to its fields.

    >>> from policies import Policy
    >>> Policy(param_dtype="bfloat16", compute_dtype="bfloat16", optimizer="plus").name
    'collage_plus'
    """

    param_dtype: str = "float32"
    compute_dtype: str = "float32"
    fp8: Fp8 | None = None
    optimizer: str | Formats = "plain"
    scaling: str = "none"
    gradient_dtype: str | None = None
    accumulation_dtype: str = "float32"
    strict: bool = False
    overrides: tuple[Override, ...] = ()

    def __post_init__(self) -> None:
        normalise_fields(self)
        object.__setattr__(self, "overrides", _as_overrides(self.overrides))
        formats_of(self.optimizer, self.param_dtype)
        if self.scaling not in SCALINGS:
            raise PolicyError(unknown("scaling", self.scaling, SCALINGS))
        if not isinstance(self.strict, bool):
            raise PolicyError(f"strict={self.strict!r} must be True or False")
        name = dtype_name("accumulation_dtype", self.accumulation_dtype, ("float32", "bfloat16"))
        object.__setattr__(self, "accumulation_dtype", name)
        self._check_scaling()
        for override in self.overrides:
            self._with([override])

    def _check_scaling(self) -> None:
        if self.gradient_dtype is not None:
            name = dtype_name("gradient_dtype", self.gradient_dtype, GRADIENT_DTYPES)
            object.__setattr__(self, "gradient_dtype", name)
        if self.scaling == "loss" and self.propagates:
            raise PolicyError("scaling='loss' and propagated scales exclude each other; choose one")
        if self.propagates:
            return
        if self.gradient_dtype is not None:
            raise PolicyError(f"gradient_dtype={self.gradient_dtype!r} needs scaling='propagate'")
        if storage.get(self.formats.weights).dtypes.scale:
            raise PolicyError(f"weights in {self.formats.weights!r} need scaling='propagate'")

    @property
    def recipes(self) -> list[Fp8]:
        """The fp8 recipes of the policy and of its overrides."""
        return [r for r in (self.fp8, *(o.fp8 for o in self.overrides)) if isinstance(r, Fp8)]

    @property
    def propagates(self) -> bool:
        """Whether the model runs under `scalify`."""
        return self.scaling == "propagate" or any(r.scaling == "propagate" for r in self.recipes)

    @property
    def name(self) -> str:
        """The name of the preset that equals this policy, or else its fields as JSON."""
        from policies.presets import PRESETS  # noqa: PLC0415 (the presets are Policy objects)

        return next((name for name, p in PRESETS.items() if p == self), self.to_json())

    @property
    def formats(self) -> Formats:
        """The storage formats that `optimizer` stands for."""
        return formats_of(self.optimizer, self.param_dtype)

    def replace(self, **changes: Any) -> "Policy":
        """A copy with other values for some fields."""
        return from_fields(Policy, {**vars(self), **changes})

    def at(self, *names: str) -> "Policy":
        """The settings in force for something known by any of these paths."""
        if not self.overrides:
            return self
        return self._with(
            o for o in self.overrides if any(paths.matches(o.pattern, name) for name in names)
        )

    def check_patterns(self, names: Iterable[str], *, storage_only: bool = False) -> None:
        """Refuses an override that matches none of `names`."""
        names = set(names) - {""}
        for override in self.overrides:
            if storage_only and not override.affects_storage:
                continue
            if not any(paths.matches(override.pattern, name) for name in names):
                parts = sorted({part for name in names for part in name.split("/")})
                shown = ", ".join(parts[:40]) + (", ..." if len(parts) > 40 else "")
                raise PolicyError(
                    f"the override {override.pattern!r} matches nothing; paths are made of {shown}"
                )

    def to_dict(self) -> dict[str, Any]:
        return json.loads(self.to_json())

    def to_json(self) -> str:
        return json.dumps(dataclasses.asdict(self))

    @classmethod
    def from_dict(cls, fields: Mapping[str, Any]) -> "Policy":
        return from_fields(cls, fields)

    @classmethod
    def from_json(cls, text: str) -> "Policy":
        try:
            return cls.from_dict(json.loads(text))
        except json.JSONDecodeError as error:
            raise PolicyError(f"a policy's JSON can't be read: {error}") from None

    def prepare(
        self,
        model: Model,
        tx: optax.GradientTransformation,
        *,
        wrt: nnx.filterlib.Filter = nnx.Param,
        seed: int = 0,
        example: Any = None,
        kernel: str = "auto",
        shardings: PyTree = None,
    ) -> tuple[Model, Optimizer]:
        """A copy of an NNX `model` under this policy, and an `nnx.Optimizer` for it.

        Args:
          model: left as it is. What rounding takes from float32 weights goes to the low words.
          tx: any Optax optimizer.
          wrt: the variables to train. Others keep their dtype and their bits.
          seed: for stochastic rounding.
          example: the model's argument, or a tuple of them, to size delayed scaling's histories.
          kernel: what runs the update: see `wrap`.
          shardings: see `wrap`.
        """
        prepared, before = modules.copy_under(self, model), modules.policy_of(model)
        rounded = any(w.dtype != "float32" for w in paths.by_name(nnx.state(model, wrt)).values())
        if before is not None and rounded and storage.get(before.formats.weights).dtypes.low:
            warnings.warn(
                f"this model is under {before.name} already, and its low words aren't in it; "
                "to keep them, first call "
                "nnx.update(model, policies.full_precision(model, optimizer))",
                stacklevel=2,
            )
        capacity = history.capacity(self, model, example)
        wrapped = wrapper.wrap(self, tx, seed, capacity, Kernels(kernel, shardings))
        optimizer = Optimizer(prepared, wrapped, wrt=wrt)
        nnx.update(prepared, self.cast(nnx.state(prepared, wrt)))
        return prepared, optimizer

    def apply(self, model: Model) -> Model:
        """A copy of an NNX `model` under this policy, for inference."""
        prepared = modules.copy_under(self, model)
        nnx.update(prepared, self.cast(nnx.state(prepared, nnx.Param)))
        return prepared

    def cast(self, params: PyTree) -> PyTree:
        """`params` with its weights rounded to the dtype that the model holds them in."""
        return weights.cast(self, params)

    def wrap(
        self,
        tx: optax.GradientTransformation,
        *,
        seed: int = 0,
        kernel: str = "auto",
        shardings: PyTree = None,
    ) -> wrapper.Wrapped:
        """`tx` with its state in this policy's formats. `tx` itself sees only float32.

        Args:
          tx: any Optax optimizer.
          seed: for stochastic rounding.
          kernel: "pallas" updates block formats in one pass, and is interpreted on a CPU. "xla"
            uses ordinary operations. "auto" takes Pallas on a chip where it agrees with those.
          shardings: a `NamedSharding` for each parameter, which Pallas needs on a mesh. Only for
            an `init` that can't see them, as under `jit`.
        """
        return wrapper.wrap(self, tx, seed, history.capacity(self), Kernels(kernel, shardings))

    def transform(self, fn: Callable[..., Any]) -> Callable[..., Any]:
        """`fn(params_or_model, ...)` with every matmul and activation following this policy."""
        return transform(self, fn)

    def value_and_grad(
        self,
        loss_fn: Callable[..., Any],
        *,
        has_aux: bool = False,
        microbatches: int = 1,
        weight_fn: Callable[..., Any] | None = None,
    ) -> Callable[..., Any]:
        """Turns `loss_fn(model, *batch)` into `f(model, optimizer, *batch) -> (loss, grads)`.

        For pytrees that is `f(params, state, *batch)`. Hand `grads` to `update` as they are.

        Args:
          loss_fn: gives a mean loss, or `(loss, aux)` with `has_aux`.
          has_aux: makes the result `((loss, aux), grads)`. Microbatches' `aux` are stacked.
          microbatches: cuts the batch's leading axis into this many parts and sums their
            gradients in `accumulation_dtype`. Keyword arguments and scalars go to every part whole.
          weight_fn: `weight_fn(*microbatch)` is how much a part counts, such as its number of
            tokens. By default all count the same.
        """
        return gradients.value_and_grad(self, loss_fn, has_aux, microbatches, weight_fn)

    def release(
        self, loss_fn: Callable[..., Any], *, has_aux: bool = False, measure: Any = None
    ) -> Callable[..., Any]:
        """Turns `loss_fn(model, *batch)` into a whole step, `f(model, optimizer, *batch) -> loss`.

        Each scanned layer of an NNX model is updated as its gradient is made, and the other
        parameters last. The optimizer sees one such group at a time, and so does its clipping.

        Args:
          loss_fn: gives a mean loss, or `(loss, aux)` with `has_aux`.
          has_aux: makes the result `(loss, aux)`.
          measure: a boolean, which may be traced. It makes the result `(result, descent)`, where
            the `Descent` is zeros unless `measure` is true.
        """
        return release.release(self, loss_fn, has_aux, measure)

    def update(
        self, tx: wrapper.Wrapped, grads: PyTree, state: PolicyState, params: PyTree, **extra: Any
    ) -> tuple[PyTree, PolicyState]:
        """One optimizer step: the new `(params, state)`. A non-finite gradient skips it."""
        wrapper.check_wrapped(tx, self)
        return tx.apply(grads, state, params, **extra)

    def _with(self, overrides: Iterable[Override]) -> "Policy":
        fields = {**vars(self), "overrides": ()}
        if self.propagates:
            fields["scaling"] = "propagate"
        for override in overrides:
            if override.param_dtype not in (None, fields["param_dtype"]):
                fields["optimizer"] = "plain"
            fields.update(override.changes())
        return Policy(**fields)


def _as_overrides(overrides: Any) -> tuple[Override, ...]:
    if isinstance(overrides, Mapping):
        overrides = [
            {"pattern": pattern, **fields} if isinstance(fields, Mapping) else fields
            for pattern, fields in overrides.items()
        ]
    if not isinstance(overrides, list | tuple):
        raise PolicyError(f"overrides must be a list or a mapping, not {overrides!r}")
    return tuple(from_fields(Override, override) for override in overrides)
