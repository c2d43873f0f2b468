"""Rewrites a training step's narrow work in the forms that XLA runs quickest on a CPU.

It runs on the step's own jaxpr, after differentiation, so it changes nothing that is stored.
"""

import functools
import pathlib
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend import core

from policies.tracing import Equation, Function, interpreter, parts

# The compiler widens a whole stack of these to read a layer, and rewrites all of it to store one.
_COPIED = ("float8", "bfloat16") if jax.__version_info__ < (0, 11) else ("float8",)
_BFLOAT16_BITS = {"exponent_bits": 8, "mantissa_bits": 7}


def arranged_for_cpu(step: Function) -> Function:
    """`step`, a function of arrays, for a CPU. The order of a matmul's sums may change."""

    @functools.wraps(step)
    def arranged(*args: Any) -> Any:
        jaxpr, shapes = jax.make_jaxpr(step, return_shape=True)(*args)
        part, consts = parts.whole(jaxpr)
        if _emulates_bfloat16():
            part = parts.rewritten(part, "dot_general", _widened)
        results = part.run(_StacksAsBits(), [*consts, *jax.tree.leaves(args)])
        return jax.tree.unflatten(jax.tree.structure(shapes), results)

    return arranged


@functools.cache
def _emulates_bfloat16() -> bool:
    """Whether this is an x86 processor with no bfloat16 instructions, as far as Linux tells."""
    path = pathlib.Path("/proc/cpuinfo")
    features = path.read_text() if path.exists() else ""
    return "avx2" in features and "bf16" not in features


def _widened(eqn: Equation) -> list[Equation]:
    """A matmul that widens its operands first, which is quicker than widening inside its loop."""
    if eqn.params["precision"] or any(atom.aval.dtype != jnp.bfloat16 for atom in eqn.invars):
        return [eqn]
    # XLA would drop the rounding of an operand that is computed just before it is widened.
    operands = [core.Var(atom.aval) for atom in eqn.invars]
    rounding = eqn.replace(primitive=lax.reduce_precision_p, params=_BFLOAT16_BITS)
    pairs = zip(eqn.invars, operands, strict=True)
    roundings = [rounding.replace(invars=[atom], outvars=[operand]) for atom, operand in pairs]
    params = {**eqn.params, "precision": lax.DotAlgorithmPreset.F32_F32_F32}
    return [*roundings, eqn.replace(invars=operands, params=params)]


class _StacksAsBits(parts.AsTraced):
    """Makes loops slice and stack narrow floats as integers."""

    def handler(self, eqn: Equation) -> Callable[..., list[Any]]:
        is_loop = eqn.primitive.name == "scan" and 0 < eqn.params["unroll"] < eqn.params["length"]
        if is_loop and any(_is_copied(var.aval) for var in (*eqn.invars, *eqn.outvars)):
            return _StacksAsBits._scan
        return super().handler(eqn)

    def _scan(self, eqn: Equation, values: list[Any]) -> list[Any]:
        first_carry, first_x = interpreter.scan_inputs(eqn)
        carries = first_x - first_carry

        def step(carry: list[Any], xs: list[Any]) -> tuple[list[Any], list[Any]]:
            inputs = [*values[:first_carry], *carry, *map(_restored, xs, eqn.invars[first_x:])]
            results = interpreter.evaluate(self, interpreter.body_of(eqn), inputs)
            return results[:carries], list(map(_as_bits, results[carries:]))

        carry, ys = lax.scan(
            step,
            values[first_carry:first_x],
            list(map(_as_bits, values[first_x:])),
            **{key: eqn.params[key] for key in ("length", "reverse", "unroll")},
        )
        return [*carry, *map(_restored, ys, eqn.outvars[carries:])]


def _is_copied(aval: Any) -> bool:
    is_narrow = str(getattr(aval, "dtype", "")).startswith(_COPIED)
    return is_narrow and aval.memory_space == jax.memory.Space.Device


def _as_bits(array: Any) -> Any:
    if not _is_copied(jax.typeof(array)):
        return array
    return lax.bitcast_convert_type(array, f"uint{8 * array.dtype.itemsize}")


def _restored(array: Any, like: Any) -> Any:
    dtype = like.aval.dtype
    return array if array.dtype == dtype else lax.bitcast_convert_type(array, dtype)
