"""Dither: lets a forward pass in bfloat16 see updates that are smaller than a rounding cell."""

import zlib
from collections.abc import Callable, Collection
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.typing import ArrayLike

from policies.errors import PolicyError
from policies.numerics import from_bits, is_frozen, to_bits, unscale, widen
from policies.numerics.noise import random_bits
from policies.spec import Spec, routers
from policies.storage.two_pass import INFINITY
from policies.tracing import PyTree, paths

_HALF_CELL = 2**15  # in float32 ulps

# Takes a weight's name and value, and returns the value that training starts from.
Start = Callable[[str, Any], Any]


def dither(weights: PyTree, seed: int | jax.Array = 0) -> PyTree:
    """Moves weights that were published in bfloat16 to random places in their rounding cells.

    A rounding cell is the interval that rounds to one bfloat16. Such weights all sit at the centres
    of their cells, so a model that computes in bfloat16 sees no update until it adds up to half a
    cell. After dither, a move of a tenth of a cell takes a tenth of them to the next bfloat16, and
    the model follows on average from the first step:

        bits(result) = bits(float32(weight)) + k,   k uniform over the integers with |k| < 2¹⁵

    The nearest bfloat16 never changes. `policy.prepare` and `TrainState.create` dither by
    themselves. With a bare pytree, call this before `tx.init` and `policy.cast`.

    Args:
      weights: a pytree or an `nnx.State`. Of Linen's variables only the `params` collection counts
        as weights, and of NNX's only `nnx.Param`s.
      seed: a whole number from 0 to 2³² − 1, which may be traced. An element's offset depends on
        this, its tensor's path and its index, and so is the same on every mesh.

    Returns:
      A tree like `weights`, sharded as it is, with each weight as float32. A tensor is dithered
        only if bfloat16 holds all of it exactly, so a second call changes nothing. Zeros,
        infinities, NaN, a `scale` of one element, and leaves that aren't weights keep their values.

    Raises:
      PolicyError: if `weights` is an `nnx.Module`, or `seed` is no such number.

    Examples:
      >>> import jax.numpy as jnp, policies
      >>> published = {"gain": jnp.full(10_000, 1.5, jnp.bfloat16)}
      >>> gain = policies.dither(published, seed=0)["gain"]
      >>> bool((gain.astype(jnp.bfloat16) == 1.5).all())
      True
      >>> seen = (gain + 0.001).astype(jnp.bfloat16)  # an eighth of a cell
      >>> round(float(seen.mean(dtype=jnp.float32)), 3)
      1.501
    """
    seed, others = _checked_seed(seed), _other_variables(weights)

    def spread(name: str, weight: Any) -> Any:
        if name in others or is_frozen(weight) or _is_lone_scale(name, weight):
            return weight
        return _spread(unscale(weight), seed, _stream(name), True)

    return paths.map_weights(spread, weights)


def dither_part(name: str, part: jax.Array, seed: int | jax.Array, layer: int = 0) -> jax.Array:
    """Adds the offsets that `dither` has for a whole weight, or for one `layer` of a stack.

    A layer keeps its leading axis. The caller decides whether the weight needs them.
    """
    return _moved(part, _checked_seed(seed), _stream(name), not _is_lone_scale(name, part), layer)


def unchanged(name: str, weight: Any) -> Any:
    """The `Start` that dithers nothing."""
    return weight


def if_published(
    policy: Spec, params: PyTree, seed: int | jax.Array, spared: Collection[str]
) -> Start:
    """The `Start` that dithers a published model wherever `policy` reads it in bfloat16.

    It works on one tensor at a time, so that a caller need not hold a float32 copy of the model.
    The weights named in `spared` are known not to be published, whatever they look like.
    """
    weights = {n: w for n, w in _read_in_bfloat16(policy, params).items() if n not in spared}
    names, is_published = set(weights), bool(weights) and _any_was_rounded([*weights.values()])
    if not isinstance(is_published, jax.core.Tracer) and not is_published:
        return unchanged
    key = _key(seed)

    def start(name: str, weight: Any) -> Any:
        if name not in names or _is_lone_scale(name, weight):
            return weight
        return _spread(unscale(weight), key, _stream(name), is_published)

    return start


def widened(policy: Spec, params: PyTree, seed: int | jax.Array) -> PyTree:
    """Widens and dithers the weights that are held in a file's format with only narrow scales.

    A code times such a scale has few more bits than bfloat16, so the values gather on its grid and
    on its ties. No small update would move the first kind, and any would tip the second.
    """
    routing = routers.find(paths.weights(params))

    def start(name: str, weight: Any) -> Any:
        if not (is_frozen(weight) and weight.scheme):
            return weight
        is_spread = any(scale.dtype == jnp.float32 for scale in jax.tree.leaves(weight.scale))
        if is_spread or not routers.settings(policy, name, routing).reads_bfloat16:
            return weight
        return dither_part(name, weight[...], _key(seed))

    return paths.map_weights(start, params)


