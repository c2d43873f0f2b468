"""A linear function whose whole work waits for the backward pass.

JAX moves whatever doesn't depend on a tangent into the forward pass, and keeps its result. It can't
look inside this primitive. Unlike `jax.checkpoint`, its transpose leaves no call around the
backward pass, where gradient release looks for the scan over layers.
"""

from collections.abc import Sequence
from typing import Any

import jax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from policies.tracing import Function, interpreter, parts, paths

PRIMITIVE = Primitive("deferred")
PRIMITIVE.multiple_results = True


def call(fn: Function, *arrays: Any) -> list[Any]:
    """`fn(*arrays)`, which gives a list and is linear in those of `arrays` that are tangents."""
    closed = jax.make_jaxpr(fn)(*arrays)
    part, consts = parts.whole(closed)
    effects = frozenset(interpreter.opened(closed).effects)
    return list(PRIMITIVE.bind(*consts, *arrays, part=part, part_effects=effects))


def _run(*arrays: Any, part: parts.Part, **_: object) -> list[Any]:
    return part(*arrays)


def _types(*_: object, part: parts.Part, part_effects: Any) -> Any:
    return [atom.aval for atom in part.outvars], part_effects


def _transpose(cotangents: Sequence[Any], *arrays: Any, part: parts.Part, **_: object) -> list[Any]:
    given = [i for i, cotangent in enumerate(cotangents) if not isinstance(cotangent, ad.Zero)]
    outvars = [part.outvars[i] for i in given]
    used = parts.Part(part.invars, parts.upstream(part.eqns, outvars), outvars)
    read = {*parts.variables(outvars), *(v for e in used.eqns for v in parts.variables(e.invars))}
    linear = [
        i for i, x in enumerate(arrays) if ad.is_undefined_primal(x) and used.invars[i] in read
    ]

    def push(*tangents: Any) -> list[Any]:
        return used(*replaced(arrays, linear, tangents))

    pull = jax.linear_transpose(push, *(arrays[i].aval for i in linear))
    return replaced([None] * len(arrays), linear, pull([cotangents[i] for i in given]))


def _jvp(arrays: Sequence[Any], tangents: Sequence[Any], *, part: parts.Part, **_: object) -> Any:
    moving = [i for i, t in enumerate(tangents) if not isinstance(t, ad.Zero) and paths.is_float(t)]
    inputs = [arrays[i] for i in moving], [tangents[i] for i in moving]
    return jax.jvp(lambda *xs: part(*replaced(arrays, moving, xs)), *inputs)


def _batched(axis: Any, arrays: Sequence[Any], dims: Any, *, part: parts.Part, **_: object) -> Any:
    options = {"axis_name": axis.name, "axis_size": axis.size, "spmd_axis_name": axis.spmd_name}
    results = call(jax.vmap(part.__call__, tuple(dims), **options), *arrays)
    return results, [0] * len(results)


def replaced(items: Sequence[Any], places: Sequence[int], new: Sequence[Any]) -> list[Any]:
    """`items`, with the `new` ones at `places`."""
    given = dict(zip(places, new, strict=True))
    return [given.get(i, item) for i, item in enumerate(items)]


PRIMITIVE.def_impl(_run)
PRIMITIVE.def_effectful_abstract_eval(_types)
mlir.register_lowering(PRIMITIVE, mlir.lower_fun(_run, multiple_results=True))
ad.primitive_transposes[PRIMITIVE] = _transpose
ad.primitive_jvps[PRIMITIVE] = _jvp
batching.fancy_primitive_batchers[PRIMITIVE] = _batched
