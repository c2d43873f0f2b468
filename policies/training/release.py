"""`policy.release`: updates each layer as its gradient is made, and never holds them all."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
from flax import nnx

from policies.errors import PolicyError
from policies.optimizers import host, offload, step
from policies.optimizers.groups import Groups, has_layers
from policies.optimizers.kernels import xla
from policies.optimizers.nnx_optimizer import Optimizer
from policies.optimizers.parameter import Parameter
from policies.optimizers.state import OptimizerOrState, PolicyState, params_of, state_of
from policies.optimizers.wrapper import Wrapped
from policies.spec import Spec
from policies.tracing import Function, ModelOrParams, PyTree, paths
from policies.training import layerwise, saved_on_host
from policies.training.gradients import Differentiation, refuse_written_params, with_optimizer

# Optax states that can be updated one layer at a time. Their scalars only count steps.
_SEPARABLE = frozenset(
    "EmptyState MaskedNode MaskedState PartitionState ScaleByScheduleState WeightDecaySchedule "
    "InjectHyperparamsState InjectStatefulHyperparamsState WrappedScheduleState TraceState "
    "ScaleByAdamState ScaleByAmsgradState ScaleByBeliefState ScaleByLionState ScaleByRmsState "
    "ScaleByRmsWithCountState ScaleByRssState MuonState CollageAdamWState".split()
)


# A function that returns the weights' proposed updates, and whether they will be taken.
Propose = Callable[[], tuple[list[Parameter], jax.Array]]


class Meter(Protocol):
    """Accumulates statistics of each layer's update, since the caller never sees the gradients."""

    start: PyTree

    def add(self, totals: PyTree, propose: Propose, layer: jax.Array | None) -> PyTree: ...

    def finish(self, totals: PyTree) -> PyTree: ...


class _Progress(NamedTuple):
    params: PyTree
    state: PolicyState
    finite: jax.Array  # whether every gradient so far was finite
    totals: PyTree  # what the meter has summed so far


def release(
    policy: Spec, loss_fn: Function, has_aux: bool, make_meter: Callable[..., Meter] | None
) -> Callable[..., PyTree]:
    check_policy(policy)

    @with_optimizer(loss_fn)
    def train(
        model: ModelOrParams, optimizer: OptimizerOrState, /, *args: object, **kwargs: object
    ) -> Any:
        if not (isinstance(model, nnx.Module) and isinstance(optimizer, Optimizer)):
            raise PolicyError("gradient release takes the model and optimizer from policy.prepare")
        params, state = params_of(model, optimizer), state_of(optimizer, policy)
        _check_optimizer(state.inner)
        call = Differentiation(
            loss_fn, has_aux, model, optimizer, args, kwargs, None, keeps_scale=True
        )

        def backward(params: PyTree) -> Any:
            passes = call.passes(params, call.call.state, call.batch)
            refuse_written_params(passes.edits, "gradient release", "policy.value_and_grad")
            return passes.grads, passes._replace(grads=None)

        meter = make_meter(model, params) if make_meter else None

        def update(progress: _Progress, layer: jax.Array | None, grads: Any) -> _Progress:
            # We take the loss scale out here, since outside the scan it would need whole stacks.
            grads = {name: call.unscaled(name, grad) for name, grad in grads.items()}
            return _update(optimizer.tx, meter, progress, layer, grads)

        offloads = optimizer.tx.offload.activations
        start = offload.with_vectors_fetched(state)
        layered = {g.name for g in Groups.from_state(params, state) if has_layers(g.tensors)}
        progress, others, passes = layerwise.stream(
            saved_on_host.offloading(backward) if offloads else backward,
            params,
            _Progress(params, start, jnp.bool_(True), meter.start if meter else None),
            update,
            accepts=lambda name: name in layered,
            weights_in=lambda progress: paths.by_name(progress.params),
        )
        if len(others) == len(paths.by_name(params)):
            raise PolicyError(
                "gradient release found no layers to release: it needs a scan over stacked "
                "parameters, in formats without a scale for the whole tensor"
            )
        progress = update(progress, None, others)
        state = host.put_back(progress.state, state).counted(progress.finite)
        optimizer.write(model, progress.params, optimizer.tx.placed(state, params))
        call.commit(passes)
        result = (passes.loss, passes.aux) if has_aux else passes.loss
        return (result, meter.finish(progress.totals)) if meter else result

    return train


def check_policy(policy: Spec) -> None:
    if policy.propagates or policy.delayed_recipes:
        raise PolicyError(
            f"gradient release can't run under {policy.name}: propagated scales and "
            "delayed scaling both need the whole backward pass before the update"
        )


def _check_optimizer(state: PyTree) -> None:
    # `is_leaf` is called on every node of the tree, which lets us check each Optax state in it.
    def visit(node: object) -> bool:
        if hasattr(node, "_fields") and type(node).__name__ not in _SEPARABLE:
            raise PolicyError(
                f"gradient release can't update {type(node).__name__} one layer at a time; "
                "use an optimizer such as AdamW, Lion, SGD or Muon"
            )
        return False

    jax.tree.leaves(state, is_leaf=visit)


def _update(
    tx: Wrapped,
    meter: Meter | None,
    progress: _Progress,
    layer: jax.Array | None,
    grads: Mapping[str, jax.Array],
) -> _Progress:
    """Updates one `layer` of the parameters in `grads`, or with None the whole of them."""
    params, state, allowed, totals = progress

    def propose() -> tuple[list[Parameter], jax.Array]:
        proposal = step.propose(tx.inner, grads, state, params, {}, layer=layer, intended=True)
        return proposal.weights, allowed & xla.is_finite(grads)

    if meter:
        totals = meter.add(totals, propose, layer)
        # The meter must read the state before it is overwritten, or XLA would keep a copy. We hold
        # back the gradients and not the state, so that the state can be fetched during the matmuls.
        totals, grads = jax.lax.optimization_barrier((totals, grads))
    new = step.take(tx.inner, tx.kernels, grads, state, params, {}, allowed, layer)
    return _Progress(*new, totals)
