"""Takes a call apart into arrays, so that JAX can transform a function of NNX objects."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from policies.numerics import is_scaled
from policies.tracing import paths
from policies.tracing.paths import Function

State = nnx.State[Any, Any]


class Call:
    """The arguments of one call.

    Attributes:
      objects: the NNX objects among the arguments.
      params: their `nnx.Param`s.
      state: their other variables, which the call may change.
      arrays: an entry for each other leaf: the array, or None for a Python value, which is static.
    """

    def __init__(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self._leaves, self._structure = jax.tree.flatten((args, kwargs), is_leaf=is_argument)
        self.objects = [leaf for leaf in self._leaves if is_object(leaf)]
        parts: Any = nnx.split(self.objects, nnx.Param, ..., graph=True)
        self._graphdef, self.params, self.state = parts
        self.arrays = [x if paths.is_array(x) or is_scaled(x) else None for x in self._leaves]

    @property
    def inputs(self) -> tuple[State, State, list[Any]]:
        return self.params, self.state, self.arrays

    def rebuild(self, params: State, state: State, arrays: list[Any]) -> tuple[list[Any], Any, Any]:
        """Fresh `(NNX objects, args, kwargs)` that hold these values."""
        objects = nnx.merge(self._graphdef, params, state, copy=True)
        remaining = iter(objects)
        leaves = [
            next(remaining) if is_object(leaf) else leaf if array is None else array
            for leaf, array in zip(self._leaves, arrays, strict=True)
        ]
        return objects, *jax.tree.unflatten(self._structure, leaves)

    def commit(self, changes: State) -> None:
        """Writes what the call changed to the caller's objects."""
        if jax.tree.leaves(changes):
            nnx.update(self.objects, changes)

    def trace(
        self,
        fn: Function,
        inputs: tuple[Any, ...],
        before: Callable[[list[Any]], None] = lambda objects: None,
    ) -> "Traced":
        """Traces `fn` on stand-ins for `self.inputs`. `before` may adjust the fresh NNX objects."""
        outputs: list[Any] = []

        def flat(params: State, state: State, arrays: list[Any]) -> Any:
            objects, args, kwargs = self.rebuild(params, state, arrays)
            before(objects)
            output = fn(*args, **kwargs)
            outputs[:] = jax.tree.leaves_with_path(output)
            arrays_out = jax.tree.map(lambda x: x if paths.is_array(x) else False, output)
            return arrays_out, changed_state(objects, state)

        jaxpr, shapes = jax.make_jaxpr(flat, return_shape=True)(*inputs)
        static = [None if paths.is_array(leaf) else leaf for _, leaf in outputs]
        names = [paths.name_of(path) for path, _ in outputs]
        return Traced(self, jaxpr, jax.tree.structure(shapes), static, names)


@dataclasses.dataclass(frozen=True)
class Traced:
    """A call as a jaxpr, whose outputs are the function's and then the variables it changed."""

    call: Call
    jaxpr: Any
    structure: Any
    static: list[Any]  # for each of the function's outputs: the Python value, or None for an array
    names: list[str]  # their paths

    def finish(
        self, results: list[Any], output: Callable[[Any], Any], change: Callable[[Any, Any], Any]
    ) -> Any:
        """Rebuilds the function's result from the jaxpr's `results`, and updates its variables.

        Each array that it returns goes through `output(result)`, and each changed variable through
        `change(result, aval)`.
        """
        count = len(self.static)
        outputs = [
            output(r) if s is None else s for r, s in zip(results, self.static, strict=False)
        ]
        changes = map(change, results[count:], self.jaxpr.out_avals[count:])
        result, changed = self.structure.unflatten([*outputs, *changes])
        self.call.commit(changed)
        return result


def changed_state(objects: list[Any], before: State) -> State:
    """The variables of `objects` that are new since `before`, or have new values."""
    old = {path: jax.tree.leaves(value) for path, value in nnx.to_flat_state(before)}
    now = nnx.to_flat_state(nnx.state(objects, nnx.Not(nnx.Param), graph=True))
    return nnx.from_flat_state(
        (path, value)
        for path, value in now
        if list(map(id, jax.tree.leaves(value))) != list(map(id, old.get(path, ())))
    )


def as_float32(weight: Any) -> Any:
    """The type that a weight is traced as."""
    aval = jax.typeof(weight.data if is_scaled(weight) else weight)
    return aval.update(dtype=jnp.dtype("float32"), weak_type=False)


def is_object(node: object) -> bool:
    return isinstance(node, nnx.Pytree)


def is_argument(node: object) -> bool:
    """Whether `node` counts as one leaf of a call."""
    return is_object(node) or is_scaled(node)
