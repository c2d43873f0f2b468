"""Frozen weights that are in their served format already, and keep their own codes and scales."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp

from policies.numerics import FrozenArray, Quantized, is_frozen
from policies.numerics.frozen_array import is_published
from policies.numerics.served import FORMATS, ServedFormat
from policies.spec.served import fused


def kept(formats: Mapping[str, str], weights: Mapping[str, Any]) -> set[str]:
    """The names of the weights that need no rounding, since a file can hold them as they are.

    Args:
      formats: the result of `serving.formats`.
      weights: those that have no adapter, by name. They may be abstract. The blocks of a
        `FrozenArray` among them must run along its inputs.
    """
    found = {name for name in formats if _fits(weights.get(name), FORMATS[formats[name]])}
    # A matrix that is rounded afresh couldn't share the scale of one that is kept.
    for group in fused(name for name in formats if FORMATS[formats[name]].has_tensor_scale):
        if not found.issuperset(group):
            found.difference_update(group)
    return found


@jax.jit
def codes_of(weight: FrozenArray) -> Quantized:
    """A weight that is `kept`, in the form that `quantize` gives."""
    axis = weight.axis % weight.ndim
    rows = weight.transposed([*(a for a in range(weight.ndim) if a != axis), axis])
    scale, data = rows.scale, rows.replace(scale=jnp.ones(rows.scale.shape)).dequantize()
    if isinstance(scale, Quantized):  # It repeats the scale for the tensor for each output.
        scale = Quantized(scale.data, scale.scale[..., :1, :1], scale.format)
    return Quantized(data.astype(rows.format), scale, rows.format, -1, rows.length)


def _fits(weight: Any, format: ServedFormat) -> bool:
    if not is_frozen(weight) or isinstance(weight.scale, Quantized) != format.has_tensor_scale:
        return False
    # `freeze` gives each matrix its own scale for the tensor, and a published model shares them.
    if format.has_tensor_scale and not is_published(weight):
        return False
    scales = jax.tree.leaves(weight.scale)[0]
    block = format.block_for(weight.length)
    is_padded = weight.data.shape[weight.axis] * (1 + weight.is_packed) != weight.length
    return (
        (weight.format, scales.dtype) == (format.codes, format.scales)
        and scales.shape[weight.axis] * block == weight.length
        and not is_padded
    )
