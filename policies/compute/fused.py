"""Lets a model hand its matmuls to a kernel that a policy can't see into."""

import functools
from collections.abc import Collection
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend import source_info_util
from jax.typing import DTypeLike

from policies.compute import modules
from policies.compute.autocast import FOLLOWED
from policies.tracing import Function, PyTree, paths


def fused(kernel: Function, plain: Function, *, dtypes: Collection[str]) -> Function:
    """A function that runs `kernel` where the policy in force allows it, and `plain` elsewhere.

    Both take and give the same arrays: activations, not weights. `kernel` gets them in the compute
    dtype, if that is one of `dtypes`. It is passed over where scales propagate, or where matmuls
    of activations are in fp8, since the policy must see those.

    >>> import jax.numpy as jnp, policies
    >>> product = policies.fused(lambda x: print(x.dtype) or x @ x, lambda x: x @ x,
    ...                          dtypes=["bfloat16"])
    >>> _ = policies.get("bf16").transform(lambda _, x: product(x))({}, jnp.eye(2))
    bfloat16
    """

    @functools.wraps(plain)
    def run(*args: object) -> Any:
        traced = jnp.result_type(*filter(paths.is_float, jax.tree.leaves(args)))
        dtype = _kernel_dtype(traced.name)
        if dtype is None or dtype not in dtypes:
            return plain(*args)
        with jax.named_scope(FOLLOWED):
            return _cast(kernel(*_cast(args, dtype)), traced)

    return run


def _kernel_dtype(without_policy: str) -> str | None:
    if (policy := modules.tracing.value) is None:
        return without_policy
    settings = policy.at(paths.scope_of(str(source_info_util.current_name_stack())))
    if policy.propagates or (settings.fp8 is not None and settings.fp8.attention):
        return None
    return str(settings.compute_dtype)


def _cast(tree: PyTree, dtype: DTypeLike) -> Any:
    return jax.tree.map(lambda x: x.astype(dtype) if paths.is_float(x) else x, tree)
