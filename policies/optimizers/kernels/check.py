"""Checks the Pallas kernel against the XLA path, on a small sample on the actual device."""

import functools

import jax
import jax.numpy as jnp
import numpy as np

from policies.numerics.noise import Noise
from policies.optimizers.kernels import pallas, xla
from policies.optimizers.parameter import Parameter
from policies.storage import Stored
from policies.tracing import trials
from policies.tracing.target import Target

_SHAPE = (2, 64, 256)
# The two paths may round a division differently, which moves a few elements to the next code.
_MAX_DIFFERENT, _MAX_ERROR = 0.01, 0.02


def disagreement(like: Parameter, target: Target) -> str | None:
    """How the kernel fails for a parameter like this, or None. Each kind is checked once."""
    formats = tuple(tensor.format for tensor in like.tensors)
    key = (target.device, like.layout, formats, like.grad.dtype, like.rule.signature)
    return trials.fault(key, functools.partial(_compare, like, target._replace(sharding=None)))


def _compare(like: Parameter, target: Target) -> str | None:
    with jax.default_device(target.device):
        sample = jax.jit(functools.partial(_sample, like))()
        by_xla = jax.jit(lambda sample, skip: xla.start(sample, None, target.platform).finish(skip))
        by_pallas = jax.jit(lambda sample, skip: pallas.start(sample, None, target).finish(skip))
        if _different(by_pallas(sample, np.True_), sample.tensors) > 0:
            return "it changed a skipped step's bits"
        expected, found = by_xla(sample, np.False_), by_pallas(sample, np.False_)
        if (share := _different(found, expected)) > _MAX_DIFFERENT:
            return f"{share:.1%} of its words differ from the XLA path's"
        read = jax.jit(lambda tensors: like.layout.read(like.layout.unpack(tensors)))
        for old, ours, theirs in zip(*map(read, (sample.tensors, found, expected)), strict=True):
            moved = np.linalg.norm(np.subtract(theirs, old))
            if not np.linalg.norm(np.subtract(ours, theirs)) <= _MAX_ERROR * moved:
                return "its values differ from the XLA path's"
    return None


def _sample(like: Parameter) -> Parameter:
    """Made-up tensors and scalars for the rule. They need only be the same for both paths."""
    grad, *values = np.random.default_rng(0).normal(size=(1 + len(like.tensors), *_SHAPE))
    values = [
        jnp.asarray(value**2 if role == "second_moment" else value, jnp.float32)
        for value, role in zip(values, like.layout.roles, strict=True)
    ]
    pairs = zip(like.tensors, like.layout.to_store(values), strict=True)
    operands = [jnp.asarray(1.5 + i / 8).astype(x.dtype) for i, x in enumerate(like.rule.operands)]
    return like.replace(
        tensors=like.layout.narrowed([tensor.format.store(value) for tensor, value in pairs]),
        grad=jnp.asarray(grad, like.grad.dtype),
        rule=like.rule.replace(operands=tuple(operands)),
        noise=Noise.for_tensor(jnp.uint32(0), jnp.int32(1), "", _SHAPE),
    )


def _different(ours: list[Stored], theirs: list[Stored]) -> float:
    """The largest share of an array's elements that differ."""
    pairs = zip(*(jax.device_get(jax.tree.leaves(x)) for x in (ours, theirs)), strict=True)
    return max(float(np.mean(a != b)) for a, b in pairs)
