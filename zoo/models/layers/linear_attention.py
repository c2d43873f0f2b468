"""Linear attention by the gated delta rule: a mixer whose cache doesn't grow with the text.

Its dense layers follow the policy. Its gates, its convolution and its state are float32, and
their frozen weights aren't quantized. Each text of a packed row starts from an empty state.
"""

from __future__ import annotations

import functools
import math
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx

import policies
from policies import scaling
from zoo.models import options, placement
from zoo.models.config import ModelConfig
from zoo.models.layers import common, delta_rule, loops, mlp
from zoo.models.layers.attention import Context

if TYPE_CHECKING:
    from jaxtyping import Array, Float, Int

# A row is taken in spans of whole chunks. The backward pass keeps one state for each span, and
# computes the span again. A span has about this many of a device's tokens, over all of its rows.
SPAN = 1024
_FEWEST_CHUNKS = 2
_UNIT_EPSILON = 1e-6  # It keeps a query or a key of zeros finite when that is scaled to length 1.


class Recurrent(NamedTuple):
    """Linear attention's cache, in float32.

    Attributes:
      state: `[batch, heads, key width, value width]`.
      tails: the last queries, keys and values before the convolution, each as
        `[batch, heads, taps - 1, width]`.
    """

    state: jax.Array
    tails: tuple[jax.Array, ...]


class Gates(nnx.Module):
    """How strongly each head writes a token, and how much of its state it keeps."""

    def __init__(self, width: int, heads: int, rngs: nnx.Rngs) -> None:
        self.strength = common.linear({"embed": width, "heads": heads}, rngs, bias=False)
        self.step = common.linear({"embed": width, "heads": heads}, rngs)
        for layer in (self.strength, self.step):  # An error in a gate compounds along the row.
            layer.kernel.set_metadata(quantize=False, serve_as="wide")
        # These are Mamba 2's ranges. They give the heads memories of about 1 to 1,000 tokens.
        log_step = rngs.params.uniform((heads,), minval=math.log(0.001), maxval=math.log(0.1))
        rate = rngs.params.uniform((heads,), minval=1, maxval=16)
        self.step.bias = nnx.Param(jnp.log(jnp.expm1(jnp.exp(log_step))), **common.axes("heads"))
        self.log_rate = nnx.Param(jnp.log(rate), **common.axes("heads"))

    def __call__(self, x: jax.Array) -> tuple[jax.Array, jax.Array]:
        """The strengths and the log decays."""
        with policies.in_float32():
            log_decay = -jnp.exp(self.log_rate[...]) * jax.nn.softplus(self.step(x))
            return jax.nn.sigmoid(self.strength(x)), jnp.maximum(log_decay, delta_rule.RESET)


class ShortConv(nnx.Module):
    """The taps of a causal convolution, for each feature of the queries, keys and values."""

    def __init__(self, taps: int, sizes: list[int], rngs: nnx.Rngs) -> None:
        bound, axes = taps**-0.5, common.axes("taps", "heads")
        self.query, self.key, self.value = (
            nnx.Param(rngs.params.uniform((taps, size), minval=-bound, maxval=bound), **axes)
            for size in sizes
        )


class LinearAttention(nnx.Module):
    """Gated DeltaNet. It takes the place of `Attention`, as a `Parts.mixer`."""

    def __init__(self, config: ModelConfig, rngs: nnx.Rngs, *, out_std: float) -> None:
        self.config, shapes = config, options.linear_shapes(config)
        sizes, (heads, value_width) = [math.prod(shape) for shape in shapes], shapes[-1]
        self.query, self.key, self.value, self.out_gate = (
            common.linear({"embed": config.width, "heads": size}, rngs, bias=False)
            for size in (*sizes, sizes[-1])
        )
        self.conv = ShortConv(config.linear_taps, sizes, rngs)
        self.gates = Gates(config.width, heads, rngs)
        self.scale = nnx.Param(jnp.ones(value_width), **common.axes("head_width"))
        outward = {"heads": sizes[-1], "embed": config.width}
        self.out = common.linear(outward, rngs, bias=False, std=out_std)

    def __call__(
        self,
        x: Float[Array, "batch length embed"],
        dropout_key: jax.Array | None,
        context: Context,
        cache: Recurrent | None = None,
    ) -> tuple[jax.Array, Recurrent | None]:
        config, (batch, length, _) = self.config, x.shape
        inputs: tuple[Any, ...] = (
            *loops.in_tiles(self._project, config, x),
            jnp.broadcast_to(context.positions, (batch, length)),
            # Without a cache, padding is a text of its own, which no other text sees.
            None if cache is None else context.is_token,
        )
        mix = functools.partial(_mix, config, common.compute_dtype(self), self._taps(batch))
        start = self.empty_cache(batch, length) if cache is None else cache
        if length == 1:
            end, mixed = mix(start, *inputs)
        else:
            end, mixed = loops.scan_blocks(mix, _span(batch, length), start, *inputs)
        return loops.in_tiles(self._merge, config, x, mixed), None if cache is None else end

    def empty_cache(self, batch: int, capacity: int) -> Recurrent:
        """One layer's cache, which is the same for any `capacity`."""
        shapes, held = options.linear_shapes(self.config), self.config.linear_taps - 1
        (_, key_width), _, (heads, value_width) = shapes
        tails = tuple(jnp.zeros((batch, n, held, width), jnp.float32) for n, width in shapes)
        return Recurrent(jnp.zeros((batch, heads, key_width, value_width), jnp.float32), tails)

    def _project(self, x: jax.Array) -> tuple[Any, Any]:
        """The queries, keys and values before the convolution, and the two gates."""
        features = tuple(layer(x) for layer in (self.query, self.key, self.value))
        return jax.tree.map(_split_by_head, (features, self.gates(x)))

    def _taps(self, batch: int) -> list[jax.Array]:
        """The convolution's taps, as `[batch, taps, features]`.

        With a copy for each row, devices sum their gradients after the loop over spans, and not in
        every step of it.
        """
        kernels = (self.conv.query[...], self.conv.key[...], self.conv.value[...])
        return [_split_by_head(jnp.broadcast_to(x, (batch, *x.shape))) for x in kernels]

    def _merge(self, x: jax.Array, mixed: jax.Array) -> jax.Array:
        scaled = mixed.reshape(*x.shape[:2], -1, len(self.scale)) * self.scale[...]
        gate = mlp.activate("silu", _split_by_head(self.out_gate(x)))
        return self.out(_split_by_head(scaled.reshape(gate.shape) * gate))


