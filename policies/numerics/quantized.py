"""`Quantized`: narrow elements with their scales, for a matmul's operand or a stored weight."""

from collections.abc import Callable, Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
from flax import struct

from policies.numerics import nf4
from policies.numerics.placement import resharding
from policies.numerics.rounding import widen


class Quantized(struct.PyTreeNode):
    """The value `data * scale`.

    Attributes:
      data: the narrow elements. With blocks, they are padded to whole blocks along `axis`.
      scale: with blocks, one for each; otherwise any array that broadcasts to `data`. A format
        that also has a scale for the tensor, such as NVFP4, quantizes its scales in their turn:
        this is then a `Quantized`, whose own `scale` is the tensor's.
      format: the name of the elements' dtype, or "nf4".
      axis: the axis that blocks run along, counted from the last; None without blocks.
      length: the value's length along that axis, without the padding.
      is_packed: whether each byte of `data` holds two 4-bit elements: in its low bits one from the
        first half of a block, and in its high bits one from the second half.
    """

    data: Any
    scale: Any
    format: str = struct.field(pytree_node=False)
    axis: Any = struct.field(pytree_node=False, default=None)
    length: int = struct.field(pytree_node=False, default=0)
    is_packed: bool = struct.field(pytree_node=False, default=False)

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the value."""
        shape = list(self.data.shape)
        if self.axis is not None:
            shape[self.axis] = self.length
        return tuple(shape)

    def dequantize(self) -> jax.Array:
        """The value, as float32."""
        scale = self.scale.dequantize() if isinstance(self.scale, Quantized) else self.scale
        if self.axis is None:
            return self._elements(self.data) * scale.astype(jnp.float32)
        axis = self.axis % self.data.ndim
        before, blocks, after = scale.shape[:axis], scale.shape[axis], scale.shape[axis + 1 :]

        def decode(data: jax.Array, scale: jax.Array) -> jax.Array:
            # The two new axes are for the halves of a packed block, and for their elements.
            data = data.reshape(*before, blocks, 1, -1, *after)
            if self.is_packed:
                data = data >> jnp.uint8([0, 4]).reshape(2, 1, *[1] * len(after)) & 15
            elements = self._elements(data)
            scale = jnp.expand_dims(scale, (axis + 1, axis + 2)).astype(jnp.float32)
            padded = (elements * scale).reshape(*before, -1, *after)
            return jax.lax.slice_in_dim(padded, 0, self.length, axis=axis)

        block = self.data.shape[axis] // blocks
        return in_whole_blocks(decode, self.data, axis, block)(self.data, scale)

    def packed(self) -> Self:
        """The same value, with two elements in each byte. Blocks must lie along the last axis."""
        codes = self.data if self.format == nf4.NAME else _bits_of(self.data)
        halves = codes.reshape(*self.scale.shape, 2, -1)
        data = (halves[..., 0, :] | halves[..., 1, :] << 4).reshape(*codes.shape[:-1], -1)
        return self.replace(data=data, is_packed=True)

    def transposed(self, order: Sequence[int]) -> Self:
        """The value with its axes in another order, still quantized."""
        moved = jax.tree.map(lambda array: array.transpose(order) if array.ndim else array, self)
        if self.axis is None:
            return moved
        return moved.replace(axis=list(order).index(self.axis % len(order)) - len(order))

    def _elements(self, data: jax.Array) -> jax.Array:
        if self.format == nf4.NAME:
            return nf4.decode(data)
        if self.is_packed:
            return data.astype("uint4").view(self.format).astype(jnp.float32)
        return widen(data)


def _bits_of(elements: jax.Array) -> jax.Array:
    """The bits of int4 or fp4 elements, as uint8. Some CPU compilers fail on a bitcast of fp4."""
    if jnp.issubdtype(elements.dtype, jnp.integer):
        return elements.astype("int8").view("uint8") & 15
    # Divided by 64, an fp4 is the e4m3 that has the same sign, exponent and mantissa.
    wide = (elements.astype("float32") / 64).astype("float8_e4m3fn").view("uint8")
    return wide >> 4 & 8 | wide >> 2 & 7


def in_whole_blocks(fn: Callable[..., Any], like: jax.Array, axis: int, block: int) -> Any:
    """`fn`, with its results sharded as `like` is on Explicit axes, unless that splits a block."""
    sharding = jax.typeof(like).sharding
    spec = list(sharding.spec)
    if spec[axis] and sharding.shard_shape(like.shape)[axis] % block:
        spec[axis] = None
    return resharding(fn, sharding, spec)
