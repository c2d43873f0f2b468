"""Dither: lets a forward pass in bfloat16 see updates that are smaller than a rounding cell."""

import zlib
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import lax

from policies.errors import PolicyError
from policies.numerics import is_frozen, unscale, widen
from policies.numerics.noise import random_bits
from policies.tracing import PyTree, paths

_HALF_CELL = 2**15  # in float32 ulps
_INFINITY = 0x7F800000


def dither(weights: PyTree, seed: int | jax.Array = 0) -> PyTree:
    """Moves weights that were published in bfloat16 to random places in their rounding cells.

    A rounding cell is the interval that rounds to one bfloat16. Such weights all sit at the centres
    of their cells, so a model that computes in bfloat16 sees no update until it adds up to half a
    cell. After dither, a move of a tenth of a cell takes a tenth of them to the next bfloat16, and
    the model follows on average from the first step:

        bits(result) = bits(float32(weight)) + k,   k uniform over the integers with |k| < 2¹⁵

    The nearest bfloat16 never changes. Call it once, before `policy.prepare` or `tx.init`.

    Args:
      weights: a pytree or an `nnx.State`. Of Linen's variables only the `params` collection counts
        as weights, and of NNX's only `nnx.Param`s.
      seed: a whole number from 0 to 2³² − 1, which may be traced. An element's offset depends on
        this, its tensor's path and its index, and so is the same on every mesh.

    Returns:
      A tree like `weights`, sharded as it is, with each weight as float32. A tensor is dithered
        only if bfloat16 holds all of it exactly, so a second call changes nothing. Zeros,
        infinities, NaN and leaves that aren't weights keep their values.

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
        if name in others or is_frozen(weight):
            return weight
        # The name goes in as data, so that tensors of one shape share a compiled program.
        return _spread(unscale(weight), seed, np.uint32(zlib.crc32(name.encode())))

    return paths.map_weights(spread, weights)


@jax.jit
def _spread(weight: jax.Array, seed: jax.Array, stream: jax.Array) -> jax.Array:
    # All in integers, which no compiler widens and no chip flushes to zero.
    bits = lax.bitcast_convert_type(widen(weight), jnp.int32)
    magnitude = bits & 0x7FFFFFFF
    is_exact = jnp.all((bits & 0xFFFF == 0) | (magnitude > _INFINITY))
    noise = random_bits(seed ^ stream, jnp.uint32(0), "dither", weight.shape)
    offset = (noise >> 16).astype(jnp.int32) - _HALF_CELL
    # The lowest offset would be a tie, which may round to the neighbour.
    moves = is_exact & (magnitude > 0) & (magnitude < _INFINITY) & (offset > -_HALF_CELL)
    return lax.bitcast_convert_type(bits + offset * moves.astype(jnp.int32), jnp.float32)


def _checked_seed(seed: Any) -> Any:
    is_scalar = paths.is_array(seed) and seed.shape == ()
    if type(seed) is int or (is_scalar and jnp.issubdtype(seed.dtype, jnp.integer)):
        if isinstance(seed, jax.Array):  # it may be traced, so its range can't be checked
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
