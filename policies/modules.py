"""Makes NNX modules follow a policy when called, and show their path to JAX.

Python looks `__call__` up on the class, so each module gets a subclass of its own class. The
policy is a static attribute, which makes it part of `jit`'s cache key.
"""

import dataclasses
import functools
from typing import TYPE_CHECKING, Any, TypeVar

import jax
import jax.numpy as jnp
from flax import nnx

from policies import paths
from policies.errors import PolicyError

if TYPE_CHECKING:
    from policies.policy import Policy

Model = TypeVar("Model", bound=nnx.Module)

_ATTRIBUTE = "_precision"


@dataclasses.dataclass(frozen=True)
class Binding:
    """A module's path, and its policy; no policy inside a function that a policy is tracing."""

    path: str
    policy: "Policy | None"


def copy_under(policy: "Policy", model: Model) -> Model:
    """A copy of `model`, with arrays of its own, whose calls follow `policy`."""
    if not isinstance(model, nnx.Module):
        raise PolicyError(
            f"expected an nnx.Module, not {type(model).__name__}; "
            "for Linen and pytrees use policy.cast, policy.wrap and policy.transform"
        )
    graphdef, state = nnx.split(model, graph=True)
    # Shared buffers would be deleted under the original when a step donates the copy's.
    state = jax.tree.map(lambda leaf: jnp.copy(leaf) if paths.is_array(leaf) else leaf, state)
    copy = nnx.merge(graphdef, state, copy=True)
    names = bind(copy, policy, prefix="")
    policy.check_patterns([*names, *paths.weight_names(nnx.state(copy, nnx.Param))])
    return copy


def bind(model: Any, policy: "Policy | None", prefix: str) -> list[str]:
    """Binds every module of `model` in place, and gives their paths."""
    names = []
    for path, module in list(nnx.iter_graph(model, graph=True)):
        if isinstance(module, nnx.Module) and callable(module):
            names.append("/".join(filter(None, [prefix, *map(str, path)])))
            if _ATTRIBUTE not in vars(module):
                object.__setattr__(module, "__class__", _following(type(module)))
            setattr(module, _ATTRIBUTE, Binding(names[-1], policy))
    return names


def path_of(module: Any) -> str:
    """Where `module` sits in the model that it was prepared with."""
    return _binding(module).path


def is_bound(module: Any, policy: "Policy") -> bool:
    """Whether `module` is part of a model that was prepared under `policy`."""
    return _binding(module).policy == policy


def _binding(module: Any) -> Binding:
    return vars(module).get(_ATTRIBUTE, Binding("", None))


@functools.cache
def _following(base: Any) -> type:
    @functools.wraps(base.__call__)
    def __call__(self: Any, *args: Any, **kwargs: Any) -> Any:  # noqa: N807
        binding = _binding(self)
        if binding.policy is not None:
            return binding.policy.transform(__call__)(self, *args, **kwargs)
        with paths.absolute_scope(binding.path):
            return base.__call__(self, *args, **kwargs)

    namespace = {"__call__": __call__, "__module__": base.__module__, "__doc__": base.__doc__}
    options = {} if getattr(base, "_pytree__is_pytree", True) else {"pytree": False}
    return type(base)(base.__name__, (base,), namespace, **options)
