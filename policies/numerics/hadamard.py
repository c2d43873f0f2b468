"""The block Hadamard rotation, which spreads an outlier over its neighbours before quantizing.

If both operands of a matmul are rotated along the axis that it sums over, its result is unchanged.
The rotation is a primitive, so that reports, rematerialisation and policies don't take it for one
of the model's own matmuls. It runs only inside a custom derivative, so it needs none of its own.
"""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import Primitive
from jax.interpreters import batching, mlir

from policies.numerics.quantized import in_whole_blocks

# Without random signs, a block's mean would all land in its first element, as a new outlier.
_SIGN_BITS = 0x243F6A8885A308D3  # the first 64 bits of the fraction of π


def rotated(x: jax.Array, axis: int, block: int, side: int) -> jax.Array:
    """`x`, with each `block` elements along `axis` multiplied by a Hadamard matrix.

    An axis that isn't whole blocks takes the largest power of two that divides it. `side` is 0 or 1
    for a matmul's left or right operand.
    """
    size = block_for(x.shape[axis], block)
    return x if size == 1 else _rotate.bind(x, axis=axis % x.ndim, size=size, side=side)


def block_for(length: Any, block: int) -> int:
    """The size of the blocks that an axis of `length` is rotated in."""
    return 1 if jax.export.is_symbolic_dim(length) else math.gcd(length, block)


def matrix(size: int, side: int) -> np.ndarray[Any, Any]:
    """What a row vector is multiplied by. The two sides share the factor 1 / `size`.

    Each side's share is a power of two, so every dtype holds the matrix exactly.
    """
    order = size.bit_length() - 1
    plain = (-1.0) ** np.bitwise_count(np.arange(size)[:, None] & np.arange(size))
    signs = np.array([1 - 2 * (_SIGN_BITS >> place & 1) for place in range(size)])
    return np.asarray(signs[:, None] * plain / 2 ** ((order + side) // 2), np.float32)


def _compute(is_cpu: bool, x: jax.Array, *, axis: int, size: int, side: int) -> Any:
    dtype = jnp.float32 if is_cpu else x.dtype  # A CPU multiplies float32 quickest.
    factors = jnp.asarray(matrix(size, side), dtype)
    precision = lax.Precision.HIGHEST if dtype == jnp.float32 else None

    def rotate(x: jax.Array) -> jax.Array:
        # The other axes aren't merged, so that each keeps its sharding.
        leading = (*x.shape[:axis], x.shape[axis] // size)
        blocks, shared = x.reshape(*leading, size, *x.shape[axis + 1 :]), tuple(range(axis + 1))
        if axis == x.ndim - 1:
            result = jnp.matmul(blocks.astype(dtype), factors, precision=precision)
        else:  # With a batch axis for the blocks, the result needs no transpose.
            copies = jnp.broadcast_to(factors, (*leading, size, size))
            numbers = (((axis + 1,), (axis + 1,)), (shared, shared))
            result = lax.dot_general(copies, blocks.astype(dtype), numbers, precision)
        return result.reshape(x.shape).astype(x.dtype)

    return in_whole_blocks(rotate, x, axis, size)(x)


def _batched(arrays: Any, places: Any, *, axis: int, **params: Any) -> tuple[jax.Array, int]:
    return _rotate.bind(*arrays, axis=axis + (places[0] <= axis), **params), places[0]


_rotate = Primitive("hadamard")
_rotate.def_impl(jax.jit(_rotate.bind, static_argnames=("axis", "size", "side")))
_rotate.def_abstract_eval(lambda x, **_: x)
batching.primitive_batchers[_rotate] = _batched
for _platform in (None, "cpu"):
    _rule = mlir.lower_fun(functools.partial(_compute, _platform == "cpu"), multiple_results=False)
    mlir.register_lowering(_rotate, _rule, _platform)
