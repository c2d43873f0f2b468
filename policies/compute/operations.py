"""Which operations may run narrow, and which values must be float32."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend import core

from policies.tracing import Equation, Jaxpr, interpreter, paths

# These only move or pick elements of their first operand, so they are exact in any dtype.
MOVEMENT = frozenset(
    "reshape transpose squeeze expand_dims slice dynamic_slice gather rev split unstack copy "
    "broadcast_in_dim tile stop_gradient name sharding_constraint reshard pvary device_put "
    "reduce_window_max reduce_window_min set_scale rescale cast_data ppermute all_to_all "
    "all_gather all_gather_invariant".split()
)

# These lose no more than the rounding of their result.
ELEMENTWISE = frozenset(
    "add add_any sub mul div neg abs sign max min clamp select_n concatenate stack pad "
    "dynamic_update_slice integer_pow tanh logistic erf erfc sin cos".split()
)

# A value computed from a logarithm is taken for a loss or a log-probability, and stays float32.
_LOGARITHMS = frozenset({"log", "log1p", "log2"})

_INLINED = interpreter.CALLS | {"shard_map"}
_NARROW_BODIES = frozenset({"scan", "while", "cond", "remat2"})


def is_elementwise(eqn: Equation) -> bool:
    """Whether `eqn` may give a narrow result. Anything unknown runs as it was traced."""
    name = eqn.primitive.name
    if name == "integer_pow":
        return bool(eqn.params["y"] > 2)  # squares make variances and losses
    if name == "custom_jvp_call":  # relu, softplus and their kind, but not logsumexp
        return not any(interpreter.inside(eqn, interpreter.MATMULS | {"reduce_sum"}))
    return name in ELEMENTWISE


def needs_policy_inside(eqn: Equation) -> bool:
    """Whether `eqn` has a custom derivative whose own operations must follow the policy."""
    name = eqn.primitive.name
    has_matmuls = name == "custom_jvp_call" and any(interpreter.matmuls_inside(eqn))
    return has_matmuls or name == "custom_vjp_call"


def is_logarithm(eqn: Equation) -> bool:
    name = eqn.primitive.name
    return name in _LOGARITHMS or (
        name == "custom_jvp_call" and any(interpreter.inside(eqn, _LOGARITHMS))
    )


def is_outer_product(eqn: Equation) -> bool:
    """Whether `eqn` is a matmul that sums nothing, as RoPE's positions times frequencies is."""
    if eqn.primitive.name != "dot_general" or eqn.outvars[0].aval.dtype != jnp.float32:
        return False
    (contracted, _), _ = eqn.params["dimension_numbers"]
    return all(eqn.invars[0].aval.shape[axis] == 1 for axis in contracted)


def outer_product(eqn: Equation, left: jax.Array, right: jax.Array) -> jax.Array:
    """Runs an outer product as a broadcast multiplication, which stays float32 on every chip."""
    shape = eqn.outvars[0].aval.shape
    contracted, batch = eqn.params["dimension_numbers"]
    factors, first = [], len(batch[0])
    for side, array in enumerate((left, right)):
        free = [axis for axis in range(array.ndim) if axis not in (*contracted[side], *batch[side])]
        places = [*range(len(batch[side])), *range(first, first + len(free))]
        moved = jnp.transpose(array, [*batch[side], *free, *contracted[side]])
        sizes = [length if axis in places else 1 for axis, length in enumerate(shape)]
        factors.append(moved.reshape(sizes))
        first += len(free)
    return factors[0] * factors[1]


def narrow_outputs(eqn: Equation, body: Jaxpr, narrow: set[Any]) -> list[bool]:
    """Which outputs of a body of `eqn` are narrow, given the `narrow_uses` around it."""
    name, outputs = eqn.primitive.name, interpreter.opened(body).outvars
    if name in interpreter.CUSTOM_DERIVATIVES:  # a rule gives the results first, and then more
        return ([var in narrow for var in eqn.outvars] + [True] * len(outputs))[: len(outputs)]
    if name not in _INLINED and name not in ("remat2", "scan"):
        return [True] * len(outputs)
    return [
        outer in narrow or (name == "scan" and outer.aval.ndim == inner.aval.ndim)  # a carry
        for outer, inner in zip(eqn.outvars, outputs, strict=True)
    ]


def narrow_uses(closed: Jaxpr, narrow_results: Sequence[bool]) -> set[Any]:
    """The variables that reach a matmul or an output without passing a float32 operation.

    All others only feed sums, exponentials and the like, and are computed in float32. That is
    how a softmax with its mask, a norm's statistics and a whole loss stay float32.
    """
    jaxpr = interpreter.opened(closed)
    narrow: set[Any] = set()

    def mark(atoms: Sequence[Any], flags: Sequence[bool]) -> None:
        pairs = zip(atoms, flags, strict=True)
        narrow.update(a for a, flag in pairs if flag and not isinstance(a, core.Literal))

    mark(jaxpr.outvars, narrow_results)
    for eqn in reversed(jaxpr.eqns):
        name = eqn.primitive.name
        wanted = [out in narrow and paths.is_float(out.aval) for out in eqn.outvars]
        if name in _INLINED:
            body = interpreter.body_of(eqn)
            inside = narrow_uses(body, wanted)
            mark(eqn.invars, [var in inside for var in interpreter.opened(body).invars])
        elif name in MOVEMENT or name == "convert_element_type" or is_elementwise(eqn):
            mark(eqn.invars, [any(wanted)] * len(eqn.invars))
        elif name in interpreter.MATMULS or name in _NARROW_BODIES or needs_policy_inside(eqn):
            mark(eqn.invars, [True] * len(eqn.invars))
    return narrow
