"""One step of any Optax optimizer, in float32, on state that is stored narrow.

Every array is widened, updated and narrowed again inside one elementwise pass, so no float32 copy
of a weight or a moment reaches memory. Block scales need one more pass, which only reads.
"""

import functools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from policies import paths
from policies.errors import PolicyError
from policies.gradients import Gradients
from policies.optimizers import collage, packing, weights
from policies.optimizers.state import PolicyState
from policies.paths import PyTree
from policies.rounding import widen
from policies.scaled_array import unscale
from policies.storage import blocks, is_stored
from policies.storage.block import is_block
from policies.storage.noise import random_bits

_NOT_FINITE = np.uint8(255)  # no scale is this large


class Step(NamedTuple):
    """One step's outcome.

    Attributes:
      intended: the float32 update before any rounding.
      stored: the new weights with all their words, so that reading them needs no new moment.
    """

    params: PyTree
    state: PolicyState
    intended: PyTree
    stored: PyTree


def take(
    inner: optax.GradientTransformationExtraArgs,
    grads: PyTree,
    state: PolicyState,
    boxed_params: PyTree,
    extra: dict[str, Any],
    *,
    allowed: Any = True,
    guard: bool = True,
    layer: Any = 0,
) -> Step:
    """The step, which is skipped unless it is `allowed` and, with `guard`, its gradient is finite.

    If the tensors are one layer of a stack, `layer` gives them that layer's random bits.
    """
    params, given = paths.unbox(boxed_params), Gradients.checked(grads, state.policy)
    joined = weights.join(params, state)
    grads = jax.tree.map(as_float32, unscale(paths.unbox(given.tree)))
    by_name = paths.by_name(grads)
    if by_name.keys() != paths.by_name(params).keys():
        raise PolicyError(
            "the gradients and the parameters are different trees; "
            "differentiate the variables that the optimizer trains"
        )
    propose = functools.partial(_propose, inner, paths.unbox(extra), grads, joined)
    stored, values, intended = propose(state.inner)
    scales, finite = _survey(stored, values, by_name)
    finite = jnp.asarray(allowed) & (finite if guard else True)
    if scales and guard:
        # Worked out again, from moments that XLA can't tell are the same. It would otherwise store
        # in float32 what the two passes share.
        moments, scales = jax.lax.optimization_barrier((state.inner, scales))
        stored, values, intended = propose(moments)

    def write(path: Sequence[Any], before: Any, value: jax.Array) -> Any:
        if not is_stored(before):
            return jnp.where(finite, value, before).astype(before.dtype)
        name, value = paths.name_of(path), value.astype(jnp.float32)
        if not before.format.is_random:
            return before.write(value, jnp.uint32(0), ~finite)
        owner = paths.owner(path, by_name) or ""
        role, decays = name.removesuffix(owner), path[0].idx == 1  # the second tree has the moments
        noise = random_bits(
            state.seed, state.count, owner, value.shape, role=role, part=layer, decays=decays
        )
        if name not in scales:
            return before.write(value, noise, ~finite)
        format = before.format
        return format.narrow(format.rewrite_at(scales[name], before.words, value, noise, ~finite))

    written = jax.tree.map_with_path(write, stored, values, is_leaf=is_stored)
    stored, new_inner = packing.pack(*written)
    words = jax.tree.map(lambda x: x.held() if is_stored(x) else x, stored, is_leaf=is_stored)
    state = state.replace(
        weights=jax.tree.map(
            lambda x: x.rest() if is_stored(x) else None, stored, is_leaf=is_stored
        ),
        inner=new_inner,
        count=state.count + finite,
        skipped=state.skipped + ~finite,
        skipped_in_a_row=jnp.where(finite, 0, state.skipped_in_a_row + 1),
        loss_scale=None if state.loss_scale is None else state.loss_scale.after(finite),
        history=None if state.history is None else state.history.after(given.maxima, finite),
    )
    new_params = jax.tree.unflatten(jax.tree.structure(boxed_params), jax.tree.leaves(words))
    return Step(new_params, state, intended, written[0])


def in_fusing_order(params: PyTree, state: PolicyState) -> tuple[PyTree, PolicyState]:
    """The same values, behind a barrier.

    TPU compilers fuse a weight's two words only if they meet the high one first. The barrier sees
    to that, in whichever order the caller returns them.
    """
    hosts = state.inner if packing.hosts(state.inner) else None
    params, rest, hosts = jax.lax.optimization_barrier((params, state.weights, hosts))
    return params, state.replace(weights=rest, inner=state.inner if hosts is None else hosts)


def is_finite(grads: PyTree) -> jax.Array:
    """By the sum that clipping by the global norm takes too, so that one read serves both."""
    return jnp.isfinite(optax.tree.norm(grads, squared=True))


def as_float32(leaf: Any) -> jax.Array:
    """Optax takes its dtypes from its inputs. Integer state rides along as zeros."""
    if paths.is_float(leaf):
        return widen(leaf)
    return leaf if is_inexact(leaf) else jnp.zeros(np.shape(leaf), jnp.float32)


def is_inexact(leaf: Any) -> bool:
    return bool(jnp.issubdtype(leaf.dtype, jnp.inexact))


def _propose(
    inner: optax.GradientTransformationExtraArgs,
    extra: dict[str, Any],
    grads: PyTree,
    joined: PyTree,
    moments: PyTree,
) -> tuple[PyTree, PyTree, PyTree]:
    """The stored `(weights, moments)`, their new values in float32, and the intended update."""
    stored = packing.unpack(joined, moments)
    old = jax.tree.map(as_float32, weights.read(stored))
    own_pairs = collage.low_words(moments)
    seen = paths.map_weights(lambda n, w: w.astype(jnp.bfloat16) if n in own_pairs else w, old)
    state = packing.as_moments(weights.read(moments), moments)
    run = functools.partial(inner.update, grads, state, seen, **extra)
    updates, state = run()
    intended = run(collage_intended=True)[0] if own_pairs else updates
    new = jax.tree.map_with_path(_moved, stored, old, updates, is_leaf=is_stored)
    return (stored, moments), (new, packing.as_ratios(state, moments)), intended


def _moved(path: Sequence[Any], before: Any, weight: jax.Array, update: jax.Array) -> jax.Array:
    if is_stored(before) or (is_inexact(before) and not paths.is_collection(paths.name_of(path))):
        return weight + update
    return before


def _survey(
    stored: PyTree, values: PyTree, grads: Mapping[str, jax.Array]
) -> tuple[dict[str, jax.Array], jax.Array]:
    """The new block scales by path, and whether the gradient is finite.

    One reduction for each parameter gives both, so that its gradient is read once for them.
    """
    demands: dict[str, dict[str, jax.Array]] = {}

    def note(path: Sequence[Any], before: Any, value: jax.Array) -> None:
        owner = paths.owner(path, grads) if is_block(before) else None
        if owner is not None and value.shape == grads[owner].shape:
            demand = before.format.demands(before.words, value.astype(jnp.float32))
            demand = jnp.where(jnp.isfinite(jnp.square(grads[owner])), demand, _NOT_FINITE)
            demands.setdefault(owner, {})[paths.name_of(path)] = demand

    jax.tree.map_with_path(note, stored, values, is_leaf=is_stored)
    others = [grad for name, grad in grads.items() if name not in demands]
    finite = is_finite(others)
    scales: dict[str, jax.Array] = {}
    for by_path in demands.values():
        maxima = blocks.maxima(list(by_path.values()))
        scales.update(zip(by_path, maxima, strict=True))
        finite &= jnp.all(maxima[0] != _NOT_FINITE)
    return scales, finite
