"""`Value`: an array with the tags that `Autocast` tracks for it."""

from typing import Any

import jax
import jax.numpy as jnp
from flax import struct
from jax.typing import DTypeLike

from policies.numerics import Quantized
from policies.tracing import paths


class Value(struct.PyTreeNode):
    """An array, and the dtype that it has under the policy.

    Attributes:
      array: may still be float32 when `dtype` is narrow, so that a chain such as a norm's
        shift, scale and bias rounds once. Frozen kernels reach a grouped matmul as `Quantized`.
      dtype: the dtype that it is rounded to when it is stored or multiplied.
      weight: the parameter's path, if this is a weight or is made of weights alone.
      logarithmic: whether it comes from a logarithm, which keeps what follows in float32.
    """

    array: Any
    dtype: Any = struct.field(pytree_node=False)
    weight: str | None = struct.field(pytree_node=False, default=None)
    logarithmic: bool = struct.field(pytree_node=False, default=False)

    @classmethod
    def from_array(cls, array: Any, **tags: Any) -> "Value":
        return cls(array, jax.typeof(array).dtype, **tags)

    @property
    def narrow(self) -> bool:
        return paths.is_float(self) and self.dtype.itemsize < 4

    def astype(self, dtype: DTypeLike) -> Any:
        if isinstance(self.array, Quantized):
            return self.array.dequantize().astype(dtype)
        if jax.typeof(self.array).dtype == dtype:
            return self.array
        return jnp.asarray(self.array).astype(dtype)

    def rounded(self) -> Any:
        return self.astype(self.dtype)

    def like(self, other: "Value") -> "Value":
        """This array with the dtypes and tags of `other`."""
        return other.replace(array=self.astype(jax.typeof(other.array).dtype))
