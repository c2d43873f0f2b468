"""`policy.transform`: traces a function in float32, and runs it under the policy."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from policies.compute import modules
from policies.compute.autocast import Autocast
from policies.compute.stats import StatsTable
from policies.compute.value import Value
from policies.numerics import is_scaled, unscale
from policies.scaling import scalify
from policies.spec import Spec
from policies.tracing import Function, calls, interpreter, paths


def transform(policy: Spec, fn: Function) -> Function:
    if isinstance(fn, nnx.Module):
        return functools.partial(transform(policy, lambda model, *a, **k: model(*a, **k)), fn)
    forward = autocast(policy, fn)

    @functools.wraps(fn)
    def transformed(*args: object, **kwargs: object) -> Any:
        if modules.tracing.value == policy:
            return fn(*args, **kwargs)
        if policy.propagates:
            return unscale(scalify(forward, strict=policy.strict)(*args, **kwargs))
        return forward(*args, **kwargs)

    return transformed


def autocast(policy: Spec, fn: Function, stats: StatsTable | None = None) -> Function:
    """`fn` in the policy's dtypes, without scale propagation."""

    @functools.wraps(fn)
    def transformed(*args: object, **kwargs: object) -> Any:
        call = calls.Call(args, kwargs)
        leaves, structure = jax.tree.flatten(unscale(call.inputs))
        names = _weight_names(call, args)
        known = [name for name in names if name is not None]

        def show_paths(objects: list[Any]) -> None:
            for model in objects:
                known.extend(modules.bind(model, policy, modules.binding_of(model).path))

        avals, values = [], []
        for leaf, name in zip(leaves, names, strict=True):
            avals.append(leaf if name is None else calls.as_float32(leaf))
            array = leaf if name is None else jnp.asarray(leaf, policy.at(name).compute_dtype)
            values.append(Value.of(array, weight=name))

        with modules.tracing(policy), modules.linen_norms(policy):
            traced = call.trace(fn, jax.tree.unflatten(structure, avals), show_paths)
        # Statistics and caches keep their dtype: a slow average would freeze in a narrow one.
        is_state = [paths.is_collection(name) for name in traced.names]
        is_state += [True] * (len(traced.jaxpr.out_avals) - len(is_state))
        rules = Autocast(policy, traced.jaxpr, [not kept for kept in is_state], stats)
        results = interpreter.evaluate(rules, traced.jaxpr, values)
        if not (args and calls.is_object(args[0]) and modules.binding_of(args[0]).policy == policy):
            policy.check_patterns([*known, *rules.scopes])
        arrays = [
            result.astype(aval.dtype) if kept else result.rounded()
            for result, aval, kept in zip(results, traced.jaxpr.out_avals, is_state, strict=True)
        ]
        return traced.finish(arrays, jnp.asarray, lambda array, _: jnp.asarray(array))

    return transformed


def _weight_names(call: calls.Call, args: tuple[Any, ...]) -> list[str | None]:
    """For each array of the call: its path if it is a weight, and otherwise None.

    The weights are every `nnx.Param`, and the first argument if that is a plain pytree.
    """
    names: list[str | None] = []
    for (index, *path), leaf in jax.tree.leaves_with_path(call.params, is_leaf=is_scaled):
        prefix = modules.binding_of(call.objects[int(paths.name_of([index]))]).path
        name = "/".join(filter(None, [prefix, paths.name_of(path)]))
        names.append(name if paths.is_float(leaf) else None)
    names += [None] * len(jax.tree.leaves(call.state, is_leaf=is_scaled))

    first: list[str | None] = []
    if args and not any(map(calls.is_object, jax.tree.leaves(args[0], is_leaf=calls.is_object))):
        boxed = paths.map_weights(lambda name, _: name, args[0], lambda _: False)
        first = [None if name is False else name for name in jax.tree.leaves(boxed)]
    first += [None] * (len(call.arrays) - len(first))
    return names + [n for n, array in zip(first, call.arrays, strict=True) if array is not None]
