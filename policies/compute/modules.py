"""Makes NNX modules follow a policy when called, each inside a named scope with its path.

Python looks `__call__` up on the class, so each module gets a subclass of its own class. The
policy is a static attribute, which makes it part of `jit`'s cache key.
"""

import contextlib
import dataclasses
import functools
import inspect
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from flax import linen, nnx

from policies.errors import PolicyError
from policies.scaling import normalization
from policies.spec import Spec
from policies.tracing import Function, paths

Model = TypeVar("Model", bound=nnx.Module)
Transform = Callable[[Spec, Callable[..., Any]], Callable[..., Any]]  # runs a call under a policy

_ATTRIBUTE = "_precision"
_METHODS = ("__call__", "attend")

# The policy that is now tracing a function. It covers all that the function calls, so nested
# modules need no transform of their own. JAX makes this part of `jit`'s cache key.
tracing = jax.make_user_context(None)


@dataclasses.dataclass(frozen=True)
class Binding:
    """What is attached to a module under a policy: its path, the policy, and how to apply it."""

    path: str = ""
    policy: Spec | None = None
    transform: Transform | None = None  # None inside a function that the policy is tracing


def copy_under(policy: Spec, model: Model, transform: Transform) -> Model:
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
    names = bind(copy, policy, "", transform)
    policy.check_patterns([*names, *paths.weight_names(nnx.state(copy, nnx.Param))])
    return copy


def bind(model: object, policy: Spec, prefix: str, transform: Transform | None = None) -> list[str]:
    """Attaches a `Binding` to every module of `model`, in place, and returns their paths."""
    names = []
    for path, module in list(nnx.iter_graph(model, graph=True)):
        if isinstance(module, nnx.Module) and callable(module):
            names.append("/".join(filter(None, [prefix, *map(str, path)])))
            if _ATTRIBUTE not in vars(module):
                object.__setattr__(module, "__class__", _policy_subclass(type(module)))
            setattr(module, _ATTRIBUTE, Binding(names[-1], policy, transform))
    return names


def linen_norms(policy: Spec) -> contextlib.AbstractContextManager[Any]:
    """While entered, Linen's norms get the scale rule that NNX's get when they are bound."""

    def intercept(method: Function, args: Any, kwargs: Any, context: Any) -> Any:
        is_norm = context.method_name == "__call__" and _is_norm(context.module)
        return (normalization(method) if is_norm else method)(*args, **kwargs)

    return linen.intercept_methods(intercept) if policy.propagates else contextlib.nullcontext()


def _is_norm(module: object) -> bool:
    """Whether `module` is a normalization. It goes by class name, to include a user's RMSNorm."""
    name = type(module).__name__
    return name.endswith("Norm") and name not in ("WeightNorm", "SpectralNorm")


def binding_of(module: object) -> Binding:
    return vars(module).get(_ATTRIBUTE, Binding())


@functools.cache
def _policy_subclass(base: type) -> type:
    """A subclass of `base` whose `__call__` and `attend` follow the module's `Binding`."""
    methods = {
        name: _method(f) for name in _METHODS if inspect.isfunction(f := getattr(base, name, None))
    }
    namespace = {**methods, "__module__": base.__module__, "__doc__": base.__doc__}
    options = {} if getattr(base, "_pytree__is_pytree", True) else {"pytree": False}
    return type(base)(base.__name__, (base,), namespace, **options)


def _method(original: Function) -> Any:
    @functools.wraps(original)
    def method(self: nnx.Module, *args: object, **kwargs: object) -> Any:
        binding = binding_of(self)
        if binding.policy and binding.transform and tracing.value != binding.policy:
            return binding.transform(binding.policy, method)(self, *args, **kwargs)
        call: Any = functools.partial(original, self)
        if binding.policy is not None and binding.policy.propagates and _is_norm(self):
            call = normalization(call)
        with paths.absolute_scope(binding.path):
            return call(*args, **kwargs)

    return method
