"""Names for parameters and program scopes, and the patterns that select them."""

import collections
import fnmatch
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from flax.linen import fp8_ops
from jax.tree_util import KeyPath

from policies.numerics import is_encoded
from policies.tracing import depths

PyTree = Any
ModelOrParams: TypeAlias = nnx.Module | PyTree
Function: TypeAlias = Callable[..., PyTree]

_BOX = jax.tree_util.GetAttrKey("value")  # NNX Variables and Linen's Partitioned
_SCALED_FIELDS = (jax.tree_util.GetAttrKey("data"), jax.tree_util.GetAttrKey("scale"))
_COLLECTIONS = frozenset({"batch_stats", "cache", "constants", "state", "stats"})
_ABSOLUTE = "path:"
_TRANSFORM = re.compile(r"\w+\(|\)")


def name_of(path: Sequence[object]) -> str:
    """A pytree path as `blocks/0/mlp/kernel`."""
    keys = list(path)
    box = len(keys) - 1
    while box >= 0 and keys[box] in _SCALED_FIELDS:  # A scale may have a scale of its own.
        box -= 1
    if box >= 0 and keys[box] == _BOX:
        del keys[box]
    return jax.tree_util.keystr(tuple(keys), simple=True, separator="/")


def matches(pattern: str, name: str) -> bool:
    """Whether the glob `pattern` matches a run of whole components of `name`.

    A stack's name counts only for a depth in `pattern`, so cutting a stack changes no other match.
    """
    return _matches_glob(pattern, depths.uncut(name)) or any(
        _matches_glob(_blanked(depth), _blanked(place)) and depths.selects(depth[0], place[0])
        for depth in depths.DEPTH.finditer(pattern)
        for place in depths.DEPTH.finditer(name)
    )


def depths_below(path: str, patterns: Sequence[str]) -> tuple[str, ...]:
    """The depths that `patterns` name directly below the module at `path`."""
    found = [depth for pattern in patterns for depth in depths.DEPTH.finditer(pattern)]
    below = {d[0] for d in found if _matches_glob(d.string[: d.start()] + "#", f"{path}/#")}
    return tuple(sorted(below))


def _matches_glob(pattern: str, name: str) -> bool:
    return fnmatch.fnmatchcase(f"/{name}/", f"*/{pattern.strip('/')}/*")


def _blanked(found: re.Match[str]) -> str:
    """The text that was searched, with `#` in place of what was found."""
    return f"{found.string[: found.start()]}#{found.string[found.end() :]}"


def owners(
    state: PyTree, names: Collection[str], is_leaf: Callable[[Any], bool]
) -> list[str | None]:
    """For each leaf of an optimizer's state, the parameter that it belongs to, or None.

    The state holds copies of the parameters' tree, so a leaf's path ends in its parameter's path.
    If several suffixes name parameters, as `w` and `mu/w` may, the most complete copy wins.
    `optax.tree_map_params` would need the optimizer, which `state_shardings` and `full_precision`
    aren't given, and it fails under `optax.flatten`.
    """
    # A mask leaves an empty node in place of a parameter, or of a whole branch.
    nodes = jax.tree.leaves_with_path(state, is_leaf=lambda x: is_leaf(x) or _is_empty(x))
    splits = [name.split("/") for name in names]
    branches = {"/".join(parts[:end]) for parts in splits for end in range(1, len(parts) + 1)}
    endings = [{path[:i]: name_of(path[i:]) for i in range(len(path) + 1)} for path, _ in nodes]
    size = collections.Counter(
        root for found in endings for root, ending in found.items() if ending in branches
    )

    def owner(found: dict[Any, str]) -> str | None:
        roots = [root for root, ending in found.items() if ending in names]
        return found[max(roots, key=size.__getitem__)] if roots else None

    return [
        owner(found)
        for found, (_, node) in zip(endings, nodes, strict=True)
        if is_leaf(node) or not _is_empty(node)
    ]


def _is_empty(node: object) -> bool:
    return node is None or (isinstance(node, tuple) and not node)


def is_collection(name: str, more: Collection[str] = ()) -> bool:
    """Whether `name` lies in one of Linen's usual collections of state, or in one of `more`."""
    return not _COLLECTIONS.union(more).isdisjoint(name.split("/")[:-1])


def is_overwritten(name: str) -> bool:
    """Whether `name` is Linen state whose gradient is its next value, such as an fp8 scale."""
    return name.startswith(f"{fp8_ops.OVERWRITE_WITH_GRADIENT}/")


def is_array(leaf: object) -> bool:
    return isinstance(leaf, jax.Array | np.ndarray | np.generic)


def is_float(leaf: Any) -> bool:
    return hasattr(leaf, "dtype") and jnp.issubdtype(leaf.dtype, jnp.floating)


def is_inexact(leaf: Any) -> bool:
    """Whether `leaf` is a float or a complex number, and so can have a derivative."""
    return hasattr(leaf, "dtype") and jnp.issubdtype(leaf.dtype, jnp.inexact)


def is_variable(node: object) -> bool:
    return isinstance(node, nnx.Variable)


def variables(tree: PyTree) -> dict[str, nnx.Variable[Any]]:
    """The NNX Variables in `tree` by path, with their metadata."""
    nodes = jax.tree.leaves_with_path(tree, is_leaf=lambda x: is_variable(x) or is_encoded(x))
    return {name_of(path): node for path, node in nodes if is_variable(node)}


def unbox(tree: PyTree) -> PyTree:
    """`tree` with each NNX Variable replaced by its value."""
    return jax.tree.map(lambda x: x.get_value() if is_variable(x) else x, tree, is_leaf=is_variable)


def map_weights(
    on_weight: Callable[[str, Any], Any],
    params: PyTree,
    otherwise: Callable[[Any], Any] = lambda leaf: leaf,
) -> PyTree:
    """Maps `on_weight(name, leaf)` over the weights in `params`, and `otherwise` over the rest.

    The weights are the floating-point leaves; in Linen's variables, only those under `params`.
    """
    is_variables = isinstance(params, Mapping) and not isinstance(params, nnx.State)
    prefix = "params/" if is_variables and "params" in params else ""

    def visit(path: KeyPath, leaf: Any) -> Any:
        name = name_of(path)
        if is_float(leaf) and f"{name}/".startswith(prefix):
            return on_weight(name, leaf)
        return otherwise(leaf)

    return jax.tree.map_with_path(visit, params, is_leaf=is_encoded)


def by_name(tree: PyTree) -> dict[str, Any]:
    """The leaves of `tree` by path. A `ScaledArray` or `FrozenArray` is one leaf."""
    return {name_of(path): x for path, x in jax.tree.leaves_with_path(tree, is_leaf=is_encoded)}


def weights(params: PyTree) -> dict[str, Any]:
    """The weights in `params` by path, without its other leaves."""
    return by_name(map_weights(lambda _, weight: weight, params, lambda _: None))


def weight_names(params: PyTree) -> list[str]:
    return jax.tree.leaves(map_weights(lambda name, _: name, params, lambda _: None))


def absolute_scope(name: str) -> Any:
    """A named scope that stands for the whole path `name`, whatever scopes surround it."""
    return jax.named_scope(_ABSOLUTE + name)


def scope_of(name_stack: str) -> str:
    """The path that a JAX name stack stands for, without wrappers such as `jvp(...)`."""
    scopes = _TRANSFORM.sub("", name_stack).rpartition(_ABSOLUTE)[2]
    return "/".join(filter(None, scopes.split("/")))