def unpublished(policy: Spec, params: PyTree) -> frozenset[str]:
    """The weights that `if_published` would leave alone.

    The caller must remember them, since every weight looks published once it is cast to bfloat16.
    Under a trace this names none, since the answer has no value yet and mustn't outlive the trace.
    """
    weights = _read_in_bfloat16(policy, params)
    is_published = bool(weights) and _any_was_rounded([*weights.values()])
    if isinstance(is_published, jax.core.Tracer):
        return frozenset()
    return frozenset(n for n, w in weights.items() if not (is_published and _fits_bfloat16(w)))


def _is_lone_scale(name: str, weight: Any) -> bool:
    """Whether a weight is one factor for a whole layer. No other offset would cancel its own."""
    return name.rpartition("/")[2] == "scale" and weight.shape[-1:] == (1,)


def _read_in_bfloat16(policy: Spec, params: PyTree) -> dict[str, jax.Array]:
    named = paths.weights(params)
    routing = routers.find(named)
    return {
        name: unscale(weight)
        for name, weight in named.items()
        if weight.size and routers.settings(policy, name, routing).reads_bfloat16
    }


@jax.jit
def _any_was_rounded(weights: list[jax.Array]) -> jax.Array:
    """Whether any of the tensors looks like the result of rounding arbitrary numbers to bfloat16.

    bfloat16 also holds initial values such as ones, an identity or small whole numbers. Unlike
    rounded weights, those have a single magnitude or leave the last bit of bfloat16 unused.
    """

    def was_rounded(weight: jax.Array) -> jax.Array:
        bits = to_bits(widen(weight))
        magnitude = bits & 0x7FFFFFFF
        uses_last_bit = (bits & 0x10000 != 0) & (magnitude < INFINITY)
        is_varied = jnp.any((magnitude > 0) & (magnitude < jnp.max(magnitude)))
        return _fits_bfloat16(weight) & jnp.any(uses_last_bit) & is_varied

    return jnp.any(jnp.stack([was_rounded(weight) for weight in weights]))


@jax.jit
def _fits_bfloat16(weight: jax.Array) -> jax.Array:
    """Whether bfloat16 holds all of a tensor exactly. NaN counts as held."""
    bits = to_bits(widen(weight))
    return jnp.all((bits & 0xFFFF == 0) | (bits & 0x7FFFFFFF > INFINITY))


def _key(seed: int | jax.Array) -> jax.Array:
    return jnp.asarray(seed % 2**32 if isinstance(seed, int) else seed, jnp.uint32)


def _stream(name: str) -> np.uint32:
    """A checksum of the name. As an argument, it lets tensors of one shape share a program."""
    return np.uint32(zlib.crc32(name.encode()))


@jax.jit
def _spread(weight: jax.Array, seed: jax.Array, stream: jax.Array, wanted: ArrayLike) -> jax.Array:
    return _moved(weight, seed, stream, _fits_bfloat16(weight) & wanted, 0)


@jax.jit
def _moved(
    weight: jax.Array, seed: jax.Array, stream: jax.Array, wanted: ArrayLike, layer: ArrayLike
) -> jax.Array:
    # We work in integers, which no compiler widens and no chip flushes to zero.
    bits = to_bits(widen(weight))
    magnitude = bits & 0x7FFF0000
    noise = random_bits(seed ^ stream, jnp.uint32(0), "dither", weight.shape, part=layer)
    offset = (noise >> 16).astype(jnp.int32) - _HALF_CELL
    # The lowest offset would be a tie, which may round to the neighbour.
    moves = (magnitude > 0) & (magnitude < INFINITY) & (offset > -_HALF_CELL) & wanted
    return from_bits(bits + offset * moves.astype(jnp.int32))


def _checked_seed(seed: Any) -> Any:
    is_scalar = paths.is_array(seed) and seed.shape == ()
    if type(seed) is int or (is_scalar and jnp.issubdtype(seed.dtype, jnp.integer)):
        if isinstance(seed, jax.Array):  # It may be traced, so its range can't be checked.
            return seed.astype(jnp.uint32)
        if 0 <= int(seed) < 2**32:
            return np.uint32(seed)
    raise PolicyError(f"seed={seed!r} must be a whole number from 0 to 2**32 - 1")


def _other_variables(weights: PyTree) -> set[str]:
    """The paths of NNX variables that aren't parameters, such as batch statistics."""
    nodes = jax.tree.leaves_with_path(
        weights, is_leaf=lambda node: isinstance(node, nnx.Module | nnx.Variable)
    )
    if any(isinstance(node, nnx.Module) for _, node in nodes):
        raise PolicyError(
            "dither takes a pytree or an nnx.State; for an NNX model use "
            "nnx.update(model, policies.dither(nnx.state(model, nnx.Param)))"
        )
    return {
        paths.name_of(path)
        for path, node in nodes
        if isinstance(node, nnx.Variable) and not isinstance(node, nnx.Param)
    }
