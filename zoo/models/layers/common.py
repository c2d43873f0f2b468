"""Dense layers, embeddings, norms, dropout and the head."""

import functools
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from flax import nnx

from policies.extend import binding_of
from zoo.errors import UserError
from zoo.models import placement
from zoo.models.config import ModelConfig
from zoo.models.placement import constrain

INIT_STD = 0.02
Layer = TypeVar("Layer", nnx.Linear, nnx.Embed)


def axes(*names: str) -> dict[str, Any]:
    """Metadata that names a parameter's axes. The trainer maps them to a mesh; a model has none."""
    # By its shape, a policy would take a stack of vectors, or a convolution's taps, for a matrix.
    is_matrix = len(unstacked(names)) > 1 and "taps" not in names
    role = _served_role(names) if is_matrix else "never"
    return {"out_sharding": names, "eager_sharding": False, "quantize": is_matrix, "serve_as": role}


def _served_role(names: tuple[str, ...]) -> str:
    """What a matrix with these axes is to `Policy.serving`."""
    if "rank" in names:
        return "never"
    if not {"position", "segment", "choices", "classes"}.isdisjoint(names):
        return "wide"
    if "vocabulary" in names:
        return "head" if names[-1] == "vocabulary" else "embedding"
    return "matrix"


def served_as(role: str, layer: Layer) -> Layer:
    """Gives the matrix of `layer` another role under `Policy.serving` than its axes imply."""
    (layer.embedding if isinstance(layer, nnx.Embed) else layer.kernel).set_metadata(serve_as=role)
    return layer


def unstacked(names: Iterable[str]) -> list[str]:
    """Of a parameter's axes, those that one expert of one layer has."""
    return [name for name in names if name not in ("layers", "experts")]


def axes_of(param: nnx.Variable[Any]) -> tuple[str, ...]:
    return tuple(param.get_metadata()["out_sharding"])


def compute_dtype(module: nnx.Module) -> str:
    """The dtype that `module` computes in, under the policy that was applied to it."""
    binding = binding_of(module)
    return binding.policy.at(binding.path).compute_dtype if binding.policy else "float32"


def shares_scales(module: nnx.Module) -> bool:
    """Whether the policy that was applied to `module` may scale several tokens as one tensor."""
    policy = binding_of(module).policy
    return policy is not None and bool(policy.recipes or policy.propagates)


class Dense(nnx.Linear):
    lora: Any = None  # an `Adapter`, if `lora.adapt` gave it one

    def __call__(self, inputs: jax.Array, out_sharding: Any = None) -> jax.Array:
        outputs = _on_flat_tokens(super().__call__, inputs)
        return outputs if self.lora is None else outputs + _on_flat_tokens(self.lora, inputs)


class Embed(nnx.Embed):
    lora: Any = None  # `Rows`, if `lora.adapt` gave it some

    def __call__(self, inputs: jax.Array, out_sharding: Any = None) -> jax.Array:
        outputs = super().__call__(inputs)
        return outputs if self.lora is None else outputs + self.lora.looked_up(inputs)

    def attend(
        self, query: jax.Array, out_sharding: Any = None, *, table_first: bool = False
    ) -> jax.Array:
        if table_first:
            # Without the barrier, XLA would swap the operands back to spare the transpose.
            logits = jax.lax.optimization_barrier(self.embedding[...] @ query.T).T
        else:
            logits = super().attend(query)
        return logits if self.lora is None else logits + self.lora(query)


def _on_flat_tokens(product: Callable[[jax.Array], jax.Array], x: jax.Array) -> jax.Array:
    """Runs `product` with the batch and length axes merged.

    With both axes, a CPU makes a transposed copy for each weight's gradient.
    """
    return product(x.reshape(-1, x.shape[-1])).reshape(*x.shape[:-1], -1)


def linear(
    sizes: dict[str, int], rngs: nnx.Rngs, *, bias: bool = True, std: float = INIT_STD
) -> nnx.Linear:
    """A dense layer from the first axis in `sizes` to the second."""
    (first, inputs), (second, outputs) = sizes.items()
    return Dense(
        inputs,
        outputs,
        use_bias=bias,
        kernel_init=nnx.initializers.normal(std),
        kernel_metadata=axes(first, second),
        bias_metadata=axes(second),
        rngs=rngs,
    )


