"""A linear function whose whole work waits for the backward pass.

JAX moves whatever doesn't depend on a tangent into the forward pass, and keeps its result. It can't
look inside this primitive. Unlike `jax.checkpoint`, its transpose leaves no call around the
backward pass, where gradient release looks for the scan over layers.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from policies.compute.saved import schedule
from policies.tracing import Function, interpreter, parts, paths

PRIMITIVE = Primitive("deferred")
PRIMITIVE.multiple_results = True


@dataclasses.dataclass(frozen=True, eq=False)
class Work:
    """The primitive's parameter: the traced function, and which inputs are `call`'s sources."""

    part: parts.Part
    effects: frozenset[Any]
    sources: Sequence[int]


def call(fn: Function, arrays: Sequence[Any], sources: Sequence[int]) -> list[Any]:
    """`fn(*arrays)`, which gives a list and is linear in those of `arrays` that are tangents.

    The transpose reads the arrays at `sources` as late as it can.
    """
    closed = jax.make_jaxpr(fn)(*arrays)
    part, consts = parts.whole(closed)
    effects = frozenset(interpreter.opened(closed).effects)
    work = Work(part, effects, [len(consts) + i for i in sources])
    return list(PRIMITIVE.bind(*consts, *arrays, work=work))


def _run(*arrays: Any, work: Work) -> list[Any]:
    return work.part(*arrays)


def _types(*_: object, work: Work) -> Any:
    return [atom.aval for atom in work.part.outvars], work.effects


def _transpose(cotangents: Sequence[Any], *arrays: Any, work: Work) -> list[Any]:
    given = [i for i, cotangent in enumerate(cotangents) if not isinstance(cotangent, ad.Zero)]
    invars, outvars = work.part.invars, [work.part.outvars[i] for i in given]
    used = parts.Part(invars, parts.upstream(work.part.eqns, outvars), outvars)
    read = set(parts.read_by(used.eqns, outvars))
    linear = [i for i, x in enumerate(arrays) if ad.is_undefined_primal(x) and invars[i] in read]

    def pull(sources: Sequence[Any], cotangents: list[Any]) -> Any:
        def push(*tangents: Any) -> list[Any]:
            return used(*replaced(arrays, [*work.sources, *linear], [*sources, *tangents]))

        return jax.linear_transpose(push, *(arrays[i].aval for i in linear))(cotangents)

    sources, cotangents = [arrays[i] for i in work.sources], [cotangents[i] for i in given]
    if sources:
        backward, consts = parts.whole(jax.make_jaxpr(pull)(sources, cotangents))
        own, count = backward.invars[len(consts) :], len(sources)
        results = schedule.run(backward, [*consts, *sources, *cotangents], own[:count], own[count:])
    else:
        results = pull(sources, cotangents)
    return replaced([None] * len(arrays), linear, results)


def _jvp(arrays: Sequence[Any], tangents: Sequence[Any], *, work: Work) -> Any:
    moving = [i for i, t in enumerate(tangents) if not isinstance(t, ad.Zero) and paths.is_float(t)]
    inputs = [arrays[i] for i in moving], [tangents[i] for i in moving]
    return jax.jvp(lambda *xs: work.part(*replaced(arrays, moving, xs)), *inputs)


def _batched(axis: Any, arrays: Sequence[Any], dims: Any, *, work: Work) -> Any:
    options = {"axis_name": axis.name, "axis_size": axis.size, "spmd_axis_name": axis.spmd_name}
    results = call(jax.vmap(work.part.__call__, tuple(dims), **options), arrays, work.sources)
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
