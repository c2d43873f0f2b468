"""The named scopes that tell `Autocast` how to treat the operations inside them."""

import contextlib
from collections.abc import Iterator

import jax

from policies.tracing import Equation, paths

# Marks a matmul that follows a policy, and is followed by that policy's name. Scopes survive
# differentiation, so the report finds them in the backward pass too.
MATMUL = "policy_matmul"
NESTED = "nested_policy"  # a call under another policy, which has chosen its dtypes already
FLOAT32 = "in_float32"
WIDE_FORWARD = "wide_forward"
TANGENT = "on_tangents"  # work in a `custom_jvp` rule that JAX must be able to transpose
SAVED = "saved_activation"  # rounds or packs a value that the backward pass will read
CAST = "to_compute_dtype"  # an operation whose result takes the compute dtype, whatever it reads
TILES = "over_tiles"  # loops whose steps are parts of the same matmuls
MODEL = "model:"  # as in `model:teacher:`, for a model other than the first


@contextlib.contextmanager
def in_float32() -> Iterator[None]:
    """Keeps an expression in float32 under any policy, in both passes.

    Use it inside a model or a loss, as a `with` block or as the decorator `@in_float32()`. Matmuls
    in it ask for full precision, and read weights as they are stored: float32 master weights
    whole, and of a pair the high word. It does nothing without a policy.

    Returns:
      The context manager.

    Examples:
      >>> import jax.numpy as jnp, policies
      >>> def route(params, x):
      ...     with policies.in_float32():
      ...         return x @ params["router"]
      >>> policy = policies.get("mixed_bf16")
      >>> policy.transform(route)({"router": jnp.array([[257.0]])}, jnp.ones(1)).tolist()
      [257.0]
    """
    with jax.named_scope(FLOAT32):
        yield


@contextlib.contextmanager
def wide_forward() -> Iterator[None]:
    """Runs the forward pass of quantized matmuls in the compute dtype. Their backward pass stays.

    Most of what 4-bit matmuls cost a run comes from the forward pass, and a few last steps with a
    wide one win much of that back. Use it inside a loss, as a `with` block or as the decorator
    `@wide_forward()`. The policy and the optimizer's state stay as they are.

    Returns:
      The context manager.

    Examples:
      >>> import jax.numpy as jnp, policies
      >>> def layer(params, x):
      ...     return x @ params["w"]
      >>> policy, params = policies.Policy(fp8=policies.Fp8()), {"w": jnp.array([[17.0]])}
      >>> late = policies.wide_forward()(layer)
      >>> [policy.transform(fn)(params, jnp.ones(1)).item() for fn in (layer, late)]
      [16.0, 17.0]
    """
    with jax.named_scope(WIDE_FORWARD):
        yield


def to_compute_dtype(x: jax.Array, path: str) -> jax.Array:
    """`x` in the compute dtype of the module at `path`. It does nothing without a policy."""
    with paths.absolute_scope(path), jax.named_scope(CAST):
        return x * 1


@contextlib.contextmanager
def over_tiles() -> Iterator[None]:
    """Says that the loops which start in this block compute whole matmuls a tile at a time.

    Each matmul in them counts once, however many tiles there are. So delayed scaling's state is as
    it would be with no loop. Under a scan the tiles share a history, and a row of `fp8_rates`.
    """
    with jax.named_scope(TILES):
        yield


def has(name_stack: object, scope: str) -> bool:
    """Whether a name stack has `scope`, inside wrappers such as `jvp(...)` or not."""
    text = str(name_stack)
    return scope in text and scope in text.replace("(", "/").replace(")", "/").split("/")


def reads_stored_weights(eqn: Equation) -> bool:
    """Whether `eqn` must get weights that haven't been rounded to the compute dtype."""
    stack = str(eqn.source_info.name_stack)
    return has(stack, FLOAT32) or has(stack, NESTED)
