"""`policy.release`: updates each layer as its gradient is made, and never holds them all."""

import functools
from collections.abc import Callable, Container, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx

from policies.diagnostics import descent
from policies.errors import PolicyError
from policies.optimizers import step
from policies.optimizers.groups import Groups
from policies.optimizers.kernels import xla
from policies.optimizers.nnx_optimizer import Optimizer
from policies.optimizers.state import PolicyState, params_of, state_of
from policies.optimizers.wrapper import Wrapped
from policies.tracing import paths
from policies.tracing.paths import PyTree
from policies.training import layerwise
from policies.training.gradients import Differentiation, Gradients, unless_poisoned

if TYPE_CHECKING:
    from policies.policy import Policy

# Optax's states that mean the same for a layer as for a stack, and whose scalars only count steps.
_SEPARABLE = frozenset(
    "EmptyState MaskedNode MaskedState PartitionState ScaleByScheduleState WeightDecaySchedule "
    "InjectHyperparamsState InjectStatefulHyperparamsState WrappedScheduleState TraceState "
    "ScaleByAdamState ScaleByAmsgradState ScaleByBeliefState ScaleByLionState ScaleByRmsState "
    "ScaleByRmsWithCountState ScaleByRssState MuonState CollageAdamWState".split()
)


class _Progress(NamedTuple):
    params: PyTree
    state: PolicyState
    finite: jax.Array  # whether every gradient so far was
    sums: dict[str, jax.Array]  # of a `Descent`, for each weight


def release(policy: "Policy", loss_fn: Callable[..., Any], has_aux: bool, measure: Any) -> Any:
    check_policy(policy)

    @functools.wraps(loss_fn)
    def train(model: Any, optimizer: Any, /, *args: Any, **kwargs: Any) -> Any:
        if not (isinstance(model, nnx.Module) and isinstance(optimizer, Optimizer)):
            raise PolicyError("gradient release takes the model and optimizer from policy.prepare")
        params, state = params_of(model, optimizer), state_of(optimizer, policy)
        _check_optimizer(state.inner)
        call = Differentiation(loss_fn, has_aux, model, optimizer, args, kwargs, None)

        def backward(params: PyTree) -> Any:
            passes = call.passes(params, call.call.state, call.batch)
            return passes.grads, passes._replace(grads=None)

        names = list(paths.by_name(params))
        stacks = descent.stacks(model, names)
        sums = {} if measure is None else descent.zero_sums(model, params)
        update = functools.partial(_update, optimizer.tx, measure, stacks)
        progress, others, passes = layerwise.stream(
            backward,
            params,
            _Progress(params, state, jnp.bool_(True), sums),
            update,
            accepts={g.name for g in Groups.of(params, state) if g.has_layers}.__contains__,
            weights_in=lambda progress: paths.by_name(progress.params),
        )
        if len(others) == len(names):
            raise PolicyError(
                "gradient release found no layers to release: it needs a scan over stacked "
                "parameters, in formats without a scale for the whole tensor"
            )
        progress = update(progress, None, others)
        optimizer.write(model, progress.params, progress.state.counted(progress.finite))
        call.call.commit(unless_poisoned(passes.changes, call.call.state))
        result = (passes.loss, passes.aux) if has_aux else passes.loss
        return result if measure is None else (result, descent.collect(model, progress.sums))

    return train


def check_policy(policy: "Policy") -> None:
    if Gradients.needed_by(policy):
        raise PolicyError(
            f"gradient release can't run under {policy.name}: loss scaling, propagated scales and "
            "delayed scaling all need the whole backward pass before the update"
        )


def _check_optimizer(state: PyTree) -> None:
    def visit(node: Any) -> bool:
        if hasattr(node, "_fields") and type(node).__name__ not in _SEPARABLE:
            raise PolicyError(
                f"gradient release can't update {type(node).__name__} one layer at a time; "
                "use an optimizer such as AdamW, Lion, SGD or Muon"
            )
        return False

    jax.tree.leaves(state, is_leaf=visit)


def _update(
    tx: Wrapped,
    measure: Any,
    stacks: Container[str],
    progress: _Progress,
    layer: jax.Array | None,
    grads: Mapping[str, jax.Array],
) -> _Progress:
    """Updates one `layer` of the parameters in `grads`, or with None the whole of them."""
    params, state, allowed, sums = progress

    def measured() -> dict[str, jax.Array]:
        proposal = step.propose(tx.inner, grads, state, params, {}, layer=layer, intended=True)
        found = {p.name: descent.sums(p, p.name in stacks, layer) for p in proposal.weights}
        return descent.unless_skipped(found, allowed & xla.is_finite(grads))

    if measure is not None:
        sums = dict(sums)
        for name, new in descent.if_asked(measure, measured).items():
            if name in stacks and layer is not None:
                sums[name] = layerwise.with_layer(sums[name], layer, new)
            else:
                sums[name] += new
    return _Progress(
        *step.take(tx.inner, tx.kernels, grads, state, params, {}, allowed, layer), sums
    )
