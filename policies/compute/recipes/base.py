"""The interface of a recipe."""

from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jax import lax

from policies.numerics import Axes, Quantized, Quantizer, round_to
from policies.spec import Fp8

LEFT, RIGHT, GRADIENT = range(3)  # a matmul's tensors: its operands, and its result's gradient
FP8 = ("float8_e4m3fn", "float8_e4m3fn", "float8_e5m2")  # the usual dtype of each
Placement = jax.P | None  # a result's sharding, on a mesh with explicit axes


class Recipe:
    """One way to quantize a matmul, in both passes. `Fp8(scaling=name)` selects it.

    A subclass sets `name`, usually overrides only `quantizer`, and goes to `recipes.register`.

    In the methods, `tensor` says which of a matmul's tensors is meant: 0 (`LEFT`) or 1 (`RIGHT`)
    for an operand, 2 (`GRADIENT`) for the gradient of its result. `past` is that tensor's maximum
    magnitude in recent steps, or 0 if there is no history.

    Attributes:
      name: the value of `Fp8.scaling` that selects it.
      granularities: the values of `Fp8.granularity` that it accepts.
      propagates: whether the model must run under `scalify`.
      keeps_history: whether the optimizer's state keeps the history that `past` comes from.
      settings: the `Fp8` that selected it.
    """

    name: ClassVar[str]
    granularities: ClassVar[tuple[str, ...]] = ("tensor",)
    propagates: ClassVar[bool] = False
    keeps_history: ClassVar[bool] = False

    def __init__(self, settings: Fp8) -> None:
        self.settings = settings

    def quantizer(self, tensor: int) -> Quantizer:
        """How to quantize `tensor`. By default, operands are e4m3 and the gradient is e5m2."""
        return Quantizer(FP8[tensor], self.settings.granularity)

    @property
    def depends_on_axes(self) -> bool:
        """Whether scales follow the contracted axes, so the backward pass must quantize again."""
        return any(self.quantizer(tensor).block != "tensor" for tensor in (LEFT, RIGHT, GRADIENT))

    def peak(self, x: jax.Array, past: jax.Array) -> jax.Array | None:
        """The magnitude to compute the scale of `x` from; None to measure its maximum."""
        return None

    def quantize(self, tensor: int, x: jax.Array, contracted: Axes, past: jax.Array) -> Quantized:
        """Quantizes `x` for a matmul that contracts the axes `contracted`."""
        return self.quantizer(tensor).quantize(x, contracted, self.peak(x, past))

    def rates(self, tensor: int, x: jax.Array, contracted: Axes, past: jax.Array) -> list[Any]:
        """The shares of the non-zero elements of `x` that round to zero, and that saturate."""
        quantizer, size = self.quantizer(tensor), jnp.abs(self._units(tensor, x, contracted, past))
        rounded = jnp.round(size) if quantizer.is_integer else round_to(size, quantizer.dtype)
        count = jnp.maximum(jnp.sum(x != 0), 1)
        lost = jnp.sum(x != 0) - jnp.sum(rounded != 0)
        return [lost / count, jnp.sum(size > quantizer.largest) / count]

    def dot(self, left: Quantized, right: Quantized, numbers: Any, place: Placement) -> jax.Array:
        """`lax.dot_general` of the elements, accumulated in 32 bits and then scaled.

        `numbers` are its dimension numbers, and `place` is its `out_sharding`.
        Scaling the operands first would compile to a bfloat16 matmul.
        """
        wide = jnp.int32 if jnp.issubdtype(left.data.dtype, jnp.integer) else jnp.float32
        total = lax.dot_general(
            left.data, right.data, numbers, preferred_element_type=wide, out_sharding=place
        )
        (contracted, batch), total = numbers, total.astype(jnp.float32)
        free = left.data.ndim - len(contracted[0]) - len(batch[0])
        for side, scale in enumerate((left.scale, right.scale)):
            if jnp.ndim(scale):  # one for each row, whose axes move as the operand's do
                kept = [a for a in range(scale.ndim) if a not in (*contracted[side], *batch[side])]
                scale = jnp.transpose(scale, [*batch[side], *kept, *contracted[side]])
                first = len(batch[side]) + side * free
                places = [*range(len(batch[side])), *range(first, first + len(kept))]
                scale = scale.reshape(scale.shape[: len(places)])
                scale = lax.broadcast_in_dim(scale, total.shape, places)
            total *= scale
        return total

    def _units(self, tensor: int, x: jax.Array, contracted: Axes, past: jax.Array) -> jax.Array:
        return self.quantizer(tensor).normalize(x, contracted, self.peak(x, past)).data
