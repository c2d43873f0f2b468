"""Scale rules for whole functions, where the rules for their parts would guess worse."""

import functools
from typing import Any

import jax

from policies.scaling.hints import get_scale, rescale, set_scale
from policies.tracing import Function, PyTree, paths


def custom_scale(fn: Function, rule: Function, *, rescale_gradient: str | None = None) -> Function:
    """`fn`, whose results get the scale `rule(*scales of its floating-point arguments)`.

    The value and the gradient stay those of `fn`. With `rescale_gradient`, the arguments'
    gradients are rescaled by that norm.

    >>> import jax.numpy as jnp
    >>> from policies.scaling import as_scaled, custom_scale, scalify
    >>> halved = custom_scale(jnp.sin, lambda scale: scale / 2)
    >>> float(scalify(halved)(as_scaled(jnp.full(3, 8.0))).scale)
    4.0
    """

    @functools.wraps(fn)
    def with_rule(*args: PyTree, **kwargs: object) -> Any:
        if rescale_gradient:
            args = tuple(
                rescale(x, None, gradient=rescale_gradient) if _is_tensor(x) else x for x in args
            )
        scale = rule(*(get_scale(x) for x in args if _is_tensor(x)))
        return jax.tree.map(
            lambda y: set_scale(y, scale) if _is_tensor(y) else y, fn(*args, **kwargs)
        )

    return with_rule


def activation(fn: Function) -> Function:
    """For `x * g(x)` with a bounded gate, as GELU and SiLU are: it keeps its input's scale."""
    return custom_scale(fn, lambda scale, *_: scale)


def normalization(fn: Function) -> Function:
    """For a norm: the scale becomes 1, and the input's gradient is rescaled by its L2 norm.

    The norm sees the true value, so its epsilon keeps its meaning.
    """
    return custom_scale(fn, lambda *_: 1.0, rescale_gradient="l2")


def _is_tensor(leaf: object) -> bool:
    return paths.is_array(leaf) and paths.is_float(leaf)
