"""Weights in their formats: the high word in the model, the rest in the optimizer's state."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
from flax import nnx

from policies import paths, storage
from policies.errors import PolicyError
from policies.optimizers import collage, packing
from policies.optimizers.state import PolicyState, params_of, state_of
from policies.paths import PyTree
from policies.rounding import widen
from policies.scaled_array import is_scaled, unscale
from policies.storage import Stored, is_stored

if TYPE_CHECKING:
    from policies.policy import Policy


def cast(policy: "Policy", params: PyTree) -> PyTree:
    """The words of `params` that the model holds."""
    if isinstance(params, nnx.Module):
        raise PolicyError("cast takes a pytree of parameters; for an NNX model use policy.apply")
    policy.check_patterns(paths.weight_names(params), storage_only=True)

    def held(name: str, weight: Any) -> Any:
        format = _format(policy, name)
        if format.dtypes.scale:
            return format.store(unscale(weight)).held()
        return jnp.asarray(unscale(weight), format.dtypes.word)

    return paths.map_weights(held, params)


def remainders(policy: "Policy", params: PyTree, hosts: Mapping[str, Stored]) -> PyTree:
    """For each weight the words that the model doesn't hold, and None for what is no weight.

    `hosts` are the first moments that have room for a low word, by path.
    """

    def rest(name: str, weight: jax.Array) -> Stored:
        format = _format(policy, name)
        if name not in hosts or hosts[name].word.shape != weight.shape:
            format = storage.get(packing.ALONE.get(format.name, format.name))
        return format.store(widen(weight)).rest()

    return paths.map_weights(rest, params, lambda _: None)


def _format(policy: "Policy", name: str) -> storage.Format:
    return storage.get(policy.at(name).formats.weights)


def join(params: PyTree, state: PolicyState) -> PyTree:
    """A whole `Stored` for each weight. Other leaves stay as they are."""

    def whole(path: Sequence[Any], word: Any, rest: Stored | None) -> Any:
        if rest is None:
            return word
        found = f"{'scaled ' * is_scaled(word)}{word.dtype}"
        expected = f"{'scaled ' * bool(rest.format.dtypes.scale)}{rest.format.dtypes.word}"
        if found != expected:
            raise PolicyError(
                f"the parameter {paths.name_of(path)!r} is {found}, and {state.policy.name} "
                f"holds it in {expected}; use policy.cast(params), or the model from policy.prepare"
            )
        return rest.joined(word)

    if params is None:
        raise PolicyError("params is missing: a policy's update needs the current parameters")
    found: Any = jax.tree.structure(params, is_leaf=is_scaled)
    try:
        found.flatten_up_to(state.weights)
    except (ValueError, TypeError):
        raise PolicyError(
            f"params isn't the tree that the optimizer's state was made for: {found}"
        ) from None
    return jax.tree.map_with_path(whole, params, state.weights, is_leaf=is_scaled)


def read(joined: PyTree) -> PyTree:
    """`joined` with each `Stored` as float32."""
    return jax.tree.map(lambda x: x.read() if is_stored(x) else x, joined, is_leaf=is_stored)


def merged(joined: PyTree, state: PolicyState) -> PyTree:
    """The weights as float32, with any low words that the optimizer keeps for itself."""
    lows = collage.low_words(state.inner)
    return paths.map_weights(lambda n, w: w + widen(lows[n]) if n in lows else w, read(joined))


def full_precision(model: Any, optimizer: Any) -> PyTree:
    """The weights as float32, low words included.

    Takes `(model, optimizer)` and gives an `nnx.State` of all parameters, frozen ones too;
    or takes `(params, state)` and gives a tree like `params`.
    """
    state = state_of(optimizer)
    stored = packing.unpack(join(params_of(model, optimizer), state), state.inner)
    by_name = paths.by_name(merged(stored, state))
    if isinstance(model, nnx.Module) and isinstance(optimizer, nnx.Optimizer):
        model = nnx.state(model, nnx.Any(nnx.Param, optimizer.wrt))
    # A copy, since a float32 weight would otherwise be lost when the step donates its buffer.
    return paths.map_weights(lambda n, w: jnp.array(unscale(by_name.get(n, w)), jnp.float32), model)


def optax_state(optimizer: Any) -> PyTree:
    """The wrapped optimizer's own state, with its moments as float32."""
    inner = state_of(optimizer).inner
    return packing.as_moments(read(inner), inner)
