"""The compiled programs that generate text, and where their cache lies on the devices.

`read` puts a chunk of each prompt into the cache. `write` is the loop that samples tokens and reads
them back. Both update the cache in place, and are compiled once for each shape of it.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.sharding import Mesh, NamedSharding

from policies.extend import binding_of
from zoo.models import placement
from zoo.models.decoder import Cache, Decoder
from zoo.models.layers.caches import as_bits, is_key_values
from zoo.models.layers.common import shares_scales
from zoo.models.layers.linear_attention import Recurrent
from zoo.models.sampling import Sampling
from zoo.runtime import compiler, meshes

MOST_STEPS = 64  # in one call of `write`
NO_TOKEN, NAN = -1, -2  # what `write` gives for a row that has ended, and for logits with a NaN

_NARROWEST_CHUNK, _FIXED_CHUNK = 16, 64
# About this many tokens of all rows together keep a device's matmuls busy.
_TOKENS_ON_A_CPU, _TOKENS_ON_AN_ACCELERATOR = 128, 512


class Rows(NamedTuple):
    """What `write` needs to know of each row, beside its cache."""

    last: Any  # its last token, which is not in the cache yet; `NO_TOKEN` if it has ended
    key_data: Any  # `[rows, 2]`
    seen: Any  # `[rows, vocabulary]`, true for the tokens that it has; None without a penalty


@dataclasses.dataclass(frozen=True)
class _Static:
    """All that the programs depend on, beside their arrays' shapes.

    Attributes:
      keeps_rows_apart: whether a scale for a whole tensor would let one row change how others are
        rounded. Each row is then a batch of one under `vmap`, and the cache's arrays get a first
        axis of rows. With the rows on another axis, `vmap` would transpose them at each step.
      holds_bits: whether the cache goes through `as_bits`.
    """

    graphdef: Any
    mesh: Mesh
    rows: int
    keeps_rows_apart: bool
    holds_bits: bool


class _WeightsStay(placement.Placement):
    """Leaves activations whole over `fsdp` and `expert`, so that they move and not the weights.

    A training step does the opposite, but one token in each row is far smaller than a weight.
    """

    def spec(self, shape: tuple[int, ...], *axes: str) -> jax.P:
        pairs = zip(axes, super().spec(shape, *axes), strict=True)
        return jax.P(*("data" if axis == "batch" and names else names for axis, names in pairs))


class Decoding:
    """The programs for one model and one number of prompts. The model may hold only shapes."""

    def __init__(self, model: Decoder, prompts: int) -> None:
        graphdef, self._state = nnx.split(model)
        self.mesh, self._config = _mesh_of(self._state), model.config
        # Idle rows are added where that lets the devices share the batch.
        ways = placement.Placement(self.mesh).ways("batch")
        self.rows = prompts if prompts < ways else -(-prompts // ways) * ways
        self._is_on_a_cpu = self.mesh.devices.flat[0].platform == "cpu"
        policy = binding_of(model).policy
        # Scale propagation has no rule for bits.
        holds_bits = self._is_on_a_cpu and not (policy and policy.propagates)
        self._static = _Static(graphdef, self.mesh, self.rows, shares_scales(model), holds_bits)

        cache = _shardings(self._static, self._cache_shapes(1))
        options = compiler.for_inference(self.mesh)
        if self._is_on_a_cpu:
            # A CPU copies each weight out of its stack. This order puts the copy just before its
            # matmul, into one buffer that stays in the processor's cache.
            options["xla_cpu_scheduler_type"] = "CPU_SCHEDULER_TYPE_MEMORY_OPTIMIZED"
        jit = functools.partial(
            jax.jit, static_argnums=0, out_shardings=cache, compiler_options=options
        )
        self._resized = jit(_resized, static_argnames="capacity")
        self._emptied = jit(_emptied, donate_argnames="cache")
        self._read = jit(_read, donate_argnames="cache")
        outputs = cache, meshes.replicated(self.mesh)
        self._write = jit(_write, donate_argnames="cache", out_shardings=outputs)

    def chunk_width(self, longest: int) -> int:
        """How many tokens of each row to read at a time, if the longest has this many to read."""
        if self._static.keeps_rows_apart:
            width = _FIXED_CHUNK  # A chunk's tokens share scales, so other rows must not set it.
        else:
            each = _TOKENS_ON_A_CPU if self._is_on_a_cpu else _TOKENS_ON_AN_ACCELERATOR
            width = power_of_two(min(longest, each, each * self.mesh.size // self.rows))
        return min(max(width, _NARROWEST_CHUNK), self._config.max_length)

    def resized(self, cache: Cache | None, capacity: int) -> Cache:
        """A new cache with room for `capacity` tokens in each row, and with what `cache` holds."""
        return self._resized(self._static, self._state, cache, capacity=capacity)

    def emptied(self, cache: Cache, rows: Any) -> Cache:
        """Empties the rows where `rows` is true. Like `read` and `write`, it uses `cache` up."""
        return self._emptied(self._static, cache, rows)

    def read(self, cache: Cache, tokens: Any, lengths: Any) -> Cache:
        """Adds the first `lengths` of each row's `tokens` to the cache."""
        return self._read(self._static, self._state, cache, tokens, lengths)

    def write(
        self, cache: Cache, rows: Rows, sampling: Sampling, is_stop: Any, first: int, steps: int
    ) -> tuple[Cache, jax.Array]:
        """Samples until every row has ended, or has `steps` more tokens. The cache must have room.

        Args:
          cache: all of each row's text but its last token.
          rows: the rest of their state.
          sampling: the settings.
          is_stop: for each token of the vocabulary, whether it ends a row.
          first: how many tokens were sampled for each row before.
          steps: at most `MOST_STEPS`.

        Returns:
          The cache, and the tokens as `[rows, MOST_STEPS]`. A stop is among them.
        """
        return self._write(self._static, self._state, cache, rows, sampling, is_stop, first, steps)

    def lower(self, capacity: int) -> dict[str, jax.stages.Lowered]:
        """`read`, with its widest chunk, and `write`, for a cache of `capacity`. Nothing runs."""
        shapes = self._cache_shapes(capacity)
        cache = jax.tree.map(
            lambda x, sharding: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding),
            *(shapes, _shardings(self._static, shapes)),
        )
        each, common = np.zeros(self.rows, np.int32), (self._static, self._state, cache)
        chunk = np.zeros((self.rows, self.chunk_width(capacity)), np.int32)
        rows = Rows(each, np.zeros((self.rows, 2), np.uint32), None)
        is_stop = np.zeros(self._config.vocabulary, bool)
        return {
            "read": self._read.lower(*common, chunk, each),
            "write": self._write.lower(*common, rows, Sampling(), is_stop, 0, 1),
        }

    def _cache_shapes(self, capacity: int) -> Cache:
        empty = functools.partial(_resized, self._static, cache=None, capacity=capacity)
        return jax.eval_shape(empty, self._state)


