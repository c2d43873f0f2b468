"""The interface of a recipe."""

import functools
import math
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike

from policies.errors import PolicyError
from policies.numerics import Axes, Quantized, Quantizer, noise, round_to
from policies.spec import Fp8

# These index a matmul's tensors: its two operands, and the gradient of its result.
LEFT, RIGHT, GRADIENT = range(3)
FP8 = ("float8_e4m3fn", "float8_e4m3fn", "float8_e5m2")  # the usual dtype of each tensor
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
      reuses_operands: with scales by row, whether the backward pass takes the forward pass's
        quantized operands, and doesn't quantize them again along their other axes.
      narrows_weight_gradient: with scales by row, whether the matmul that gives a weight's gradient
        is quantized too.
      forward_rotation: the size of the Hadamard blocks that the forward pass rotates its operands
        in. It is a power of two up to 64, and 1 for none. It excludes `reuses_operands`.
      weight_gradient_rotation: likewise for the matmul that gives a weight's gradient.
      square_weight_blocks: whether a weight's blocks are squares, so that both passes see the same
        weight.
      without_rows: the recipe that stands in for this one where there are no rows to scale, as in a
        convolution. Without one, that runs in the compute dtype.
      wider: a slower and more exact recipe, which `calibrate` tries before the compute dtype.
      settings: the `Fp8` that selected it.
      dtype: what the results of `dot` are rounded to afterwards.
    """

    name: ClassVar[str]
    granularities: ClassVar[tuple[str, ...]] = ("tensor",)
    propagates: ClassVar[bool] = False
    keeps_history: ClassVar[bool] = False
    reuses_operands: ClassVar[bool] = False
    narrows_weight_gradient: ClassVar[bool] = True
    forward_rotation: ClassVar[int] = 1
    weight_gradient_rotation: ClassVar[int] = 1
    square_weight_blocks: ClassVar[bool] = False
    without_rows: ClassVar[str | None] = None
    wider: ClassVar[str | None] = None
    dtype: DTypeLike = jnp.float32

    def __init__(self, settings: Fp8) -> None:
        self.settings = settings
        quantizers = [self.quantizer(tensor) for tensor in (LEFT, RIGHT, GRADIENT)]
        self._blocks = {quantizer.block for quantizer in quantizers}
        self._in_blocks = not self._blocks <= {"tensor", "row"}
        if self._in_blocks and len(self._blocks) > 1:
            raise PolicyError(f"the recipe {self.name!r} must give all tensors one length of block")
        if self.reuses_operands and max(self.forward_rotation, self.weight_gradient_rotation) > 1:
            raise PolicyError(f"the recipe {self.name!r} can't both rotate and reuse its operands")

    def quantizer(self, tensor: int) -> Quantizer:
        """How to quantize `tensor`. By default, operands are e4m3 and the gradient is e5m2."""
        return Quantizer(FP8[tensor], self.settings.granularity)

    @property
    def depends_on_axes(self) -> bool:
        """Whether an operand is quantized for one sum, and doesn't suit that over other axes."""
        rotates = max(self.forward_rotation, self.weight_gradient_rotation) > 1
        return rotates or self._blocks != {"tensor"}

    @property
    def unscaled_dtype(self) -> DTypeLike:
        """What a product of elements is rounded to before it is scaled.

        With bfloat16, which has float32's range, the matmul writes half the bytes. That rounding
        commutes with a power of two. Under other scales it adds far less error than 8 bits have.
        """
        return self.dtype if self.dtype == jnp.bfloat16 else jnp.float32

    def peak(self, x: jax.Array, past: jax.Array) -> jax.Array | None:
        """The magnitude to compute the scale of `x` from; None to measure its maximum."""
        return None

    def quantize(self, tensor: int, x: jax.Array, contracted: Axes, past: jax.Array) -> Quantized:
        """Quantizes `x` for a matmul that contracts the axes `contracted`."""
        quantizer, largest = self.quantizer(tensor), self._largest(tensor, x, contracted)
        bits = noise.from_rows(x, contracted) if quantizer.rounding == "stochastic" else None
        return quantizer.quantize(x, contracted, self.peak(x, past), bits, largest)

    def rates(self, tensor: int, x: jax.Array, contracted: Axes, past: jax.Array) -> list[Any]:
        """The shares of the non-zero elements of `x` that round to zero, and that saturate."""
        quantizer, size = self.quantizer(tensor), jnp.abs(self._units(tensor, x, contracted, past))
        rounded = jnp.round(size) if quantizer.is_integer else round_to(size, quantizer.dtype)
        count = jnp.maximum(jnp.sum(x != 0), 1)
        lost = jnp.sum(x != 0) - jnp.sum(rounded != 0)
        # An integer's scale is no power of two, so the peak itself may land a hair too high.
        over = (rounded if quantizer.is_integer else size) > self._largest(tensor, x, contracted)
        return [lost / count, jnp.sum(over) / count]

    def dot(
        self,
        left: Quantized,
        right: Quantized,
        numbers: Any,
        place: Placement,
        precision: lax.PrecisionLike = None,
    ) -> jax.Array:
        """`lax.dot_general` of the elements, accumulated in 32 bits and then scaled.

        `numbers` are its dimension numbers, `place` its `out_sharding`, and `precision` its own.
        Scaling the operands first would compile to a bfloat16 matmul.
        """
        if self._in_blocks:
            return _block_dot(left, right, *numbers)
        operands = left.data, right.data
        integers = [jnp.issubdtype(x.dtype, jnp.integer) for x in operands]
        if any(integers) and not all(integers):  # bfloat16 holds both kinds of element exactly.
            operands = left.data.astype(jnp.bfloat16), right.data.astype(jnp.bfloat16)
        dtype = jnp.int32 if all(integers) else self.unscaled_dtype
        total = lax.dot_general(*operands, numbers, precision, dtype, out_sharding=place)
        if all(integers) and self.unscaled_dtype == jnp.bfloat16:
            # Without the barrier, XLA would drop this cast and write the sums in 32 bits.
            total = lax.optimization_barrier(total.astype(jnp.bfloat16))
        return scaled(scaled(total, left.scale, LEFT, numbers), right.scale, RIGHT, numbers)

    def _units(self, tensor: int, x: jax.Array, contracted: Axes, past: jax.Array) -> jax.Array:
        largest = self._largest(tensor, x, contracted)
        return self.quantizer(tensor).normalize(x, contracted, self.peak(x, past), largest).data

    def _largest(self, tensor: int, x: jax.Array, contracted: Axes) -> float:
        """The largest code to use. A very long row gets a smaller one, so that int32 sums fit."""
        quantizer, terms = self.quantizer(tensor), math.prod(x.shape[axis] for axis in contracted)
        if self._in_blocks or not quantizer.is_integer:
            return quantizer.largest
        product = (2**31 - 1) // max(terms, 1)
        if product < quantizer.largest:
            raise PolicyError(
                f"a sum of {terms:,} {quantizer.dtype} products could overflow; "
                "override with fp8=None"
            )
        # The operand that a gradient is multiplied by may have been quantized for a shorter sum,
        # and so may use all its codes.
        safe = product // quantizer.largest if tensor == GRADIENT else math.isqrt(product)
        return min(safe, quantizer.largest)


