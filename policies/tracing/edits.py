"""Finds what a call did to its NNX objects, and does the same to the caller's.

A transformed function runs on copies. Whatever it sets there is an `Edit`: a variable's value, or
an attribute, such as a cache that it makes on first use.
"""

import dataclasses
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx, struct

from policies.errors import PolicyError
from policies.numerics.frozen_array import is_frozen, is_published, quantize
from policies.numerics.scaled_array import as_scaled, is_scaled
from policies.tracing import paths

Path = tuple[Any, ...]  # in a list of objects, so its first key is an index


@dataclasses.dataclass(frozen=True)
class _Node:
    """Stands for a variable or a module, so that one that is in two places stays one."""

    path: Path


@dataclasses.dataclass(frozen=True)
class _Array:
    dtype: Any


class Edit(struct.PyTreeNode):
    """One assignment; or with a `path` that is new, the making of a variable or a module.

    Attributes:
      arrays: the arrays in the new value.
      path: the path of the variable or the module.
      attribute: the module's attribute that is set; None for a variable's value.
      structure: the pytree structure of the new value; None if the attribute is deleted.
      leaves: its leaves, which are Python values and stand-ins for arrays and existing nodes.
      is_param: whether it sets the value of an `nnx.Param`.
      changes_dtype: whether it gives a variable arrays of other dtypes.
    """

    arrays: list[Any]
    path: Path = struct.field(pytree_node=False)
    attribute: str | None = struct.field(pytree_node=False)
    structure: Any = struct.field(pytree_node=False, default=None)
    leaves: tuple[Any, ...] = struct.field(pytree_node=False, default=())
    is_param: bool = struct.field(pytree_node=False, default=False)
    changes_dtype: bool = struct.field(pytree_node=False, default=False)

    @property
    def name(self) -> str:
        """The path within its object, as `blocks/0/kernel`."""
        return "/".join(map(str, self.path[1:]))


class Snapshot:
    """The contents of NNX objects at one time."""

    def __init__(self, objects: Sequence[Any]) -> None:
        self._nodes = _nodes(objects)
        self._paths = {id(node): path for path, node in self._nodes.items()}
        self._before = {path: _contents(node) for path, node in self._nodes.items()}

    def edits(self) -> list[Edit]:
        """What has been set since."""
        found: list[Edit] = []
        for path, node in self._nodes.items():
            before, now = self._before[path], _contents(node)
            found += [Edit([], path, key) for key in before if key not in now]
            for key, (leaves, structure) in now.items():
                old, old_structure = before.get(key, ([], structure))
                if key in before and structure == old_structure and all(map(_is_same, leaves, old)):
                    continue
                edit = self._edit(path, key, leaves, structure, found)
                retyped = key is None and any(map(_differ_in_dtype, leaves, old))
                is_param = isinstance(node, nnx.Param)
                found.append(edit.replace(is_param=is_param, changes_dtype=retyped))
        return found

    def _edit(
        self, path: Path, key: str | None, leaves: list[Any], structure: Any, found: list[Edit]
    ) -> Edit:
        """The edit that sets these leaves. Those that make its new nodes are added to `found`."""

        def stand_in(leaf: Any) -> Any:
            if not is_node(leaf):
                return _Array(leaf.dtype) if paths.is_array(leaf) else leaf
            if id(leaf) not in self._paths:
                # A new node gets a negative index, which no existing path has.
                self._paths[id(leaf)] = new = (-len(self._paths),)
                parts, tree = jax.tree.flatten(leaf, lambda x: x is not leaf and is_node(x))
                if any(part is leaf for part in parts):
                    raise PolicyError(
                        f"the call makes a {type(leaf).__name__}, which is no pytree; "
                        "make it in __init__, or drop pytree=False"
                    )
                found.append(self._edit(new, None, parts, tree, found))
            return _Node(self._paths[id(leaf)])

        arrays = list(filter(paths.is_array, leaves))
        return Edit(arrays, path, key, structure, tuple(map(stand_in, leaves)))


