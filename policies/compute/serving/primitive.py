"""Rounding a weight to its served format, as one primitive whose gradient passes straight through.

Transformations then see none of its arithmetic. So the backward pass can round again and keep
nothing, and no policy changes the dtypes inside it.
"""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import lax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from policies.compute.serving.adapters import Adapter
from policies.compute.serving.layouts import Axis, Layout
from policies.numerics import Quantized, is_encoded, served
from policies.numerics.placement import resharding
from policies.tracing import Aval, manual

ROUND = Primitive("round_to_served")
_EXPONENT = Primitive("served_exponent")


@dataclasses.dataclass(frozen=True)
class Rounding:
    """How one weight is rounded. Its `layout` still has the axes that scans have since taken."""

    name: str
    format: served.ServedFormat
    layout: Layout
    adapter: Adapter | None = None


class Unrounded(struct.PyTreeNode):
    """A weight, with all that its rounding reads. A scan can slice it.

    Attributes:
      held: the weight as it is stored, which may be a `FrozenArray`.
      factors: those of its adapter.
      exponent: that of the scale for each matrix, if its format has one. It has the weight's rank.
    """

    rounding: Rounding = struct.field(pytree_node=False)
    held: Any
    factors: tuple[Any, ...] = ()
    exponent: Any = None

    @property
    def layout(self) -> Layout:
        return self.rounding.layout[-len(self.held.shape) :]

    def axes(self, *kinds: Axis) -> tuple[int, ...]:
        return tuple(axis for axis, kind in enumerate(self.layout) if kind in kinds)

    def with_layout(self, layout: Layout) -> "Unrounded":
        return self.replace(rounding=dataclasses.replace(self.rounding, layout=layout))

    def unnamed(self) -> "Unrounded":
        """This weight without its paths, so that weights of one shape share a compiled program."""
        adapter = self.rounding.adapter
        adapter = adapter and dataclasses.replace(adapter, weight="", factors=())
        return self.replace(rounding=dataclasses.replace(self.rounding, name="", adapter=adapter))

    def rounded(self, dtype: Any) -> jax.Array:
        """The served value, cast to `dtype`. Only `held` gets a gradient."""
        return _bind(ROUND, self, jnp.dtype(dtype))

    def own_exponent(self) -> jax.Array:
        """The `exponent` that this weight would have if it shared its scale with no other."""
        return _bind(_EXPONENT, lax.stop_gradient(self), jnp.dtype("int32"))

    def quantized(self) -> Quantized:
        """The codes and scales of the served value, as `[*stacks, outputs, inputs]`."""
        exponent = None if self.exponent is None else self._as_matrices(self.exponent)
        return served.encoded(self._as_matrices(self._sum()), self.rounding.format, exponent)

    def _as_matrices(self, x: jax.Array) -> jax.Array:
        stacks = self.axes(Axis.SCANNED, Axis.STACK)
        outputs, inputs = self.axes(Axis.OUTPUT), self.axes(Axis.INPUT)
        shape = [*(x.shape[axis] for axis in stacks), -1, math.prod(x.shape[a] for a in inputs)]
        return x.transpose(*stacks, *outputs, *inputs).reshape(shape)

    def _sum(self) -> jax.Array:
        if (adapter := self.rounding.adapter) is None:
            return served.as_float32(self.held)
        return adapter.add(self.held, *self.factors, **dict(adapter.options))


def _rounded(weight: Unrounded) -> jax.Array:
    x, inputs, exponent = weight._sum(), weight.axes(Axis.INPUT), weight.exponent
    # The axes of the inputs are merged at the place of the first.
    first = inputs[0]
    order = [*range(first), *inputs, *(a for a in range(first, x.ndim) if a not in inputs)]

    def merged(x: jax.Array) -> jax.Array:
        shape = [x.shape[axis] for axis in order]
        return x.transpose(order).reshape(*shape[:first], -1, *shape[first + len(inputs) :])

    exponent = None if exponent is None else merged(exponent)
    result = served.rounded(merged(x), weight.rounding.format, first, exponent)
    return result.reshape([x.shape[axis] for axis in order]).transpose(np.argsort(order))