def embedding(name: str, count: int, width: int, rngs: nnx.Rngs) -> nnx.Embed:
    init = nnx.initializers.normal(INIT_STD)
    return Embed(
        count, width, embedding_init=init, embedding_metadata=axes(name, "embed"), rngs=rngs
    )


def token_embedding(config: ModelConfig, rngs: nnx.Rngs) -> nnx.Embed:
    """The table of tokens. If the head is tied to it, it is served as a head is."""
    table = embedding("vocabulary", config.vocabulary, config.width, rngs)
    return served_as("head", table) if config.tied_head else table


def layer_norm(config: ModelConfig, rngs: nnx.Rngs, *, bias: bool = True) -> nnx.LayerNorm:
    return nnx.LayerNorm(
        config.width,
        epsilon=config.epsilon,
        use_bias=bias,
        use_fast_variance=False,
        scale_metadata=axes("embed"),
        bias_metadata=axes("embed"),
        rngs=rngs,
    )


def rms_norm(config: ModelConfig, rngs: nnx.Rngs, *, per_head: bool = False) -> nnx.RMSNorm:
    axis, size = normed_axis(config, per_head)
    return nnx.RMSNorm(size, epsilon=config.epsilon, scale_metadata=axes(axis), rngs=rngs)


def normed_axis(config: ModelConfig, per_head: bool) -> tuple[str, int]:
    """The name and the size of the axis that a norm runs over."""
    return ("head_width", config.head_width) if per_head else ("embed", config.width)


def check_length(config: ModelConfig, length: int) -> None:
    """Refuses a sequence longer than the position table: a lookup past its end gives NaN."""
    if config.positions == "learned" and length > config.max_length:
        raise UserError(f"the model has {config.max_length} positions, not {length}; give fewer")


def dropout(x: jax.Array, rate: float, key: jax.Array | None, site: int) -> jax.Array:
    """Dropout, if there is a `key`. Calls that share a key each pass their own `site` number."""
    if key is None or not rate:
        return x
    keep = jax.random.bernoulli(jax.random.fold_in(key, site), 1 - rate, x.shape)
    return jnp.where(keep, x / (1 - rate), 0)


def scaled(x: jax.Array, factor: float) -> jax.Array:
    """`x * factor`, with no operation for a factor of 1."""
    return x if factor == 1 else x * factor


def stream(x: jax.Array) -> jax.Array:
    """Shards the residual stream: split along the batch, and replicated over the tensor axis."""
    return constrain(x, "batch", "length", "embed")


class Head(nnx.Module):
    """The output layer. It is a module even when tied, so that a policy's override can name it."""

    def __init__(self, config: ModelConfig, rngs: nnx.Rngs) -> None:
        sizes = {"embed": config.width, "vocabulary": config.vocabulary}
        self.dense = None if config.tied_head else linear(sizes, rngs, bias=False)
        self.divisor, self.cap = config.logits_scaling, config.logit_softcap

    def __call__(self, x: jax.Array, embed: Any) -> jax.Array:
        if self.dense is None:
            attend = functools.partial(embed.attend, table_first=_is_decoding_on_a_cpu(x))
            logits = _on_flat_tokens(attend, x)
        else:
            logits = self.dense(x)
        logits = scaled(logits, 1 / self.divisor)
        if self.cap:
            logits = self.cap * jnp.tanh(logits / self.cap)
        return constrain(logits, "batch", "length", "vocabulary")


def _is_decoding_on_a_cpu(x: jax.Array) -> bool:
    """Whether `x` is one token in each of several rows, on a CPU.

    A CPU repacks a matmul's second operand. For a whole embedding and so few tokens, that takes as
    long as the product itself.
    """
    where = placement.current.value
    is_on_a_cpu = where is not None and where.device.platform == "cpu"
    return is_on_a_cpu and len(x) > 1 and x.shape[1] == 1
