"""Keeps a function's `custom_jvp` or `custom_vjp` rule, and runs the rule under the policy too."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from flax import struct

from policies.compute.value import Value
from policies.tracing import Aval, Equation, Function, PyTree, interpreter, paths
from policies.tracing.interpreter import Rules


def rebuild(rules: Rules[Value], eqn: Equation, values: list[Value]) -> list[Value]:
    """Runs a `custom_jvp_call` or a `custom_vjp_call`, leaving it differentiable."""
    values = [rules.materialize(value) for value in values]
    avals = [var.aval for var in eqn.invars]
    # What the function closes over comes first, and has no derivative.
    inputs = [i for i in range(eqn.params["num_consts"], len(avals)) if paths.is_float(avals[i])]
    outputs = [i for i, var in enumerate(eqn.outvars) if paths.is_float(var.aval)]

    def original(arrays: list[Any]) -> Callable[..., list[Any]]:
        def of_inputs(*chosen: jax.Array) -> list[Any]:
            given = dict(zip(inputs, chosen, strict=True))
            return interpreter.bind(eqn, [given.get(i, array) for i, array in enumerate(arrays)])

        return of_inputs

    def run(fn: Function, traced: PyTree, actual: PyTree) -> tuple[Any, Any]:
        """Traces `fn` on `traced` and runs it on `actual`. Returns the results and their avals."""
        jaxpr, shapes = jax.make_jaxpr(fn, return_shape=True)(*traced)
        leaves = jax.tree.leaves(actual, is_leaf=lambda node: isinstance(node, Value))
        results = interpreter.evaluate(rules.enter(eqn, jaxpr), jaxpr, leaves)
        out_avals = jax.tree.unflatten(jax.tree.structure(shapes), jaxpr.out_avals)
        return [rules.materialize(result) for result in results], out_avals

    def primal(*values: Value) -> list[Value]:
        return [rules.materialize(result) for result in interpreter.call(rules, eqn, list(values))]

    def like_primal(results: list[Value]) -> list[Value]:
        return [result.like(shape) for result, shape in zip(results, shapes, strict=False)]

    def jvp(primals: list[Value], tangents: list[Value]) -> Any:
        def both(arrays: list[Any], moves: list[jax.Array]) -> Any:
            results, changes = jax.jvp(original(arrays), [arrays[i] for i in inputs], moves)
            return results, [changes[i] for i in outputs]

        moves = [tangents[i].replace(weight=None) for i in inputs]
        results, _ = run(both, (avals, [avals[i] for i in inputs]), (primals, moves))
        changes = dict(zip(outputs, results[len(shapes) :], strict=True))
        return like_primal(results), [
            changes[i].like(s) if i in changes else s.replace(array=_no_tangent(s.array))
            for i, s in enumerate(shapes)
        ]

    def forward(*values: Value) -> Any:
        def linearise(arrays: list[Any]) -> Any:
            return jax.vjp(original(arrays), *[arrays[i] for i in inputs])

        results, (_, pullback) = run(linearise, (avals,), values)
        saved, structure = jax.tree.flatten(pullback)
        return like_primal(results), _Residuals(results[len(shapes) :], tuple(saved), structure)

    def backward(residuals: _Residuals, cotangents: list[Value]) -> Any:
        def pull(pullback: Function, floats: list[jax.Array]) -> Any:
            given = dict(zip(outputs, floats, strict=True))
            return pullback([given.get(i, _no_tangent(s.array)) for i, s in enumerate(shapes)])

        pullback = residuals.structure.unflatten(residuals.avals)
        traced = (pullback, [eqn.outvars[i].aval for i in outputs])
        results, _ = run(pull, traced, (residuals.values, [cotangents[i] for i in outputs]))
        given = dict(zip(inputs, results, strict=True))
        return tuple(given[i].like(v) if i in given else None for i, v in enumerate(templates))

    templates = jax.eval_shape(lambda: values)
    shapes = jax.eval_shape(primal, *values)
    if eqn.primitive.name == "custom_jvp_call":
        with_jvp = jax.custom_jvp(primal)
        with_jvp.defjvp(jvp)
        return with_jvp(*values)
    with_vjp = jax.custom_vjp(primal)
    with_vjp.defvjp(forward, backward)
    return with_vjp(*values)


class _Residuals(struct.PyTreeNode):
    """The values that a pullback needs, with its leaves and structure as it was traced."""

    values: list[Value]
    avals: tuple[Aval, ...] = struct.field(pytree_node=False)
    structure: Any = struct.field(pytree_node=False)


def _no_tangent(array: jax.Array) -> np.ndarray[Any, Any]:
    return np.zeros(array.shape, jax.dtypes.float0)