def power_of_two(count: int) -> int:
    """The least power of two that is at least `count`."""
    return 1 << max(count - 1, 0).bit_length()


def _resized(static: _Static, state: Any, cache: Cache | None, capacity: int) -> Cache:
    model = nnx.merge(static.graphdef, state)
    if static.keeps_rows_apart:
        empty = jax.vmap(lambda: model.empty_cache(1, capacity), axis_size=static.rows)()
    else:
        empty = model.empty_cache(static.rows, capacity)
    if static.holds_bits:
        empty = as_bits(empty)
    if cache is None:
        return empty

    def filled(new: jax.Array, old: jax.Array) -> jax.Array:
        return jax.lax.dynamic_update_slice(new, old, (0,) * new.ndim)

    return jax.tree.map(filled, empty, cache)


def _emptied(static: _Static, cache: Cache, rows: jax.Array) -> Cache:
    return _by_row(static, Cache.emptied, cache, rows)


def _read(static: _Static, state: Any, cache: Cache, tokens: Any, lengths: Any) -> Cache:
    return _call(static, state, cache, tokens, lengths)[1]  # XLA drops the unused logits.


def _write(
    static: _Static,
    state: Any,
    cache: Cache,
    rows: Rows,
    sampling: Sampling,
    is_stop: jax.Array,
    first: jax.Array,
    steps: jax.Array,
) -> tuple[Cache, jax.Array]:
    def goes_on(carry: Any) -> jax.Array:
        step, _, rows, _ = carry
        return (step < steps) & (rows.last >= 0).any()

    def take_step(carry: Any) -> Any:
        step, cache, (last, key_data, seen), made = carry
        is_going = last >= 0
        inputs = jnp.maximum(last, 0)[:, None], is_going.astype(jnp.int32)
        logits, cache = _call(static, state, cache, *inputs)
        logits = logits.reshape(static.rows, -1).astype(jnp.float32)
        if seen is not None:
            seen |= jnp.arange(seen.shape[1]) == last[:, None]
            logits = sampling.penalized(logits, seen)
        keys = jax.random.wrap_key_data(key_data, impl="threefry2x32")
        keys = jax.vmap(jax.random.fold_in, (0, None))(keys, first + step)
        tokens = jax.vmap(sampling.token)(logits, keys).astype(jnp.int32)
        tokens = jnp.where(jnp.isnan(logits).any(axis=1), NAN, tokens)
        tokens = jnp.where(is_going, tokens, NO_TOKEN)
        last = jnp.where(is_stop[tokens], NO_TOKEN, tokens)
        return step + 1, cache, Rows(last, key_data, seen), made.at[:, step].set(tokens)

    made = jnp.full((static.rows, MOST_STEPS), NO_TOKEN, jnp.int32)
    _, cache, _, made = jax.lax.while_loop(goes_on, take_step, (0, cache, rows, made))
    return cache, made


