"""The backward rule of a `custom_vjp`, as it stands in a linearized function.

JAX leaves a `custom_lin` there, which can only be transposed: it batches before it linearizes. Here
`vmap` may come afterwards, so this primitive takes its place, and batches the rule as JAX would.
"""

import itertools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend import core
from jax.interpreters import ad, batching, mlir

from policies.tracing import Equation, Function, interpreter, parts

PRIMITIVE = core.Primitive("backward_rule")
PRIMITIVE.multiple_results = True
NAMES = frozenset({"custom_lin", PRIMITIVE.name})


def pull(eqn: Equation, residuals: Sequence[Any], cotangents: Sequence[Any]) -> list[Any]:
    """Runs the rule of `eqn`, whose operands are its `num_res` residuals and then tangents."""
    moves = [var.aval.dtype != jax.dtypes.float0 for var in eqn.outvars]

    def push(*tangents: Any) -> list[Any]:
        return [*itertools.compress(interpreter.bind(eqn, [*residuals, *tangents]), moves)]

    avals = [atom.aval for atom in eqn.invars[len(residuals) :]]
    return list(jax.linear_transpose(push, *avals)([*itertools.compress(cotangents, moves)]))


def batchable(part: parts.Part) -> parts.Part:
    """`part`, with this primitive for each `custom_lin` at any depth."""
    return parts.rewritten(part, "custom_lin", _as_rule)


def vmapped(fn: Function, axis: Any, in_axes: Any, out_axes: Any = 0) -> Function:
    """`fn` over the `axis` that a batching rule is given."""
    options = {"axis_name": axis.name, "axis_size": axis.size, "spmd_axis_name": axis.spmd_name}
    return jax.vmap(fn, in_axes, out_axes, **options)


def _as_rule(eqn: Equation) -> Equation:
    params = {"rule": lambda *trees: pull(eqn, *trees), "num_res": eqn.params["num_res"]}
    avals = tuple(var.aval for var in eqn.outvars)
    return eqn.replace(primitive=PRIMITIVE, params={**params, "avals": avals})


def _transpose(cotangents: Any, *arrays: Any, rule: Function, num_res: int, avals: Any) -> Any:
    return [*[None] * num_res, *rule(arrays[:num_res], [*map(ad.instantiate_zeros, cotangents)])]


def _batched(axis: Any, arrays: Any, dims: Any, *, rule: Function, num_res: int, avals: Any) -> Any:
    if all(dim is None for dim in dims):
        return PRIMITIVE.bind(*arrays, rule=rule, num_res=num_res, avals=avals), [None] * len(avals)

    def each(residuals: Sequence[Any], cotangents: Sequence[Any]) -> list[Any]:
        results = vmapped(rule, axis, ([*dims[:num_res]], 0))([*residuals], cotangents)
        pairs = zip(results, dims[num_res:], strict=True)
        return [x.sum(0) if dim is None else jnp.moveaxis(x, 0, dim) for x, dim in pairs]

    avals = tuple(core.unmapped_aval(axis.size, 0, x, axis.explicit_mesh_axis) for x in avals)
    return PRIMITIVE.bind(*arrays, rule=each, num_res=num_res, avals=avals), [0] * len(avals)


def _refuse(*_: object, **__: object) -> Any:
    raise TypeError("can't apply forward-mode autodiff (jvp) to a custom_vjp function")


PRIMITIVE.def_impl(_refuse)
PRIMITIVE.def_abstract_eval(lambda *_, avals, **__: avals)
mlir.register_lowering(PRIMITIVE, _refuse)
ad.primitive_transposes[PRIMITIVE] = _transpose
batching.fancy_primitive_batchers[PRIMITIVE] = _batched