def scaled(result: jax.Array, scale: jax.Array, side: int, numbers: Any) -> jax.Array:
    """An array shaped like a matmul's result, times the scales of its operand on `side`."""
    if jnp.ndim(scale):  # There is a scale for each row, and its axes move as the operand's do.
        contracted, batch = numbers[0][side], numbers[1][side]
        kept = [axis for axis in range(scale.ndim) if axis not in (*contracted, *batch)]
        first = result.ndim - len(kept) if side == RIGHT else len(batch)
        places = [*range(len(batch)), *range(first, first + len(kept))]
        scale = jnp.transpose(scale, [*batch, *kept, *contracted])
        scale, sharding = scale.reshape(scale.shape[: len(places)]), jax.typeof(result).sharding
        # Without a sharding of its own, the broadcast would keep the operand's.
        place = sharding if any(sharding.spec) else None
        scale = lax.broadcast_in_dim(scale, result.shape, places, out_sharding=place)
    return result.astype(jnp.float32) * scale


def _block_dot(left: Quantized, right: Quantized, contracted: Any, batch: Any) -> jax.Array:
    """Lays the operands out as [batch, free, contracted], which JAX's block-scaled matmul takes."""
    operands, shapes, tensor_scales = [], [], []
    for side, operand in enumerate((left, right)):
        if isinstance(operand.scale, Quantized):  # That matmul knows no scale for the tensor.
            tensor_scales.append(operand.scale.scale)
            operand = operand.replace(scale=operand.scale.data)
        # The contracted axes were moved last, which moved the batch axes forward.
        shared = [axis - sum(c < axis for c in contracted[side]) for axis in batch[side]]
        moved = [jnp.moveaxis(x, shared, range(len(shared))) for x in (operand.data, operand.scale)]
        leading, free = moved[0].shape[: len(shared)], moved[0].shape[len(shared) : -1]
        operands.append([x.reshape(math.prod(leading), math.prod(free), -1) for x in moved])
        shapes.append(free)
    (lhs, lhs_scale), (rhs, rhs_scale) = operands
    options: dict[str, Any] = {"lhs_scale": lhs_scale, "rhs_scale": rhs_scale}
    options.update(dimension_numbers=(((2,), (2,)), ((0,), (0,))), preferred_element_type="float32")
    total = functools.reduce(jnp.multiply, tensor_scales, lax.scaled_dot(lhs, rhs, **options))
    return total.reshape((*leading, *shapes[0], *shapes[1]))
