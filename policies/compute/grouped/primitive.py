"""The primitive that transformations and policies see. It gets its implementation when lowered."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir
from jax.typing import DTypeLike

from policies.compute.grouped import kernels as fast
from policies.compute.grouped.forms import Form, Operand
from policies.compute.grouped.loop import Loop, decoded
from policies.compute.grouped.tiles import totals_before
from policies.errors import PolicyError
from policies.numerics import Quantized
from policies.tracing import Aval, Equation, manual

# Its operands are the two sides' elements, the sizes, and then the scales of any quantized side.
PRIMITIVE = Primitive("grouped_matmul")
_PLAIN = (jax.tree.structure(0),) * 2


def grouped_matmul(rows: jax.Array, kernels: jax.Array, sizes: jax.Array) -> jax.Array:
    """Multiplies each group of consecutive rows by its own kernel, as a mixture of experts does.

    It means what `jax.lax.ragged_dot` does, but in both passes it computes only each row's own
    product, and sums in float32. Under a policy it is a matmul like any other, and frozen kernels
    are widened a few at a time. On a mesh, call it inside `jax.shard_map`; outside one, every
    device may compute all of it.

    Args:
      rows: `[m, k]`, sorted by group.
      kernels: `[groups, k, n]`.
      sizes: `[groups]`, the number of rows in each group.

    Returns:
      `[m, n]`. Rows past `sizes.sum()` give zeros, whatever they hold.

    Examples:
      >>> import jax.numpy as jnp, policies
      >>> kernels = jnp.array([[[2.0]], [[3.0]]])
      >>> policies.grouped_matmul(jnp.ones((4, 1)), kernels, jnp.array([1, 2])).ravel().tolist()
      [2.0, 3.0, 3.0, 0.0]
    """
    rows, kernels, sizes = map(jnp.asarray, (rows, kernels, sizes))
    if rows.ndim != 2 or kernels.ndim != 3 or kernels.shape[:2] != (*sizes.shape, rows.shape[1]):
        raise PolicyError(
            "grouped_matmul takes rows [m, k], kernels [groups, k, n] and sizes [groups], "
            f"not {list(rows.shape)}, {list(kernels.shape)} and {list(sizes.shape)}"
        )
    if not jnp.issubdtype(sizes.dtype, jnp.integer):
        raise PolicyError(f"grouped_matmul takes sizes that are integers, not {sizes.dtype}")
    return product(Form.RESULTS, rows, kernels, sizes, jnp.result_type(rows, kernels))


def product(
    form: Form,
    left: Operand,
    right: Operand,
    sizes: jax.Array,
    dtype: DTypeLike,
    precision: Any = None,
    *,
    is_frozen: bool = False,
) -> jax.Array:
    """One of the three products, with a result of `dtype`.

    A quantized operand has no derivative. `is_frozen` forbids widening all the kernels at once.
    """
    (lefts, rights), trees = zip(*map(jax.tree.flatten, (left, right)), strict=True)
    arrays = [_whole(x) for x in (lefts[0], rights[0], sizes, *lefts[1:], *rights[1:])]
    return PRIMITIVE.bind(
        *(manual.varying_like(x, *arrays) for x in arrays),
        form=form,
        trees=trees,
        is_frozen=is_frozen,
        precision=precision,
        preferred_element_type=jnp.dtype(dtype),
    )


def bind(eqn: Equation, operands: Sequence[Any], dtype: DTypeLike, precision: Any) -> jax.Array:
    """Runs an equation of the primitive on other operands. Its kernels may be frozen ones."""
    left, right, sizes = operands
    is_frozen = isinstance(right, Quantized)
    return product(eqn.params["form"], left, right, sizes, dtype, precision, is_frozen=is_frozen)


def widens_kernels(eqn: Equation) -> bool:
    """Whether an equation of the primitive decodes its kernels to the dtype of its rows."""
    left, right = eqn.params["trees"]
    return bool(left == _PLAIN[0] and right != _PLAIN[1])


def adopted(eqn: Equation) -> Equation:
    """A `ragged_dot_general` as our primitive, if it is one of the three products; else `eqn`."""
    if eqn.primitive.name != "ragged_dot_general" or eqn.params["group_offset"] is not None:
        return eqn
    if any(any(var.aval.sharding.spec) for var in (*eqn.invars, *eqn.outvars)):
        return eqn  # It is split over Explicit axes, and ours would be computed whole.
    numbers = eqn.params["ragged_dot_dimension_numbers"]
    contracted, batch = (tuple(map(tuple, pair)) for pair in numbers.dot_dimension_numbers)
    ranks = tuple(var.aval.ndim for var in eqn.invars)
    form = _RAGGED.get((ranks, contracted, tuple(numbers.rhs_group_dimensions)))
    if form is None or any(batch) or tuple(numbers.lhs_ragged_dimensions) != (0,):
        return eqn
    params = {"form": form, "trees": _PLAIN, "is_frozen": False}
    params.update(precision=eqn.params["precision"])
    params.update(preferred_element_type=eqn.outvars[0].aval.dtype)
    return eqn.replace(primitive=PRIMITIVE, params=params)


# A key has the operands' ranks, their contracted axes, and the right one's axis of groups.
_RAGGED: dict[Any, Form] = {
    ((2, 3, 1), ((1,), (1,)), (0,)): Form.RESULTS,
    ((2, 3, 1), ((1,), (2,)), (0,)): Form.ROWS,
    ((2, 2, 1), ((0,), (0,)), ()): Form.KERNELS,
}


def _whole(x: jax.Array) -> jax.Array:
    """`x`, gathered if it is split over Explicit axes."""
    sharding = jax.typeof(x).sharding
    return jax.sharding.reshard(x, sharding.update(spec=jax.P())) if any(sharding.spec) else x


def _operands(arrays: Sequence[Any], trees: Any) -> tuple[Operand, Operand, jax.Array]:
    left, right, sizes, *scales = arrays
    split = trees[0].num_leaves - 1
    left, right = [left, *scales[:split]], [right, *scales[split:]]
    return trees[0].unflatten(left), trees[1].unflatten(right), sizes


def _type(*avals: Aval, form: Form, trees: Any, preferred_element_type: Any, **_: Any) -> Aval:
    shape = form.shape(*_operands(avals, trees))
    like = next((aval for aval in avals if not aval.sharding.mesh.empty), avals[0])
    sharding = like.sharding.update(spec=jax.P(*[None] * len(shape)))
    return like.update(
        shape=shape, dtype=preferred_element_type, weak_type=False, sharding=sharding
    )


def _compute(
    platform: str | None,
    *arrays: jax.Array,
    form: Form,
    trees: Any,
    is_frozen: bool,
    precision: Any,
    preferred_element_type: Any,
) -> jax.Array:
    (left, right, sizes), dtype = _operands(arrays, trees), preferred_element_type
    if 0 in (*left.shape, *right.shape, *sizes.shape):
        return jnp.zeros(form.shape(left, right, sizes), dtype)
    # Whatever the sizes are, no kernel may then read or write past the last row.
    sizes = jnp.maximum(sizes.astype("int32"), 0)
    sizes = jnp.diff(jnp.minimum(totals_before(sizes), left.shape[0]))
    if isinstance(left, Quantized):  # bfloat16 holds a narrow float times a power of two exactly.
        left = decoded(left, jnp.bfloat16)
    if isinstance(right, Quantized) and form is Form.KERNELS:
        right = decoded(right, left.dtype)
    kernel = None if is_frozen else fast.choose(platform, form, left, right, sizes, dtype)
    return (kernel or Loop(form, dtype, precision, platform == "cpu"))(left, right, sizes)


def _lower(platform: str | None, context: Any, *values: Any, **params: Any) -> Any:
    # Inside `shard_map` all operands vary alike, which the loops and kernels needn't then track.
    def unvarying(aval: Aval) -> Aval:
        return jax.core.ShapedArray(aval.shape, aval.dtype, sharding=aval.sharding)

    avals = {key: list(map(unvarying, getattr(context, key))) for key in ("avals_in", "avals_out")}
    rule = mlir.lower_fun(functools.partial(_compute, platform), multiple_results=False)
    return rule(context.replace(**avals), *values, **params)


@jax.jit(static_argnums=1)
def _compiled(arrays: Sequence[jax.Array], params: Any) -> jax.Array:
    return PRIMITIVE.bind(*arrays, **dict(params))


def _eager(*arrays: jax.Array, **params: Any) -> jax.Array:
    with jax.disable_jit(False):
        return _compiled(arrays, tuple(params.items()))


def _jvp(arrays: Sequence[Any], tangents: Sequence[Any], **params: Any) -> tuple[Any, Any]:
    result = PRIMITIVE.bind(*arrays, **params)
    terms = [
        PRIMITIVE.bind(*arrays[:side], tangents[side], *arrays[side + 1 :], **params)
        for side in (0, 1)
        if not isinstance(tangents[side], ad.Zero) and params["trees"][side] == _PLAIN[side]
    ]
    zero = ad.Zero(jax.typeof(result).to_tangent_aval())
    return result, functools.reduce(lax.add, terms) if terms else zero


def _transpose(
    cotangent: Any, *arrays: Any, form: Form, trees: Any, is_frozen: bool, precision: Any, **_: Any
) -> list[Any]:
    cotangents: list[Any] = [None] * len(arrays)
    if isinstance(cotangent, ad.Zero):
        return cotangents
    side = 0 if ad.is_undefined_primal(arrays[0]) else 1
    *sides, sizes = _operands(arrays, trees)
    wanted, dtype = form.operands[side], arrays[side].aval.dtype
    known = {form: cotangent, form.operands[1 - side]: sides[1 - side]}
    left, right = (known[tensor] for tensor in wanted.operands)
    cotangents[side] = product(wanted, left, right, sizes, dtype, precision, is_frozen=is_frozen)
    return cotangents


def _batched(arrays: Sequence[Any], axes: Sequence[int | None], **params: Any) -> tuple[Any, int]:
    """Runs the products in turn, since each has its own tiles and may share its kernels."""
    mapped = {i: jnp.moveaxis(arrays[i], at, 0) for i, at in enumerate(axes) if at is not None}

    def one(slices: dict[int, jax.Array]) -> jax.Array:
        return PRIMITIVE.bind(*(slices.get(i, x) for i, x in enumerate(arrays)), **params)

    return lax.map(one, mapped), 0


PRIMITIVE.def_impl(_eager)
PRIMITIVE.def_abstract_eval(_type)
ad.primitive_jvps[PRIMITIVE] = _jvp
ad.primitive_transposes[PRIMITIVE] = _transpose
batching.primitive_batchers[PRIMITIVE] = _batched
for _platform in (None, "cpu", "cuda", "tpu"):
    mlir.register_lowering(PRIMITIVE, functools.partial(_lower, _platform), _platform)
