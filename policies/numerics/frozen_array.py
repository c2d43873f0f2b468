"""A weight that isn't trained, as int8 or NF4 codes with a scale for each block."""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from flax import struct

from policies.errors import PolicyError
from policies.numerics import nf4
from policies.numerics.placement import resharding
from policies.numerics.quantizer import Quantizer
from policies.numerics.scaled_array import acts_as_array, is_scaled

BLOCK = 64


@acts_as_array
class FrozenArray(struct.PyTreeNode):
    """A quantized weight. In arithmetic, and as `param[...]`, it acts as its float32 value.

    Both arrays have the weight's axes, so they are sharded and scanned over as it would be.

    Attributes:
      data: int8 codes; or uint8 with two NF4 codes, from the first and the second half of a block.
      scale: one bfloat16 for each block.
      format: "int8" or "nf4".
      axis: the axis that blocks run along, counted from the last.
      length: the weight's length along that axis, without the last block's padding.
    """

    data: Any
    scale: Any
    format: str = struct.field(pytree_node=False)
    axis: int = struct.field(pytree_node=False)
    length: int = struct.field(pytree_node=False)

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the weight."""
        shape = list(self.data.shape)
        shape[self.axis] = self.length
        return tuple(shape)

    @property
    def ndim(self) -> int:
        """The number of axes of the weight."""
        return len(self.shape)

    @property
    def size(self) -> int:
        """The number of elements of the weight."""
        return math.prod(self.shape)

    @property
    def dtype(self) -> Any:
        """The dtype of its value, which is float32."""
        return jnp.dtype("float32")

    def __jax_array__(self) -> jax.Array:
        axis, shape = self.axis % self.data.ndim, self.scale.shape

        def value(data: jax.Array, scale: jax.Array) -> jax.Array:
            # New axes for the halves of a block, and for the elements of a half.
            codes = data.reshape(*shape[: axis + 1], 1, -1, *shape[axis + 1 :])
            if self.format == nf4.NAME:
                shifts = jnp.uint8([0, 4]).reshape(2, *[1] * (len(shape) - axis))
                codes = nf4.decode(codes >> shifts & 15)
            scale = jnp.expand_dims(scale, (axis + 1, axis + 2)).astype(jnp.float32)
            padded = (codes * scale).reshape(*shape[:axis], -1, *shape[axis + 1 :])
            return jax.lax.slice_in_dim(padded, 0, self.length, axis=axis)

        block = BLOCK // 2 if self.format == nf4.NAME else BLOCK  # in bytes
        return _blockwise(value, self.data, axis, block)(self.data, self.scale)

    def __setitem__(self, index: Any, value: Any) -> None:
        raise PolicyError("a frozen weight can't be assigned in place; use policies.set_weights")


def quantize(weight: jax.Array, format: str) -> FrozenArray:
    """A matrix, or a stack of them, in `format`."""
    axis = _block_axis(weight.shape)
    length = weight.shape[axis]
    quantizer = Quantizer(format, min(BLOCK, length + length % 2), scale="bfloat16")

    def arrays(weight: jax.Array) -> tuple[jax.Array, jax.Array]:
        data, scale = quantizer.quantize(weight, [axis % weight.ndim])
        if format == nf4.NAME:
            halves = data.reshape(*scale.shape, 2, -1)
            data = (halves[..., 0, :] | halves[..., 1, :] << 4).reshape(*scale.shape[:-1], -1)
        return jnp.moveaxis(data, -1, axis), jnp.moveaxis(scale, -1, axis)

    data, scale = _blockwise(arrays, weight, axis, BLOCK)(weight)
    return FrozenArray(data, scale, format, axis, length)


def transpose(weight: FrozenArray, order: Sequence[int]) -> FrozenArray:
    axis = list(order).index(weight.axis % len(order)) - len(order)
    return jax.tree.map(lambda array: array.transpose(order), weight).replace(axis=axis)


def is_frozen(node: object) -> bool:
    return isinstance(node, FrozenArray)


def is_encoded(node: object) -> bool:
    """Whether `node` is one tensor that is held as several arrays."""
    return is_scaled(node) or is_frozen(node)


def _block_axis(shape: tuple[int, ...]) -> int:
    """The axis with the fewest bytes of padding and scales. It is never a stack's first.

    Of equals, the last comes last, since a TPU spreads a scale over any other without moving data.
    """
    axes = [*range(-2, -max(len(shape), 3), -1), -1]

    def cost(axis: int) -> float:
        block = min(BLOCK, shape[axis])
        return -(-shape[axis] // block) * (block + 4) / shape[axis]

    return min(axes, key=cost)


def _blockwise(fn: Any, like: jax.Array, axis: int, block: int) -> Any:
    """`fn`, for a mesh of Explicit axes: its results are sharded as `like` is, if that fits."""
    sharding = jax.typeof(like).sharding
    spec = list(sharding.spec)
    if spec[axis] and sharding.shard_shape(like.shape)[axis] % block:
        spec[axis] = None  # a block would lie on two devices
    return resharding(fn, sharding, spec)
