"""The XLA path's arithmetic, arranged for a CPU.

XLA's CPU back end runs a separate loop for each output, and casts bfloat16 more slowly than it
shifts bits. So here a value that several outputs need is computed once, and casts are shifts.
"""

import math

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike

from policies.optimizers import parameter
from policies.optimizers.kernels import xla
from policies.optimizers.parameter import Parameter
from policies.storage import Stored, Words
from policies.storage.two_pass import find_scales

_LEAST = 2**16  # elements; a smaller tensor isn't worth compiling a branch for


def gains(whole: Parameter) -> bool:
    """Outside `jit` it doesn't, since the branch would be compiled at every step."""
    return isinstance(whole.grad, jax.core.Tracer) and math.prod(whole.shape) >= _LEAST


def start(whole: Parameter) -> xla.Started:
    def finish(skip: jax.Array) -> list[Stored]:
        # With a select, every loop would need the old arrays, and none could write in place.
        return list(lax.cond(skip, lambda whole: whole.tensors, _update, whole))

    return xla.Started(xla.is_finite(whole.grad), finish)


def _update(whole: Parameter) -> list[Stored]:
    grad, tensors = jax.tree.map(_widened, (whole.grad, whole.tensors))
    whole = whole.replace(grad=grad, tensors=tensors)
    _, values = parameter.propose(whole)
    scales = []
    for index, tensor in enumerate(tensors):
        if any(tensor.format.dtypes[1:]):  # it has a low word or a scale
            values[index] = lax.optimization_barrier(values[index])
        # One at a time: a reduction with several results isn't vectorised.
        scales += find_scales([tensor.format], [tensor.scale], [values[index]])[0]
    new = whole.layout.pack(parameter.write(whole, values, scales, False))
    return [t.format.narrow(Words(*map(_narrowed, t.words, t.format.dtypes))) for t in new]


def _widened(word: jax.Array) -> jax.Array:
    if word.dtype != jnp.bfloat16:
        return word
    bits = lax.bitcast_convert_type(word, jnp.uint16).astype(jnp.uint32)
    return lax.bitcast_convert_type(bits << 16, jnp.float32)


def _narrowed(word: jax.Array | None, dtype: DTypeLike) -> jax.Array | None:
    """To nearest, with ties to even, if it is to be bfloat16."""
    if word is None or word.dtype != jnp.float32 or jnp.dtype(dtype) != jnp.bfloat16:
        return word
    bits = lax.bitcast_convert_type(word, jnp.uint32)
    bits = jnp.where(jnp.isnan(word), 0x7FC0, (bits + (0x7FFF + (bits >> 16 & 1))) >> 16)
    return lax.bitcast_convert_type(bits.astype(jnp.uint16), jnp.bfloat16)
