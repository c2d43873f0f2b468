"""A weight that isn't trained, as narrow codes with a scale for each block."""

from typing import Any

import jax
import jax.numpy as jnp
from flax import struct

from policies.numerics import nf4, served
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

    @property
    def held_as(self) -> str:
        """Its value of `Policy.frozen`; or `format`, if it was published quantized."""
        return self.format if self.scheme in ("", PUBLISHED) else self.scheme

    def __jax_array__(self) -> jax.Array:
        return self.dequantize()


def quantize(weight: jax.Array, format: str, inputs: int = -2) -> FrozenArray:
    """A matrix, or a stack of them, in `format`. A served one has its blocks along `inputs`."""
    if format in served.FORMATS:
        return _as_served(weight, served.FORMATS[format], inputs)
    axis = _block_axis(weight.shape)
    length = weight.shape[axis]
    quantizer = Quantizer(format, min(BLOCK, length + length % 2), scale="bfloat16")

    def encode(weight: jax.Array) -> Quantized:
        return _stored(quantizer.quantize(weight, [axis % weight.ndim]), axis)

    return FrozenArray(**vars(in_whole_blocks(encode, weight, axis, BLOCK)(weight)))


def _as_served(weight: jax.Array, format: served.ServedFormat, axis: int) -> FrozenArray:
    """A file would refuse inputs that aren't whole blocks. Here any axis may be padded instead."""
    least = min(format.blocks, default=1)
    if weight.shape[axis] % least:
        axis = _block_axis(weight.shape)
    length = weight.shape[axis]

    def encode(weight: jax.Array) -> Quantized:
        rows = jnp.moveaxis(weight, axis, -1)
        rows = jnp.pad(rows, [(0, 0)] * (rows.ndim - 1) + [(0, -length % least)])
        quantized = served.quantize(rows, format.name).replace(length=length)
        # The scale for the tensor is repeated for each output, so that it is sharded as they are.
        quantized = jax.tree.map(
            lambda x: jnp.broadcast_to(x, (*rows.shape[:-1], x.shape[-1])), quantized
        )
        return _stored(quantized, axis)

    shared = length if format.has_tensor_scale else max(format.blocks, default=length)
    held = in_whole_blocks(encode, weight, axis, shared)(weight)
    return FrozenArray(**vars(held), scheme=format.name)


def _stored(quantized: Quantized, axis: int) -> Quantized:
    """Packs codes of 4 bits, and moves the blocks' axis from the last place back to `axis`."""
    data = quantized.data
    if quantized.format == nf4.NAME or jax.dtypes.itemsize_bits(data.dtype) == 4:
        quantized = quantized.packed()
    order = list(range(data.ndim - 1))
    order.insert(axis % data.ndim, data.ndim - 1)
    return quantized.transposed(order)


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
