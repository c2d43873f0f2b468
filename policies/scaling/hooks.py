"""Scale rules for whole functions, where the rules for their parts would guess worse."""

import functools
from typing import Any

import jax

from policies.scaling.hints import get_scale, rescale, set_scale
from policies.tracing import Function, PyTree, paths


def custom_scale(fn: Function, rule: Function, *, rescale_gradient: str | None = None) -> Function:
    """Gives a function its own scale rule. Its value and its gradient don't change.

    Args:
      fn: the function.
      rule: takes the scale of each floating-point array among the positional arguments of `fn`, and
        returns the scale of its results.
      rescale_gradient: a norm, as for `rescale`, to rescale those arguments' gradients by.

    Returns:
      A function with the signature of `fn`.

    Examples:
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
    """Makes an activation function keep its input's scale.

    Args:
      fn: a function `x * g(x)` with a bounded gate `g`, such as GELU or SiLU.

    Returns:
      `fn`, with that scale rule.

    Examples:
      >>> import jax, jax.numpy as jnp
      >>> from policies.scaling import activation, as_scaled, scalify
      >>> float(scalify(activation(jax.nn.silu))(as_scaled(jnp.full(2, 8.0))).scale)
      8.0
    """
    return custom_scale(fn, lambda scale, *_: scale)


def normalization(fn: Function) -> Function:
    """Makes a normalization's result have scale 1, and rescales its input's gradient by L2 norm.

    Args:
      fn: a normalization, such as LayerNorm. It sees the true value, so its epsilon keeps its
        meaning.

    Returns:
      `fn`, with that scale rule.

    Examples:
      >>> import jax.numpy as jnp
      >>> from policies.scaling import as_scaled, normalization, scalify
      >>> rms_norm = normalization(lambda x: x / jnp.sqrt(jnp.mean(x**2)))
      >>> float(scalify(rms_norm)(as_scaled(jnp.full(2, 8.0))).scale)
      1.0
    """
    return custom_scale(fn, lambda *_: 1.0, rescale_gradient="l2")


def _is_tensor(leaf: object) -> bool:
    return paths.is_array(leaf) and paths.is_float(leaf)
