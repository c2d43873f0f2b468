"""`ServedWeight`: what `policy.served_weights` gives for each weight that it rounds."""

from typing import Self

import jax
from flax import struct

from policies.compute.serving.primitive import Unrounded
from policies.numerics import Quantized


class ServedWeight(struct.PyTreeNode):
    """A weight as its served format holds it. Its arrays are computed when you ask for them.

    Attributes:
      format: the name of the format, such as "q4_0".
      merged: the paths of the adapter's parameters that were added to the weight. A served model
        must leave those out.
    """

    _weight: Unrounded
    format: str = struct.field(pytree_node=False)
    merged: tuple[str, ...] = struct.field(pytree_node=False)

    @classmethod
    def from_unrounded(cls, weight: Unrounded) -> Self:
        adapter = weight.rounding.adapter
        return cls(weight, weight.rounding.format.name, adapter.factors if adapter else ())

    def value(self) -> jax.Array:
        """The served value in float32, with the weight's own shape."""
        return self._weight.rounded("float32")

    def quantized(self) -> Quantized:
        """Its codes as `data`, `[*stacks, outputs, inputs]`, and each block's `scale`."""
        return _quantized(self._weight.unnamed())


_quantized = jax.jit(Unrounded.quantized)