def _split_by_head(x: jax.Array) -> jax.Array:
    return placement.constrain(x, "batch", "length", "heads")


def _span(rows: int, length: int) -> int:
    """How many tokens of each row to take at a time."""
    if jax.export.is_symbolic_dim(rows) or jax.export.is_symbolic_dim(length):
        return _FEWEST_CHUNKS * delta_rule.CHUNK
    if length <= delta_rule.CHUNK:
        return length
    if (where := placement.current.value) is not None:
        rows = math.ceil(rows / where.ways("batch"))
    chunks = math.ceil(length / delta_rule.CHUNK)
    spans = math.ceil(chunks / max(SPAN // (rows * delta_rule.CHUNK), _FEWEST_CHUNKS))
    return math.ceil(chunks / spans) * delta_rule.CHUNK


def _mix(
    config: ModelConfig,
    dtype: str,
    taps: list[jax.Array],
    cache: Recurrent,
    features: tuple[jax.Array, ...],
    gates: tuple[jax.Array, jax.Array],
    positions: Int[Array, "batch length"],
    is_token: jax.Array | None,
) -> tuple[Recurrent, Float[Array, "batch length features"]]:
    """One span, from its projections to each head's normalized result, which has `dtype`."""
    # Scale propagation can't predict what comes out of a recurrence, so it measures the gradients.
    measured = functools.partial(scaling.rescale, norm=None, gradient="l2")
    taps, features, gates = jax.tree.map(measured, (taps, features, gates))
    with policies.in_float32():
        count = None if is_token is None else is_token.sum(1)
        convolve = functools.partial(_convolve, positions=positions, count=count)
        convolved, tails = zip(*map(convolve, taps, cache.tails, features), strict=True)
        query, key, value = map(mlp.ACTIVATIONS[config.activation_name], convolved)
        strength, log_decay = (gate.mT for gate in gates)
        log_decay = jnp.where(positions[:, None] == 0, delta_rule.RESET, log_decay)
        if is_token is not None:
            strength, log_decay = (x * is_token[:, None] for x in (strength, log_decay))
        # A GPU's compiler tries to fuse a norm with all that surrounds it. Without these barriers,
        # its search for that kernel's tiles takes many minutes.
        query, key = map(_unit, jax.lax.optimization_barrier((query, key)))
        query, key = jax.lax.optimization_barrier((query * query.shape[-1] ** -0.5, key))
        tokens = delta_rule.Tokens(query, key, value, strength, log_decay)
        state, mixed = delta_rule.run(cache.state, tokens)
        mixed = jax.lax.optimization_barrier(mixed)
        mixed *= jax.lax.rsqrt(jnp.square(mixed).mean(-1, keepdims=True) + config.epsilon)
    mixed = scaling.set_scale(mixed, 1).astype(dtype).swapaxes(1, 2).reshape(features[-1].shape)
    cache = jax.tree.map(
        lambda x: placement.constrain(x, "batch", "heads", "rows", "columns"),
        Recurrent(state, tails),
    )
    return cache, _split_by_head(mixed)


def _convolve(
    taps: Float[Array, "batch taps features"],
    tail: Float[Array, "batch heads held width"],
    x: Float[Array, "batch length features"],
    positions: Int[Array, "batch length"],
    count: Int[Array, " batch"] | None,
) -> tuple[Float[Array, "batch heads length width"], jax.Array]:
    """The convolution within each text, and the tail after each row's first `count` tokens."""
    _, heads, held, width = tail.shape
    taps, x = (y.reshape(*y.shape[:2], heads, width).swapaxes(1, 2) for y in (taps, x))
    joined, length = jnp.concatenate([tail, x], axis=2), x.shape[2]

    def term(tap: int) -> jax.Array:
        is_same_text = (positions >= held - tap)[:, None, :, None]
        earlier = jax.lax.slice_in_dim(joined, tap, tap + length, axis=2)
        return earlier * is_same_text * taps[:, :, tap : tap + 1]

    if count is None:
        tail = jax.lax.slice_in_dim(joined, length, length + held, axis=2)
    else:
        last = functools.partial(jax.lax.dynamic_slice_in_dim, slice_size=held, axis=1)
        tail = jax.vmap(last)(joined, count)
    return functools.reduce(jnp.add, map(term, range(held + 1))), tail


def _unit(x: jax.Array) -> jax.Array:
    return x * jax.lax.rsqrt(jnp.square(x).sum(-1, keepdims=True) + _UNIT_EPSILON)
