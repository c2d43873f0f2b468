"""Operations that steer `scalify`, and do nothing outside it."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir
from jax.typing import ArrayLike, DTypeLike

from policies.errors import PolicyError
from policies.numerics.exponents import check_norm


def set_scale(x: ArrayLike, scale: ArrayLike) -> jax.Array:
    """The same value, with `scale` (rounded down to a power of two) as its scale."""
    return _set_scale.bind(x, lax.stop_gradient(jnp.asarray(scale, jnp.float32)))


def get_scale(x: ArrayLike) -> jax.Array:
    """The scale of `x`; 1 outside `scalify`."""
    return _get_scale.bind(lax.stop_gradient(x))


def get_data_scale(x: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The data and the scale of `x`; `(x, 1)` outside `scalify`."""
    scale = get_scale(x)
    return (x / scale).astype(x.dtype), scale


def rescale(x: ArrayLike, norm: str | None = "l2", *, gradient: str | None = None) -> jax.Array:
    """The same value, with a scale measured from its data: by "l1", "l2" or "max".

    `norm` is for the value and `gradient` for its gradient. None leaves that pass alone.
    """
    for name in filter(None, (norm, gradient)):
        check_norm(name)
    return _rescale.bind(x, forward=norm, backward=gradient)


def cast(
    x: ArrayLike, dtype: DTypeLike | None = None, *, gradient: DTypeLike | None = None
) -> jax.Array:
    """Rounds the data of `x` to `dtype`, and its gradient's to `gradient`. fp8 saturates."""
    dtypes = [None if d is None else jnp.dtype(d) for d in (dtype, gradient)]
    if wrong := [d for d in dtypes if d is not None and not jnp.issubdtype(d, jnp.floating)]:
        raise PolicyError(f"scaled data must have a floating dtype, not {wrong[0].name}")
    return _cast.bind(x, forward=dtypes[0], backward=dtypes[1])


def _identity(name: str) -> Primitive:
    primitive = Primitive(name)
    primitive.def_impl(lambda x, *_, **__: jnp.asarray(x))
    primitive.def_abstract_eval(lambda x, *_, **__: x)
    mlir.register_lowering(primitive, lambda ctx, x, *_, **__: [x])
    return primitive


def _on_each_pass(name: str) -> Primitive:
    """An identity with a setting for each pass. Transposing it swaps the two."""
    primitive = _identity(name)

    def transpose(
        cotangent: jax.Array, _: object, *, forward: object, backward: object
    ) -> list[Any]:
        return [primitive.bind(cotangent, forward=backward, backward=forward)]

    ad.deflinear2(primitive, transpose)
    batching.defvectorized(primitive)
    return primitive


def _set_scale_batched(args: Any, axes: Any) -> Any:
    x, scale = args
    # A tensor has one scale, so a batch gets the largest of its rows'.
    return _set_scale.bind(x, scale if axes[1] is None else scale.max(axes[1])), axes[0]


_rescale = _on_each_pass("rescale")
_cast = _on_each_pass("cast_data")

_set_scale = _identity("set_scale")
ad.defjvp(_set_scale, lambda tangent, *_: tangent, None)
batching.primitive_batchers[_set_scale] = _set_scale_batched

_get_scale = Primitive("get_scale")
_get_scale.def_impl(lambda _: jnp.float32(1))
_get_scale.def_abstract_eval(lambda _: jax.core.ShapedArray((), np.dtype("float32")))
mlir.register_lowering(_get_scale, mlir.lower_fun(lambda _: jnp.float32(1), multiple_results=False))
batching.primitive_batchers[_get_scale] = lambda args, _: (_get_scale.bind(*args), None)