def _call(static: _Static, state: Any, cache: Cache, tokens: Any, lengths: Any) -> tuple[Any, Any]:
    """Runs a copy of the model, so that whatever a layer writes to itself is dropped."""

    def run(cache: Cache, tokens: jax.Array, lengths: jax.Array) -> Any:
        return nnx.merge(static.graphdef, state, copy=True)(tokens, cache=cache, lengths=lengths)

    kind = _WeightsStay if tokens.shape[1] == 1 else placement.Placement
    with placement.current(kind(static.mesh)):
        logits, new = _by_row(static, run, cache, tokens, lengths)
    # Scale propagation returns float32, whatever the cache was.
    new = jax.tree.map(lambda x, old: x.astype(old.dtype), new, cache)
    if static.mesh.size > 1:
        new = jax.lax.with_sharding_constraint(new, _shardings(static, new))
    return logits, new


def _by_row(static: _Static, fn: Callable[..., Any], cache: Cache, *arrays: jax.Array) -> Any:
    """`fn(cache, *arrays)`, for each row alone if the rows must be kept apart."""
    if static.keeps_rows_apart:
        return jax.vmap(fn)(cache, *(array[:, None] for array in arrays))
    return fn(cache, *arrays)


def _shardings(static: _Static, cache: Cache) -> Cache:
    """A cache is split by rows, as a batch is, and either attention's by heads too."""
    where = placement.Placement(static.mesh)
    leading = ["batch", "layers", "one"] if static.keeps_rows_apart else ["layers", "batch"]

    def sharding(array: Any, *axes: str) -> NamedSharding:
        return NamedSharding(static.mesh, where.spec(array.shape[: len(axes)], *axes))

    def has_heads(part: Any) -> bool:
        return is_key_values(part) or isinstance(part, Recurrent)

    def of_part(part: Any) -> Any:
        axes = [*leading, "heads"] if has_heads(part) else leading
        return jax.tree.map(lambda array: sharding(array, *axes), part)

    layers = jax.tree.map(of_part, cache.layers, is_leaf=has_heads)
    return Cache(layers, sharding(cache.length, "batch"))  # type: ignore[arg-type]


def _mesh_of(state: Any) -> Mesh:
    """The devices that the weights lie on, as a mesh with our axes."""
    shardings = [getattr(leaf, "sharding", None) for leaf in jax.tree.leaves(state)]
    widest = max(filter(None, shardings), key=lambda each: len(each.device_set), default=None)
    if isinstance(widest, NamedSharding):
        if isinstance(widest.mesh, Mesh) and set(widest.mesh.axis_names) <= set(meshes.AXES):
            return meshes.as_mesh(widest.mesh)
        devices = widest.mesh.devices
    else:
        devices = np.array([*widest.device_set] if widest else jax.local_devices()[:1])
    return meshes.as_mesh(Mesh(devices.ravel(), "data"))
