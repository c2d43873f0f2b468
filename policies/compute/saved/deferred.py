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

from policies.compute.saved import backward_rules, schedule
from policies.tracing import Function, interpreter, parts, paths

PRIMITIVE = Primitive("deferred")
PRIMITIVE.multiple_results = True
# `vmap` puts JAX's own before a branch that a row doesn't take. On a tangent, it needs a transpose.
_STOP = Primitive("stop_gradient")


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
    part = dataclasses.replace(part, eqns=parts.upstream(part.eqns, part.outvars))
    part = parts.rewritten(part, _STOP.name, lambda eqn: eqn.replace(primitive=_STOP))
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
    is_batched: list[bool] = []

    def apart(*arrays: Any) -> tuple[list[Any], list[Any]]:
        """The results that vary along the axis, and the others, as `out_axes=None` needs."""
        results = backward_rules.batchable(work.part)(*arrays)
        is_batched[:] = _which_are_batched(results)
        pairs = list(zip(results, is_batched, strict=True))
        return [x if flag else None for x, flag in pairs], [
            None if flag else x for x, flag in pairs
        ]

    def together(*arrays: Any) -> list[Any]:
        halves = backward_rules.vmapped(apart, axis, tuple(dims), (0, None))(*arrays)
        return [shared if x is None else x for x, shared in zip(*halves, strict=True)]

    return call(together, arrays, work.sources), [0 if flag else None for flag in is_batched]


def _which_are_batched(arrays: list[Any]) -> list[bool]:
    """Along the innermost `vmap`. JAX tells that only to a batching rule."""
    found = [False] * len(arrays)
    probe = jax.custom_batching.custom_vmap(lambda arrays: ())

    @probe.def_vmap
    def _(_size: int, flags: list[list[bool]], _arrays: list[Any]) -> Any:
        (found[:],) = flags
        return (), ()

    probe(arrays)
    return found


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

_STOP.def_impl(lambda x: x)
_STOP.def_abstract_eval(lambda aval: aval)
mlir.register_lowering(_STOP, lambda _, x: [x])
ad.primitive_transposes[_STOP] = lambda *_: [None]
ad.defjvp(_STOP, None)
batching.defvectorized(_STOP)
