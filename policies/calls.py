"""Takes a call's arguments apart into arrays, so that JAX can transform a function of NNX objects."""

from typing import Any

import jax
from flax import nnx

from policies import paths


class Call:
    """The arguments of one call.

    Attributes:
      objects: the NNX objects among the arguments.
      params: their `nnx.Param`s.
      state: their other variables, which the call may change.
      arrays: an entry for each other leaf: the array, or None for a Python value, which is static.
    """

    def __init__(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self._leaves, self._structure = jax.tree.flatten((args, kwargs), is_leaf=is_object)
        self.objects = [leaf for leaf in self._leaves if is_object(leaf)]
        self._graphdef, self.params, self.state = nnx.split(
            self.objects, nnx.Param, ..., graph=True
        )
        self.arrays = [leaf if paths.is_array(leaf) else None for leaf in self._leaves]

    def rebuild(self, params: Any, state: Any, arrays: list[Any]) -> tuple[list[Any], Any, Any]:
        """Fresh `(NNX objects, args, kwargs)` that hold these values."""
        objects = nnx.merge(self._graphdef, params, state, copy=True)
        remaining = iter(objects)
        leaves = [
            next(remaining) if is_object(leaf) else leaf if array is None else array
            for leaf, array in zip(self._leaves, arrays, strict=True)
        ]
        return objects, *jax.tree.unflatten(self._structure, leaves)

    def commit(self, changes: nnx.State[Any, Any]) -> None:
        """Writes what the call changed to the caller's objects."""
        if jax.tree.leaves(changes):
            nnx.update(self.objects, changes)


def changed_state(objects: list[Any], before: nnx.State[Any, Any]) -> nnx.State[Any, Any]:
    """The variables of `objects` that are new since `before`, or have new values."""
    old = {path: jax.tree.leaves(value) for path, value in nnx.to_flat_state(before)}
    now = nnx.to_flat_state(nnx.state(objects, nnx.Not(nnx.Param), graph=True))
    return nnx.from_flat_state(
        (path, value)
        for path, value in now
        if list(map(id, jax.tree.leaves(value))) != list(map(id, old.get(path, ())))
    )


def is_object(node: object) -> bool:
    return isinstance(node, nnx.Pytree)
