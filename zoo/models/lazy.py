"""Weights that are read a part at a time, and the loop that writes them into their final buffers.

A part is one layer of a stack of matrices, or the whole of any other weight. Loading, merging,
rounding and exporting all work on parts, so none of them holds a float32 copy of a stack.
"""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import multihost_utils
from numpy.typing import NDArray

from policies.extend import fitted, host, stacks

Layer = int | None  # None stands for the whole of a weight that is no stack of matrices.
Encode = Callable[[Any], Any]  # from a part to the arrays that hold it


@dataclasses.dataclass(frozen=True)
class Lazy:
    """A weight that is read or computed only when a part of it is asked for.

    On a mesh, all hosts must read the same parts in the same order.

    Attributes:
      like: the whole weight's shape and dtype. For an encoded one it is, say, a `FrozenArray` of
        those.
      read: gives the part for one of `layers`, from NumPy or JAX. A layer keeps its leading axis.
    """

    like: Any
    read: Callable[[Layer], Any]

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.like.shape)

    @property
    def dtype(self) -> Any:
        return self.like.dtype

    @property
    def layers(self) -> Sequence[Layer]:
        return range(self.shape[0]) if is_stack(self) else [None]

    def map(self, fn: Callable[[Any, Layer], Any], dtype: Any = jnp.float32) -> "Lazy":
        """The weight whose parts are `fn(part, layer)`. They have the same shape, and `dtype`."""
        like = jax.ShapeDtypeStruct(self.shape, dtype)
        return Lazy(like, lambda layer: fn(self.read(layer), layer))

    def astype(self, dtype: Any) -> "Lazy":
        return self.map(lambda part, _: _cast(part, dtype), dtype)

    def decoded(self) -> "Lazy":
        """This weight as plain arrays. A quantized or a scaled one becomes float32."""
        is_plain = isinstance(self.like, jax.ShapeDtypeStruct)
        return self if is_plain else self.astype(jnp.float32)

    def placed(self, sharding: jax.sharding.NamedSharding) -> "Lazy":
        """This weight, with the parts that lie on the host sent to the devices that hold them."""

        def place(array: Any) -> Any:
            if not isinstance(array, np.ndarray):
                return array
            own = fitted(sharding, array.shape)  # A quantized weight may have too few scales.
            return jax.make_array_from_callback(array.shape, own, array.__getitem__)

        return Lazy(self.like, lambda layer: jax.tree.map(place, self.read(layer)))

    def on_host(self, layer: Layer) -> NDArray[Any]:
        """A part as a NumPy array, on every host."""
        return as_numpy(self.decoded().read(layer))

    def whole(self) -> NDArray[np.float32]:
        """All of it in float32, on every host."""
        found = np.empty(self.shape, np.float32)
        for layer in self.layers:
            found[... if layer is None else layer] = self.on_host(layer)
        return found


def is_stack(array: Any) -> bool:
    """Whether `array` is read by layer. A stack of vectors is so small that it is read whole."""
    return len(array.shape) > 2


def part_shape(array: Any) -> tuple[int, ...]:
    return (1, *array.shape[1:]) if is_stack(array) else tuple(array.shape)


def as_lazy(weight: Any) -> Lazy:
    """An array as a `Lazy`. It may also be a pytree of arrays, or of `Lazy`s, that is cut alike."""
    if isinstance(weight, Lazy):
        return weight
    like = jax.tree.map(lambda array: jax.ShapeDtypeStruct(array.shape, array.dtype), weight)
    return Lazy(like, lambda layer: jax.tree.map(lambda array: _part(array, layer), weight))


def as_numpy(array: Any) -> NDArray[Any]:
    """All of `array` on every host, even if other hosts hold some of its shards."""
    if isinstance(array, jax.Array) and not array.is_fully_addressable:
        array = multihost_utils.process_allgather(array, tiled=True)
    return np.asarray(array)


def read_all(weights: Mapping[str, Lazy]) -> dict[str, NDArray[np.float32]]:
    """Every weight, whole and in float32, on every host. The device holds one part at a time."""
    return {name: weight.whole() for name, weight in weights.items()}


