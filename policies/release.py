"""`policy.release`: updates each layer as its gradient is made, and never holds them all."""

import functools
from collections.abc import Callable, Container, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx

from policies import layerwise, paths
from policies.diagnostics import descent
from policies.errors import PolicyError
from policies.gradients import Differentiation, Gradients, unless_poisoned
from policies.optimizers import step
from policies.optimizers.nnx_optimizer import Optimizer
from policies.optimizers.state import PolicyState, params_of, state_of
from policies.paths import PyTree
from policies.storage import is_stored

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

        shapes = {name: weight.shape for name, weight in paths.by_name(params).items()}
        sums = {} if measure is None else descent.zero_sums(model, params)
        update = functools.partial(_update, optimizer, measure, descent.stacks(model, list(shapes)))
        progress, others, passes = layerwise.stream(
            backward,
            params,
            _Progress(params, state, jnp.bool_(True), sums),
            update,
            accepts=_sliceable(state, shapes).__contains__,
            weights_in=lambda progress: paths.by_name(progress.params),
        )
        if len(others) == len(shapes):
            raise PolicyError(
                "gradient release found no layers to release: it needs a scan over stacked "
                "parameters, in formats without a scale for the whole tensor"
            )
        progress = update(progress, None, others)
        optimizer.write(model, *step.in_fusing_order(progress.params, progress.state))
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


def _sliceable(state: PolicyState, shapes: Mapping[str, tuple[int, ...]]) -> set[str]:
    """The parameters whose state has a part for each index of their leading axis."""
    whole = set()
    for path, node in jax.tree.leaves_with_path((state.weights, state.inner), is_leaf=is_stored):
        name = paths.owner(path, shapes)
        if name is not None and any(x.shape[:1] != shapes[name][:1] for x in jax.tree.leaves(node)):
            whole.add(name)
    return set(shapes) - whole


def _update(
    optimizer: Optimizer,
    measure: Any,
    stacks: Container[str],
    progress: _Progress,
    layer: jax.Array | None,
    grads: Mapping[str, jax.Array],
) -> _Progress:
    """Updates one `layer` of the parameters in `grads`. With None: all of them, and the counts.

    The optimizer always sees its whole tree, in which a single zero stands for each other weight.
    """
    names = paths.by_name(progress.params)

    def by_owner(on_leaf: Callable[..., Any], *trees: PyTree) -> PyTree:
        def visit(path: Any, *nodes: Any) -> Any:
            return jax.tree.map(functools.partial(on_leaf, paths.owner(path, names)), *nodes)

        return jax.tree.map_with_path(visit, *trees, is_leaf=is_stored)

    def cut(name: str | None, leaf: jax.Array) -> jax.Array:
        if name is not None and name not in grads:
            return jnp.zeros((1,) * leaf.ndim, leaf.dtype)
        return leaf if name is None or layer is None else layerwise.layer_of(leaf, layer)

    def paste(name: str | None, leaf: jax.Array, new: jax.Array) -> jax.Array:
        if name in grads:
            return new if layer is None else layerwise.with_layer(leaf, layer, new)
        return new if name is None and layer is None else leaf

    whole = (progress.params, progress.state.weights, progress.state.inner)
    params, rest, inner = by_owner(cut, whole)
    state = progress.state.replace(weights=rest, inner=inner)
    given = by_owner(lambda name, zero: grads.get(name, zero), params)
    part = 0 if layer is None else layer

    take = functools.partial(
        step.take, optimizer.tx.inner, given, state, params, {}, allowed=progress.finite, layer=part
    )

    sums = dict(progress.sums)
    if measure is not None:
        measured = descent.if_asked(
            measure, lambda: descent.sums(take, given, params, state, stacks, grads)
        )
        for name, new in measured.items():
            sums[name] = paste(name, sums[name], new) if name in stacks else sums[name] + new

    new_params, new_state = step.in_fusing_order(*take()[:2])
    params, rest, inner = by_owner(paste, whole, (new_params, new_state.weights, new_state.inner))
    counted = new_state if layer is None else progress.state
    finite = new_state.count > state.count
    return _Progress(params, counted.replace(weights=rest, inner=inner), finite, sums)
