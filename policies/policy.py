"""`Policy`, the library's entry point. Its methods delegate to the subpackages."""

import dataclasses
import functools
import warnings

import optax
from flax import nnx
from jax.typing import ArrayLike

from policies import storage
from policies.compute import frozen, modules
from policies.compute.modules import Model
from policies.compute.serving.weights import ServedWeight
from policies.compute.transform import served_weights, transform
from policies.diagnostics.descent import LayerMeter
from policies.optimizers import dithering, history, misuse, weights, wrapper
from policies.optimizers.kernels import Kernels
from policies.optimizers.nnx_optimizer import Optimizer
from policies.optimizers.state import PolicyState
from policies.spec import Spec
from policies.tracing import Function, PyTree, paths, stacks
from policies.training import gradients, release, saved_on_host


@dataclasses.dataclass(frozen=True, kw_only=True)
class Policy(Spec):
    """How weights and optimizer state are stored, and how the model computes.

    `saved_activations="float8"` leaves unrounded what the backward pass is sensitive to, such as
    logits and attention's queries and keys. It is refused with propagated scales, in a function
    that uses a `jax.Ref`, and for a derivative of a gradient.

    Attributes:
      param_dtype: the dtype of the weights that the model holds.
      compute_dtype: the dtype of activations, and of the operands of every matmul.
      fp8: a recipe that puts matmuls in fp8 or int8, or None.
      optimizer: a variant's name, or `Formats` with a storage format for each tensor.
      scaling: how float16 is kept in range. `"loss"` is dynamic loss scaling, and
        `"propagate"` is Scalify, which `Fp8(scaling="propagate")` turns on too.
      gradient_dtype: of the gradients' data when scales propagate; by default `param_dtype`.
      accumulation_dtype: of the sum of microbatches' gradients. bfloat16 is rounded stochastically.
      strict: whether to raise on a matmul that the policy can't reach or can't quantize, and on a
        primitive that has no scale rule.
      overrides: `Override`s, or a mapping from each pattern to its fields.
      frozen: how `prepare` holds the parameters outside `wrt`: in "bfloat16", "int8", "nf4" or a
        format of `serving`, or with None as they are. One that was published quantized stays so.
      saved_activations: "float8" keeps the backward pass's inputs in scaled fp8, and None in the
        compute dtype.
      serving: the format that the model will be served in: "q4_0", "q8_0", "int4", "nvfp4" or
        "fp8". The forward pass sees each matrix, with its adapter added, as that format holds it,
        and then casts it to the compute dtype. The gradient passes straight through.

    Examples:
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
        offload: str = "none",
        dither: bool = True,
    ) -> tuple[Model, Optimizer]:
        """Sets up an NNX model and an Optax optimizer for training under this policy.

        Args:
          model: the model, which is not modified. If the weights' format has low words, they start
            as the rounding error of its float32 weights.
          tx: any Optax optimizer.
          wrt: the variables to train. Other parameters are held as `frozen` says.
          seed: the seed of stochastic rounding and of the dither.
          example: the model's argument, or a tuple of them, to size delayed scaling's histories.
          kernel: what runs the update: see `wrap`.
          shardings: see `wrap`.
          offload: what waits in pinned host memory, and is fetched a layer at a time: the
            "optimizer"'s state, the "activations" that scanned layers save, "both" or "none".
          dither: whether to apply `policies.dither` to the trained weights, if they were published
            in bfloat16 or quantized, and the policy computes in bfloat16.

        Returns:
          A copy of `model` whose weights and calls follow the policy, and its `Optimizer`.

        Examples:
          >>> import optax, policies
          >>> from flax import nnx
          >>> model = nnx.Linear(2, 2, rngs=nnx.Rngs(0))
          >>> model, optimizer = policies.get("bf16").prepare(model, optax.sgd(0.1))
          >>> model.kernel[...].dtype.name
          'bfloat16'
        """
        prepared = modules.copy_under(self, stacks.cut(model, self.patterns), transform, wrt)
        before = modules.binding_of(model).policy
        held = paths.weights(nnx.state(model, wrt)).values()
        rounded = any(weight.dtype != "float32" for weight in held)
        if before is not None and rounded and storage.get(before.formats.weights).dtypes.low:
            warnings.warn(
                f"this model is under {before.name} already, and its low words aren't in it; "
                "to keep them, first call "
                "nnx.update(model, policies.full_precision(model, optimizer))",
                stacklevel=2,
            )
        capacity = history.capacity(self, model, example)
        kernels = Kernels(kernel, shardings)
        wrapped = wrapper.wrap(self, tx, seed, capacity, kernels, offload, dither)
        if dither is True:
            nnx.update(prepared, dithering.widened(self, nnx.state(prepared, wrt), seed))
        frozen.freeze_others(self, prepared, wrt)
        trained = nnx.state(prepared, wrt)
        if dither is True:
            wrapped.unpublished = dithering.unpublished(self, trained)
        optimizer = Optimizer(prepared, wrapped, wrt=wrt)
        nnx.update(prepared, weights.cast(self, trained, wrapped.start(trained, dither)))
        misuse.watch(prepared)
        return prepared, optimizer

    def apply(self, model: Model) -> Model:
        """Sets up an NNX model for inference under this policy.

        Args:
          model: the model, which is not modified.

        Returns:
          A copy of `model` whose weights and calls follow the policy.

        Examples:
          >>> import jax.numpy as jnp, policies
          >>> from flax import nnx
          >>> model = policies.get("bf16").apply(nnx.Linear(2, 2, rngs=nnx.Rngs(0)))
          >>> model(jnp.ones((1, 2))).dtype.name
          'bfloat16'
        """
        prepared = modules.copy_under(self, stacks.cut(model, self.patterns), transform)
        nnx.update(prepared, self.cast(nnx.state(prepared, nnx.Param)))
        misuse.watch(prepared)
        return prepared

    def cast(self, params: PyTree) -> PyTree:
        """Rounds a pytree's weights to the dtype that the model holds them in.

        Call `tx.init` on the float32 weights, before this, so that it keeps their low words.

        Args:
          params: a pytree of parameters. Integers, and Linen's collections other than `params`, are
            left unchanged.

        Returns:
          A tree like `params`. A weight in a scaled format is a `ScaledArray`.

        Examples:
          >>> import jax.numpy as jnp, policies
          >>> policies.get("bf16").cast({"w": jnp.ones(2)})["w"].dtype.name
          'bfloat16'
        """
        return weights.cast(self, params)

    def freeze(self, params: PyTree) -> PyTree:
        """Converts weights that won't be trained to the `frozen` format, as `prepare` does.

        Only matrices are quantized. Vectors, embeddings and the head are held in bfloat16, and
        routers are left as they are. A router that is called `gate` is known by the experts beside
        it, so pass such a layer's weights together. An `nnx.Param` with the metadata
        `quantize=False` counts as a vector.

        Args:
          params: a pytree of parameters, or any part of one: overrides go by its paths.

        Returns:
          A tree like `params`. A quantized weight is a `FrozenArray`.

        Examples:
          >>> import jax.numpy as jnp, policies
          >>> weight = policies.get("collage_qlora").freeze({"w": jnp.ones((64, 8))})["w"]
          >>> weight.shape, weight.data.nbytes + weight.scale.nbytes
          ((64, 8), 272)
        """
        return frozen.freeze(self, params)

    def wrap(
        self,
        tx: optax.GradientTransformation,
        *,
        seed: int = 0,
        kernel: str = "auto",
        shardings: PyTree = None,
        offload: str = "none",
    ) -> wrapper.Wrapped:
        """Wraps an Optax optimizer so that its state is stored in this policy's formats.

        The Pallas kernel takes a parameter in a block format whose optimizer is elementwise. It
        must be a stack of matrices, or a matrix of 256 rows or more, and each device's part must be
        whole tiles of 32 by 128. It isn't used inside `shard_map` or `pmap`, and on a GPU it needs
        JAX 0.11.

        With offload, only stacks of matrices are fetched by layer, so the embedding usually sets
        the peak. Donate the state, or the host holds two copies. If you call `descent` too, put its
        result and the gradients through one `jax.lax.optimization_barrier` before the update, or
        XLA copies the weights and the state.

        Args:
          tx: any Optax optimizer. It sees only float32 weights, gradients and moments.
          seed: the seed of stochastic rounding.
          kernel: "pallas" updates block formats in one pass, and is interpreted on a CPU. "xla"
            uses ordinary operations. "auto" uses Pallas if it matches XLA in a test on the device.
          shardings: a `NamedSharding` for each parameter, which Pallas needs on a mesh. Pass it
            only if `init` can't see the shardings, as under `jit`.
          offload: "optimizer" keeps the state in pinned host memory, and fetches a layer of it at a
            time. For activations, see `value_and_grad`.

        Returns:
          An Optax transformation whose state is a `PolicyState`. Step it with `policy.update`.

        Examples:
          >>> import jax.numpy as jnp, optax, policies
          >>> tx = policies.get("collage_plus").wrap(optax.adam(1e-3))
          >>> tx.init({"w": jnp.ones(2)}).inner[0].nu["w"].format.name
          'bfloat16_pair'
        """
        saved_on_host.refuse_in_wrap(offload)
        kernels = Kernels(kernel, shardings)
        return wrapper.wrap(self, tx, seed, history.capacity(self), kernels, offload)

    def transform(self, fn: Function) -> Function:
        """Makes every matmul and activation in a function follow this policy.

        Variables and attributes that a call sets reach the caller's objects, as under `nnx.jit`,
        and are never narrowed. A parameter that a call sets, as `nnx.WeightNorm` does, must be
        stored in float32 by an override. Microbatches and gradient release refuse such a call.

        Your own casts to a narrow dtype are kept. A cast to float32 leaves no mark on a float32
        trace, so use `in_float32` for that. Results are narrow, so start a loop around the call
        from a narrow carry.

        Args:
          fn: a function `fn(params_or_model, ...)`. The weights are its first argument, if that is
            a plain pytree, and every `nnx.Param` among its arguments.

        Returns:
          A function with the same signature.

        Examples:
          >>> import jax.numpy as jnp, policies
          >>> forward = policies.get("mixed_bf16").transform(lambda params, x: x @ params["w"])
          >>> forward({"w": jnp.eye(2)}, jnp.ones((1, 2))).dtype.name
          'bfloat16'
        """
        return transform(self, fn)

    def served_weights(
        self, fn: Function, /, *args: object, **kwargs: object
    ) -> dict[str, ServedWeight]:
        """Gives the weights that `serving` rounds in a call, exactly as the call sees them.

        It traces the call and doesn't run it. The trace shows which axes each matmul sums over,
        and blocks run along those. Vectors and convolutions are never rounded. Heads, embeddings,
        routers and classifiers are known by their names, and have defaults of their own. A weight
        that is masked or joined to another on its way to the matmul is rounded only if it has two
        axes and is called `kernel`.

        Args:
          fn: an NNX model, or a function that runs a whole model, such as the loss.
          *args: its arguments. A function's first is the model or its parameters.
          **kwargs: its keyword arguments.

        Returns:
          A `ServedWeight` by the path of each weight that is rounded. A frozen weight that is in
            its served format already, and has no adapter, isn't rounded.

        Examples:
          >>> import jax.numpy as jnp, policies
          >>> policy, params = policies.Policy(serving="q4_0"), {"w": jnp.arange(32.0)[:, None]}
          >>> served = policy.served_weights(lambda p, x: x @ p["w"], params, jnp.ones(32))["w"]
          >>> served.format, served.quantized().data.shape, len(set(served.value()[:, 0].tolist()))
          ('q4_0', (1, 32), 9)
        """
        return served_weights(self, fn, args, kwargs)

    def value_and_grad(
        self,
        loss_fn: Function,
        *,
        has_aux: bool = False,
        microbatches: int = 1,
        weight_fn: Function | None = None,
        offload: str = "none",
    ) -> Function:
        """Like `jax.value_and_grad`, with both passes following this policy.

        Args:
          loss_fn: `loss_fn(model, *batch)` returns a mean loss, or `(loss, aux)` with `has_aux`.
          has_aux: makes the result `((loss, aux), grads)`. Microbatches' `aux` are stacked.
          microbatches: splits the batch's leading axis into this many parts and sums their
            gradients in `accumulation_dtype`. Keyword arguments and scalars are not split.
          weight_fn: `weight_fn(*microbatch)` is a part's weight in the mean, such as its number of
            tokens. By default the weights are equal.
          offload: "activations" keeps what scanned layers save in pinned host memory. It is for
            pytrees: an optimizer from `prepare` brings its own setting.

        Returns:
          A function `f(model, optimizer, *batch) -> (loss, grads)`, or for pytrees `f(params,
            state, *batch)`. Pass `grads` to `update` unchanged.

        Examples:
          >>> import jax.numpy as jnp, optax, policies
          >>> policy, params = policies.get("mixed_bf16"), {"w": jnp.array([3.0])}
          >>> state = policy.wrap(optax.sgd(0.1)).init(params)
          >>> loss, grads = policy.value_and_grad(lambda p: jnp.sum(p["w"] ** 2))(params, state)
          >>> float(loss), grads["w"].tolist()
          (9.0, [6.0])
        """
        both_passes = gradients.value_and_grad(self, loss_fn, has_aux, microbatches, weight_fn)
        return saved_on_host.where_asked(both_passes, offload)

    def release(
        self, loss_fn: Function, *, has_aux: bool = False, measure: ArrayLike | None = None
    ) -> Function:
        """Builds a training step with gradient release, which never holds all the gradients.

        Each scanned layer of an NNX model is updated as soon as the backward pass has its gradient,
        and the other parameters last. The optimizer sees one such group at a time, so clipping by
        norm applies to each group separately.

        A non-finite gradient stops the step at its layer, and the layers after it have moved by
        then. A loss scale then falls as usual. Release refuses propagated scales, delayed fp8
        scaling, and optimizers with state across layers, such as Adafactor and `MultiSteps`.

        Args:
          loss_fn: `loss_fn(model, *batch)` returns a mean loss, or `(loss, aux)` with `has_aux`.
          has_aux: makes the result `(loss, aux)`.
          measure: a boolean, which may be traced. It makes the result `(result, descent)`, where
            the `Descent` is zeros unless `measure` is true.

        Returns:
          A function `f(model, optimizer, *batch) -> loss` that updates both in place.

        Examples:
          >>> import jax, jax.numpy as jnp, optax, policies
          >>> from flax import nnx
          >>> class Gains(nnx.Module):
          ...     def __init__(self):
          ...         self.layers = nnx.Param(jnp.ones(3))
          ...     def __call__(self, x):
          ...         return jax.lax.scan(lambda x, w: (x * w, None), x, self.layers[...])[0]
          >>> policy = policies.get("fp32")
          >>> model, optimizer = policy.prepare(Gains(), optax.sgd(0.25))
          >>> loss = policy.release(lambda model, x: model(x))(model, optimizer, jnp.float32(2))
          >>> float(loss), model.layers[...].tolist()
          (2.0, [0.5, 0.5, 0.5])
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
        """Takes one optimizer step on a pytree. A non-finite gradient skips the step.

        It replaces `tx.update` followed by `optax.apply_updates`.

        Args:
          tx: the result of `policy.wrap`.
          grads: the gradients from `policy.value_and_grad`.
          state: the state of `tx`.
          params: the parameters, as `policy.cast` returns them.
          **extra: the optimizer's extra arguments.

        Returns:
          The new `(params, state)`.

        Examples:
          >>> import jax.numpy as jnp, optax, policies
          >>> policy, params = policies.get("fp32"), {"w": jnp.ones(1)}
          >>> tx = policy.wrap(optax.sgd(0.25))
          >>> params, state = policy.update(tx, {"w": jnp.ones(1)}, tx.init(params), params)
          >>> params["w"].tolist()
          [0.75]
        """
        wrapper.check_wrapped(tx, self)
        return tx.apply(grads, state, params, **extra)