def apply(
    edits: Sequence[Edit],
    objects: Sequence[Any],
    choose: Callable[[Any, Any], Any] = lambda new, old: new,
) -> None:
    """Makes `edits` on `objects`. A value that keeps its structure gets `choose(new, old)`."""
    nodes = _nodes(objects) if edits else {}
    for edit in edits:
        if edit.path not in nodes:
            nodes[edit.path] = _value(edit, nodes)
            continue
        node, key = nodes[edit.path], edit.attribute
        if key is not None and edit.structure is None:
            delattr(node, key)
            continue
        new = _value(edit, nodes)
        old = node.get_raw_value() if key is None else vars(node).get(key)
        if is_frozen(old):
            raise PolicyError(
                f"the call assigns the parameter {edit.name!r}, which is frozen in {old.held_as}; "
                f"keep it as it is with overrides={{{edit.name!r}: {{'frozen': None}}}}"
            )
        if edit.is_param and paths.is_float(old):
            new = stored_like(old, new)
            if old.dtype.itemsize < 4:
                warnings.warn(f"the call assigns {rounded_away(edit.name, old)}", stacklevel=2)
        if (key is None or paths.is_array(old)) and jax.tree.structure(old) == edit.structure:
            new = jax.tree.map(choose, new, old)
        if key is None:
            node.set_raw_value(new)
        else:
            is_data = any(isinstance(leaf, _Array | _Node) for leaf in edit.leaves)
            setattr(node, key, nnx.data(new) if is_data else new)


def rounded_away(name: str, weight: Any) -> str:
    """The end of the message about assigning to a narrow parameter."""
    return (
        f"the parameter {name!r}, and rounding that to {weight.dtype} loses small changes; "
        f"store it in float32 with overrides={{{name!r}: {{'param_dtype': 'float32'}}}}"
    )


def stored_like(old: Any, value: Any) -> Any:
    """`value` in the dtype of the weight `old`, and scaled or quantized if that is."""
    if is_published(old):
        raise PolicyError(
            f"a weight that was published in {old.format} can't be set while it is frozen; "
            "include it in prepare's wrt=, which widens it"
        )
    if is_frozen(old):
        return quantize(jnp.asarray(value), old.held_as, old.axis)
    return as_scaled(value, old.dtype) if is_scaled(old) else jnp.asarray(value, old.dtype)


def _value(edit: Edit, nodes: dict[Path, Any]) -> Any:
    arrays = iter(edit.arrays)

    def fill(leaf: Any) -> Any:
        if isinstance(leaf, _Array):  # `scalify` returns every float as float32.
            array = next(arrays)
            return array if array.dtype == leaf.dtype else array.astype(leaf.dtype)
        return nodes[leaf.path] if isinstance(leaf, _Node) else leaf

    return edit.structure.unflatten(map(fill, edit.leaves))


def _contents(node: Any) -> dict[str | None, Any]:
    """A variable's value, or each attribute of a module, flattened as far as other nodes."""
    if paths.is_variable(node):
        return {None: jax.tree.flatten(node.get_raw_value())}
    # Flax keeps its own bookkeeping in the attributes that start with `_pytree__`.
    own = {k: v for k, v in vars(node).items() if not k.startswith("_pytree__")}
    return {key: jax.tree.flatten(value, is_node) for key, value in own.items()}


def is_node(value: object) -> bool:
    return isinstance(value, nnx.Variable | nnx.Pytree)


def _nodes(objects: Sequence[Any]) -> dict[Path, Any]:
    """Each variable and module once, by the first of its paths."""
    found: dict[int, Any] = {}
    for path, node in nnx.iter_graph(list(objects), graph=True):
        if is_node(node):
            found.setdefault(id(node), (path, node))
    return dict(found.values())


def _is_same(new: Any, old: Any) -> bool:
    if new is old or paths.is_array(new) or is_node(new):
        return new is old
    return type(new) is type(old) and (new == old) is True


def _differ_in_dtype(new: Any, old: Any) -> bool:
    return paths.is_float(new) and paths.is_float(old) and new.dtype != old.dtype
