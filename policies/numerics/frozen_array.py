"""A weight that isn't trained, as narrow codes with a scale for each block."""

from typing import Any

import jax
import jax.numpy as jnp
from flax import struct

from policies.numerics import nf4
from policies.numerics.quantized import Quantized, in_whole_blocks
from policies.numerics.quantizer import Quantizer
from policies.numerics.scaled_array import ActsAsArray

BLOCK = 64
PUBLISHED = "published"


class FrozenArray(Quantized, ActsAsArray):
    """A quantized weight. In arithmetic, and as `param[...]`, it acts as its float32 value.

    All its arrays have the weight's axes, so they are sharded and scanned over as it would be.

    Attributes:
      data: the codes; or uint8 with two of 4 bits, from the first and the second half of a block.
      scale: one for each block. Under NVFP4 these are quantized in their turn.
      format: the name of the codes' dtype, or "nf4".
      axis: the axis that blocks run along, counted from the last.
      length: the weight's length along that axis, without the last block's padding.
      is_packed: whether a byte holds two codes. Under "nf4" it always does.
      scheme: the policy's name for how it was quantized, if that isn't `format`. Or "published",
        for a weight that came quantized, and that `freeze` therefore leaves as it is.
    """

    scheme: str = struct.field(pytree_node=False, default="")

    def __post_init__(self) -> None:
        if self.format == nf4.NAME:
            object.__setattr__(self, "is_packed", True)

    @property
    def dtype(self) -> Any:
        """The dtype of its value, which is float32."""
        return jnp.dtype("float32")

    def __jax_array__(self) -> jax.Array:
        return self.dequantize()


def quantize(weight: jax.Array, format: str) -> FrozenArray:
    """A matrix, or a stack of them, in `format`."""
    axis = _block_axis(weight.shape)
    length = weight.shape[axis]
    quantizer = Quantizer(format, min(BLOCK, length + length % 2), scale="bfloat16")

    def encode(weight: jax.Array) -> Quantized:
        quantized = quantizer.quantize(weight, [axis % weight.ndim])
        if format == nf4.NAME:
            quantized = quantized.packed()
        # The quantizer has moved the blocks' axis last, and this moves it back.
        order = list(range(weight.ndim - 1))
        order.insert(axis % weight.ndim, weight.ndim - 1)
        return quantized.transposed(order)

    return FrozenArray(**vars(in_whole_blocks(encode, weight, axis, BLOCK)(weight)))


def is_frozen(node: object) -> bool:
    return isinstance(node, FrozenArray)


def is_published(node: object) -> bool:
    """Whether `node` is a frozen weight that keeps its format under every policy."""
    return isinstance(node, FrozenArray) and node.scheme == PUBLISHED


def is_encoded(node: object) -> bool:
    """Whether `node` is one tensor that is held as several arrays."""
    return isinstance(node, ActsAsArray)


def _block_axis(shape: tuple[int, ...]) -> int:
    """The axis with the fewest bytes of padding and scales. It is never a stack's first.

    In a tie the last axis loses, since a TPU spreads a scale along any other axis without moving
    data.
    """
    axes = [*range(-2, -max(len(shape), 3), -1), -1]

    def cost(axis: int) -> float:
        block = min(BLOCK, shape[axis])
        return -(-shape[axis] // block) * (block + 4) / shape[axis]

    return min(axes, key=cost)
