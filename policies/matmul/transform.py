"""`policy.transform`: traces a function in float32, and runs it under the policy."""

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
from flax import nnx

from policies import calls, interpreter, modules, paths
from policies.matmul.autocast import Autocast
from policies.matmul.value import Value

if TYPE_CHECKING:
    from policies.policy import Policy


def transform(policy: "Policy", fn: Callable[..., Any]) -> Callable[..., Any]:
    if isinstance(fn, nnx.Module):
        return functools.partial(transform(policy, lambda model, *a, **k: model(*a, **k)), fn)

    @functools.wraps(fn)
    def transformed(*args: Any, **kwargs: Any) -> Any:
        call = calls.Call(args, kwargs)
        inputs = (call.params, call.state, call.arrays)
        names = _weight_names(call, args)
        known = [name for name in names if name is not None]
        output_leaves: list[Any] = []

        def flat(params: Any, state: Any, arrays: list[Any]) -> Any:
            objects, new_args, new_kwargs = call.rebuild(params, state, arrays)
            for model in objects:
                known.extend(modules.bind(model, None, modules.path_of(model)))
            output = fn(*new_args, **new_kwargs)
            output_leaves[:] = jax.tree.leaves(output)
            arrays_out = jax.tree.map(lambda x: x if paths.is_array(x) else False, output)
            return arrays_out, calls.changed_state(objects, state)

        leaves, structure = jax.tree.flatten(inputs)
        traced, values = [], []
        for leaf, name in zip(leaves, names, strict=True):
            if name is None:
                traced.append(leaf)
                values.append(Value.of(leaf))
            else:
                traced.append(jax.typeof(leaf).update(dtype=jnp.dtype("float32"), weak_type=False))
                weight = jnp.asarray(leaf, policy.at(name).compute_dtype)
                values.append(Value.of(weight, weight=name))

        jaxpr, shapes = jax.make_jaxpr(flat, return_shape=True)(*structure.unflatten(traced))
        rules = Autocast(policy, jaxpr)
        results = interpreter.evaluate(rules, jaxpr, values)
        if not (args and calls.is_object(args[0]) and modules.is_bound(args[0], policy)):
            policy.check_patterns([*known, *rules.scopes])

        count = len(output_leaves)
        outputs = [
            jnp.asarray(result.rounded()) if paths.is_array(leaf) else leaf
            for result, leaf in zip(results, output_leaves, strict=False)
        ]
        # Statistics and caches keep the dtype that the model gave them.
        changes = [
            jnp.asarray(result.astype(aval.dtype))
            for result, aval in zip(results[count:], jaxpr.out_avals[count:], strict=True)
        ]
        output, changed = jax.tree.structure(shapes).unflatten([*outputs, *changes])
        call.commit(changed)
        return output

    return transformed


def _weight_names(call: calls.Call, args: tuple[Any, ...]) -> list[str | None]:
    """For each array of the call: its path if it is a weight, and otherwise None.

    The weights are every `nnx.Param`, and the first argument if that is a plain pytree.
    """
    names: list[str | None] = []
    for (index, *path), leaf in jax.tree.leaves_with_path(call.params):
        prefix = modules.path_of(call.objects[int(paths.name_of([index]))])
        name = "/".join(filter(None, [prefix, paths.name_of(path)]))
        names.append(name if paths.is_float(leaf) else None)
    names += [None] * len(jax.tree.leaves(call.state))

    first: list[str | None] = []
    if args and not any(map(calls.is_object, jax.tree.leaves(args[0], is_leaf=calls.is_object))):
        boxed = paths.map_weights(lambda name, _: name, args[0], lambda _: False)
        first = [None if name is False else name for name in jax.tree.leaves(boxed)]
    first += [None] * (len(call.arrays) - len(first))
    return names + [n for n, array in zip(first, call.arrays, strict=True) if array is not None]