def allocate(shapes: Any) -> Any:
    """Zeros for a pytree of shapes, where their shardings say, or else on the default device.

    Allocate all buffers before filling any. A GPU's allocator never moves one, so whatever came and
    went between them would leave holes.
    """
    leaves, structure = jax.tree.flatten(shapes)

    def zeros(like: jax.ShapeDtypeStruct) -> jax.Array:
        make = jax.jit(jnp.zeros, static_argnums=(0, 1), out_shardings=like.sharding)
        return make(like.shape, like.dtype).block_until_ready()

    def is_on_device(index: int) -> bool:
        return getattr(leaves[index].sharding, "memory_kind", None) != host.KIND

    # Zeros for the host pass through the device, so they are made while that is still empty.
    made = {index: zeros(leaves[index]) for index in sorted(range(len(leaves)), key=is_on_device)}
    return jax.tree.unflatten(structure, [made[index] for index in range(len(leaves))])


def fill(buffers: Any, weight: Lazy, encode: Encode | None = None) -> Any:
    """Writes `encode(part)` into a pytree of `buffers` for each part, in place, and returns them.

    It casts to their dtypes. If they have a scale for the whole stack, that is encoded at once.
    """
    shardings = jax.tree.map(lambda array: array.sharding if array.committed else None, buffers)
    write = writer(shardings, encode)
    if is_stack(weight) and not has_layers(buffers):
        data = max(jax.tree.leaves(buffers), key=jnp.size)
        placed = data.sharding.with_memory_kind("device") if data.committed else None
        stack = allocate(jax.ShapeDtypeStruct(weight.shape, jnp.float32, sharding=placed))
        return jax.block_until_ready(write(buffers, None, fill(stack, weight.decoded())))
    for layer in weight.layers:
        # Without the wait, the host could read every layer before the device has taken one.
        buffers = jax.block_until_ready(write(buffers, layer, weight.read(layer)))
    return buffers


def fill_all(
    shapes: Mapping[str, Any],
    weights: Mapping[str, Lazy],
    encoder: Callable[[str], Encode | None] = lambda name: None,
) -> dict[str, Any]:
    """New arrays of `shapes`, filled with `weights` in their order. Any other stays zero."""
    arrays = dict(allocate(shapes))
    for name, weight in weights.items():
        arrays[name] = fill(arrays[name], weight, encoder(name))
    return arrays


def has_layers(arrays: Any) -> bool:
    """Whether all the arrays that hold one stack have its leading axis."""
    return len({array.shape[:1] for array in jax.tree.leaves(arrays)}) == 1


def writer(shardings: Any, encode: Encode | None) -> Any:
    """The jitted `write(buffers, layer, part)` that `fill` calls. It donates the buffers."""
    placed, structure = jax.tree.flatten(shardings, is_leaf=lambda sharding: sharding is None)
    return _writer(tuple(placed), structure, encode)


@functools.lru_cache(maxsize=256)
def _writer(shardings: tuple[Any, ...], structure: Any, encode: Encode | None) -> Any:
    def write(buffers: Any, layer: jax.Array | None, part: Any) -> Any:
        new = encode(part) if encode else part
        new = jax.tree.map(lambda array, old: array.astype(old.dtype), new, buffers)
        return host.put_back(new, buffers, layer)

    placed = jax.tree.unflatten(structure, shardings)
    # A whole weight doesn't read its old buffers, and JAX donates only the arguments that it keeps.
    return jax.jit(write, out_shardings=placed, donate_argnums=0, keep_unused=True)


def _part(array: Any, layer: Layer) -> Any:
    layer = layer if is_stack(array) else None
    if isinstance(array, Lazy):
        return array.read(layer)
    if layer is None:
        return host.fetch(array)
    return array[layer : layer + 1] if isinstance(array, np.ndarray) else _layer_of(array, layer)


@jax.jit
def _layer_of(stack: jax.Array, layer: jax.Array) -> jax.Array:
    return host.fetch(stacks.layer_of(stack, layer))


@functools.partial(jax.jit, static_argnums=1)
def _cast(part: Any, dtype: Any) -> jax.Array:
    return part.astype(dtype)
