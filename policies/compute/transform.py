"""`policy.transform`: traces a function in float32, and runs it under the policy."""

import contextlib
import functools
import re
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from policies.compute import modules, saved, scopes, widening
from policies.compute.nested import differentiable_scalify
from policies.compute.serving.plan import Plan, plan
from policies.compute.serving.rules import Serving
from policies.compute.serving.weights import ServedWeight
from policies.compute.stats import StatsTable
from policies.compute.value import Value
from policies.numerics import is_encoded, is_frozen, unscale
from policies.scaling import scalify
from policies.spec import Spec, routers
from policies.spec.spared import Spared
from policies.tracing import Function, PyTree, calls, dataflow, interpreter, paths, primitives


def transform(policy: Spec, fn: Function) -> Function:
    if isinstance(fn, nnx.Module):
        return functools.partial(transform(policy, lambda model, *a, **k: model(*a, **k)), fn)
    # `scalify` must come after differentiation, so a function inside it can't bring a custom
    # derivative for its saved activations.
    forward = autocast(policy, fn, saves=not policy.propagates)

    @functools.wraps(fn)
    def transformed(*args: object, **kwargs: object) -> Any:
        if modules.tracing.value == policy:
            return fn(*args, **kwargs)
        if modules.tracing.value is not None:
            inner = differentiable_scalify(forward, policy.strict) if policy.propagates else forward
            with jax.named_scope(scopes.NESTED):
                return inner(*args, **kwargs)
        if policy.propagates:
            return unscale(scalify(forward, strict=policy.strict)(*args, **kwargs))
        return forward(*args, **kwargs)

    return transformed


def autocast(
    policy: Spec,
    fn: Function,
    stats: StatsTable | None = None,
    *,
    saves: bool = True,
    make_rules: Callable[..., Serving] = Serving,
) -> Function:
    """`fn` in the policy's dtypes, without scale propagation.

    With `saves`, the policy also chooses what the backward pass keeps, unless an outer one will.
    """

    @functools.wraps(fn)
    def transformed(*args: object, **kwargs: object) -> Any:
        call = calls.Call(args, kwargs)
        inputs, names = unscale(call.inputs), _weight_names(call, args)
        with modules.watching_linen(policy) as collections:
            traced, known = _trace(policy, fn, call, inputs, names)

        # These weights stay unrounded, since a float32 expression reads them or the call assigns
        # them.
        whole = dataflow.read_by(traced.jaxpr, scopes.reads_stored_weights, primitives.COPIES)
        whole.update(i for edit, _ in traced.edits if edit.is_param for i in traced.inputs_of(edit))
        pairs = list(zip(jax.tree.leaves(inputs, is_frozen), names, strict=True))
        weights = {name: leaf for leaf, name in pairs if name is not None}
        routing = routers.find(weights)
        served = plan(policy, fn, args, traced, pairs) if policy.serves else Plan()

        def value(index: int, leaf: Any, name: str | None) -> Value:
            if name is None:
                return Value.from_array(leaf)
            settings = routers.settings(policy, name, routing)
            if index in served.weights:
                dtype = "float32" if index in served.in_float32 else settings.compute_dtype
                return Value(served.weights[index], jnp.dtype(dtype), name)
            return widening.weight(settings, name, leaf, index in whole)

        values = [value(index, *pair) for index, pair in enumerate(pairs)]

        # Statistics and caches keep their dtype: a slow average would freeze in a narrow one.
        avals = traced.jaxpr.out_avals
        is_state = [paths.is_collection(name, collections) for name in traced.names]
        is_state += [True] * (len(avals) - len(is_state))
        narrow = [not kept for kept in is_state]
        rules = make_rules(
            policy, traced.jaxpr, narrow, stats, routing, Spared(weights), adapters=served.adapters
        )
        evaluate = saved.evaluate if saves and not modules.tracing.value else interpreter.evaluate
        results = evaluate(rules, traced.jaxpr, values)
        rules.check_adapters(served.multiplied)
        if not (args and calls.is_object(args[0]) and modules.binding_of(args[0]).policy == policy):
            policy.check_patterns([*known, *rules.scopes])

        def output(index: int, result: Value) -> jax.Array:
            result = rules.widened(result)
            dtype = avals[index].dtype if is_state[index] else result.dtype
            return jnp.asarray(result.astype(dtype))

        return traced.finish(results, output, lambda x: jnp.asarray(rules.widened(x).array))

    return transformed


