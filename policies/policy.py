"""The declarative object: how each tensor is stored and multiplied."""

import dataclasses
import functools
import warnings
from typing import TypeVar

import optax
from flax import nnx
from jax.typing import ArrayLike

from policies import storage
from policies.compute import modules
from policies.compute.transform import transform
from policies.diagnostics.descent import LayerMeter
from policies.optimizers import history, weights, wrapper
from policies.optimizers.kernels import Kernels
from policies.optimizers.nnx_optimizer import Optimizer
from policies.optimizers.state import PolicyState
from policies.spec import Spec
from policies.tracing import Function, PyTree, paths
from policies.training import gradients, release

Model = TypeVar("Model", bound=nnx.Module)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Policy(Spec):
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

    def prepare(
        self,
        model: Model,
        tx: optax.GradientTransformation,
        *,
        wrt: nnx.filterlib.Filter = nnx.Param,
        seed: int = 0,
        example: PyTree = None,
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
        prepared, before = (
            modules.copy_under(self, model, transform),
            modules.binding_of(model).policy,
        )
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
        prepared = modules.copy_under(self, model, transform)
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

    def transform(self, fn: Function) -> Function:
        """`fn(params_or_model, ...)` with every matmul and activation following this policy."""
        return transform(self, fn)

    def value_and_grad(
        self,
        loss_fn: Function,
        *,
        has_aux: bool = False,
        microbatches: int = 1,
        weight_fn: Function | None = None,
    ) -> Function:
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
        self, loss_fn: Function, *, has_aux: bool = False, measure: ArrayLike | None = None
    ) -> Function:
        """Turns `loss_fn(model, *batch)` into a whole step, `f(model, optimizer, *batch) -> loss`.

        Each scanned layer of an NNX model is updated as its gradient is made, and the other
        parameters last. The optimizer sees one such group at a time, and so does its clipping.

        Args:
          loss_fn: gives a mean loss, or `(loss, aux)` with `has_aux`.
          has_aux: makes the result `(loss, aux)`.
          measure: a boolean, which may be traced. It makes the result `(result, descent)`, where
            the `Descent` is zeros unless `measure` is true.
        """
        meter = None if measure is None else functools.partial(LayerMeter, measure)
        return release.release(self, loss_fn, has_aux, meter)

    def update(
        self,
        tx: wrapper.Wrapped,
        grads: PyTree,
        state: PolicyState,
        params: PyTree,
        **extra: object,
    ) -> tuple[PyTree, PolicyState]:
        """One optimizer step: the new `(params, state)`. A non-finite gradient skips it."""
        wrapper.check_wrapped(tx, self)
        return tx.apply(grads, state, params, **extra)