def _exponent(weight: Unrounded) -> jax.Array:
    if weight.layout[0] is Axis.SCANNED:  # This way only one layer at a time is widened.
        return lax.map(_exponent, weight)
    matrix = weight.axes(Axis.INPUT, Axis.OUTPUT)
    return served.tensor_exponent(weight._sum(), weight.rounding.format, matrix)


def _bind(primitive: Primitive, weight: Unrounded, dtype: Any) -> jax.Array:
    arrays, tree = jax.tree.flatten(weight)
    varying = [manual.varying_like(x, *arrays) for x in arrays]
    return primitive.bind(*varying, tree=tree, dtype=dtype)


def rounding_of(eqn: Any) -> Rounding:
    """What an equation of `ROUND` does."""
    return eqn.params["tree"].unflatten(eqn.invars).rounding


def _type(primitive: Primitive, *avals: Aval, tree: Any, dtype: Any) -> Aval:
    weight, sharding = tree.unflatten(avals), avals[0].sharding
    shape, spec = list(weight.held.shape), list(sharding.spec)
    if primitive is _EXPONENT:
        for axis in weight.axes(Axis.INPUT, Axis.OUTPUT):
            shape[axis], spec[axis] = 1, None
    sharding = sharding.update(spec=jax.P(*spec))
    return avals[0].update(shape=tuple(shape), dtype=dtype, weak_type=False, sharding=sharding)


def _compute(primitive: Primitive, *arrays: jax.Array, tree: Any, dtype: Any) -> Any:
    def run(arrays: Any) -> jax.Array:
        return (_rounded if primitive is ROUND else _exponent)(tree.unflatten(arrays)).astype(dtype)

    avals = list(map(jax.typeof, arrays))
    spec = _type(primitive, *avals, tree=tree, dtype=dtype).sharding.spec
    sharding = next((a.sharding for a in avals if any(a.sharding.spec)), avals[0].sharding)
    return resharding(run, sharding, spec)(arrays)  # type: ignore[arg-type]


def _lower(primitive: Primitive, context: Any, *values: Any, **params: Any) -> Any:
    # Inside `shard_map` all operands vary alike, which the arithmetic needn't then track.
    def unvarying(aval: Aval) -> Aval:
        return jax.core.ShapedArray(aval.shape, aval.dtype, sharding=aval.sharding)

    avals = {key: list(map(unvarying, getattr(context, key))) for key in ("avals_in", "avals_out")}
    rule = mlir.lower_fun(functools.partial(_compute, primitive), multiple_results=False)
    return rule(context.replace(**avals), *values, **params)


@jax.jit(static_argnums=(0, 2))
def _compiled(primitive: Primitive, weight: Unrounded, dtype: Any) -> jax.Array:
    arrays, tree = jax.tree.flatten(weight)
    return primitive.bind(*arrays, tree=tree, dtype=dtype)


def _eager(primitive: Primitive, *arrays: jax.Array, tree: Any, dtype: Any) -> jax.Array:
    with jax.disable_jit(False):
        return _compiled(primitive, tree.unflatten(arrays).unnamed(), dtype)


def _batched(primitive: Primitive, arrays: Any, axes: Any, **params: Any) -> tuple[Any, int]:
    mapped = {i: jnp.moveaxis(arrays[i], at, 0) for i, at in enumerate(axes) if at is not None}

    def one(slices: dict[int, jax.Array]) -> jax.Array:
        return primitive.bind(*(slices.get(i, x) for i, x in enumerate(arrays)), **params)

    return lax.map(one, mapped), 0


def _straight_through(arrays: Sequence[Any], tangents: Sequence[Any], **params: Any) -> Any:
    result = ROUND.bind(*arrays, **params)
    if isinstance(tangents[0], ad.Zero) or is_encoded(params["tree"].unflatten(arrays).held):
        return result, ad.Zero(jax.typeof(result).to_tangent_aval())
    return result, tangents[0].astype(result.dtype)


ad.primitive_jvps[ROUND] = _straight_through
for _primitive in (ROUND, _EXPONENT):
    _primitive.def_impl(functools.partial(_eager, _primitive))
    _primitive.def_abstract_eval(functools.partial(_type, _primitive))
    mlir.register_lowering(_primitive, functools.partial(_lower, _primitive))
    batching.primitive_batchers[_primitive] = functools.partial(_batched, _primitive)