def served_weights(
    policy: Spec, fn: Function, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> dict[str, ServedWeight]:
    if isinstance(fn, nnx.Module):
        return served_weights(policy, lambda model, *a, **k: model(*a, **k), (fn, *args), kwargs)
    call = calls.Call(args, kwargs)
    inputs, names = unscale(call.inputs), _weight_names(call, args)
    traced, _ = _trace(policy, fn, call, inputs, names)
    pairs = list(zip(jax.tree.leaves(inputs, is_frozen), names, strict=True))
    found: dict[str, ServedWeight] = {}
    for weight in plan(policy, fn, args, traced, pairs).weights.values():
        # A later model, such as a reference, may use the first one's names.
        found.setdefault(weight.rounding.name, ServedWeight.from_unrounded(weight))
    return found


def _trace(
    policy: Spec, fn: Function, call: calls.Call, inputs: PyTree, names: list[str | None]
) -> tuple[calls.Traced, list[str]]:
    """Traces `fn` on float32 weights. Also gives the paths of its weights and modules.

    A model that was written in a narrow dtype may rely on that, as when a layer's result must match
    its cache. It is then traced as it was written, or failing that with all weights in that dtype.
    """
    (leaves, structure), models = jax.tree.flatten(inputs, is_frozen), call.object_names(fn)
    known = [name for name in names if name is not None]

    def trace(dtype: str | None) -> calls.Traced:
        """Traces with weights of `dtype`. With None they have their original dtypes."""

        def before(objects: list[Any]) -> None:
            # The first model is bound last, so that it owns any module that it shares.
            for model, name in reversed(list(zip(objects, models, strict=True))):
                if dtype is None:
                    modules.cast_as_written(model)
                old = modules.binding_of(model)
                spared = modules.under_other_policies(model, [policy, None if name else old.policy])
                root = modules.Binding(old.path, policy, model=name)
                known.extend(modules.bind(model, root, spared))

        avals = list(leaves)
        for index, (leaf, name) in enumerate(zip(leaves, names, strict=True)):
            if name is not None and (dtype or is_frozen(leaf)):
                avals[index] = calls.as_float32(leaf).update(dtype=jnp.dtype(dtype or "float32"))
        with modules.tracing(policy):
            return call.trace(fn, jax.tree.unflatten(structure, avals), before)

    try:
        traced = trace("float32")
    except jax.errors.JAXTypeError as error:
        error.add_note(
            f"{policy.name} traces this call, as jax.jit does. To branch on an array, use "
            "lax.cond; or pass the value as a Python number."
        )
        raise
    except TypeError as error:
        # We try the model's own dtypes, and then the 16-bit dtype that the error names.
        for dtype in [None, *re.findall(r"\bb?float16\b", str(error))[:1]]:
            with contextlib.suppress(TypeError):
                return trace(dtype), known
        raise
    widens_state = any(edit.changes_dtype and not edit.is_param for edit, _ in traced.edits)
    if widens_state:
        traced = trace(None)
    return traced, known


def _weight_names(call: calls.Call, args: tuple[Any, ...]) -> list[str | None]:
    """For each array of the call: its path if it is a weight, and otherwise None.

    The weights are every `nnx.Param`, the first argument if that is a plain pytree, and every
    `FrozenArray`.
    """
    names: list[str | None] = []
    for (index, *path), leaf in jax.tree.leaves_with_path(call.params, is_leaf=is_encoded):
        prefix = modules.binding_of(call.objects[int(paths.name_of([index]))]).path
        name = "/".join(filter(None, [prefix, paths.name_of(path)]))
        names.append(name if paths.is_float(leaf) else None)
    names += [None] * len(jax.tree.leaves(call.state, is_leaf=is_encoded))

    first: list[str | None] = []
    if args and not any(map(calls.is_object, jax.tree.leaves(args[0], is_leaf=calls.is_object))):
        # False marks a leaf that is no weight, since flattening would drop None.
        boxed = paths.map_weights(lambda name, _: name, args[0], lambda _: False)
        first = [None if name is False else name for name in jax.tree.leaves(boxed)]
    first += [None] * (len(call.arrays) - len(first))
    names += [n for n, array in zip(first, call.arrays, strict=True) if array is not None]
    leaves = jax.tree.leaves(call.inputs, is_encoded)
    return [(n or "frozen") if is_frozen(x) else n for n, x in zip(names, leaves, strict=True)]
