"""Chooses a Pallas kernel for a product, and checks it against the loop before its first use."""

import dataclasses
import functools
import math
import re
import warnings
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from policies.compute.grouped import tiles
from policies.compute.grouped.forms import Form, Operand
from policies.compute.grouped.loop import Loop, are_few, decoded
from policies.errors import KernelWarning
from policies.numerics import Quantized, widen
from policies.tracing import manual, trials
from policies.tracing.target import Target

# The heights of tiles that each kind of chip has a kernel for.
HEIGHTS = {"hopper": (64, 128), "blackwell": (128,), "tpu": (128, 256, 512)}
_FAMILIES = {"9": "hopper", "10": "blackwell"}  # by the major number of the compute capability
_ABSENT_HOPPER = re.compile(r"\bG?H\d+")  # as in the names H100, H200 and GH200
_LEAST_LENGTH = 128
_TPU_BLOCKS = (768, 512, 384, 256, 128)  # Larger ones may not fit a TPU's fast memory.
_MAX_ERROR = 0.01  # Rounding to bfloat16 gives 0.002 at most.


@dataclasses.dataclass(frozen=True)
class Kernel:
    """One product on one kind of chip.

    Attributes:
      chip: a key of `HEIGHTS`.
      dtype: the result's.
      height: the rows in a tile.
      interpret: Pallas's option to run the kernel on a CPU.
    """

    chip: str
    form: Form
    dtype: Any
    height: int
    interpret: Any = False

    def __call__(self, left: jax.Array, right: Operand, sizes: jax.Array) -> jax.Array:
        left, right = _in_16_bits(left), _in_16_bits(right)
        run = self._on_tpu if self.chip == "tpu" else self._on_gpu
        return run(left, right, sizes)

    def _on_gpu(self, left: jax.Array, right: jax.Array, sizes: jax.Array) -> jax.Array:
        # We import Pallas only here, since it takes a second and most programs never need it.
        from policies.compute.grouped import gpu  # noqa: PLC0415

        options = {"dtype": self.dtype, "height": self.height, "interpret": self.interpret or None}
        is_blackwell = self.chip == "blackwell"
        return gpu.multiply(self.form, left, right, sizes, is_blackwell=is_blackwell, **options)

    def _on_tpu(self, left: jax.Array, right: jax.Array, sizes: jax.Array) -> jax.Array:
        from jax.experimental.pallas.ops.tpu.megablox.gmm import gmm, tgmm  # noqa: PLC0415

        lengths = left.shape[1], self.form.shape(left, right, sizes)[-1]
        tiling = (self.height, *map(_tpu_block, lengths))
        options = {"preferred_element_type": self.dtype, "tiling": tiling}
        options["interpret"] = self.interpret
        # megablox takes only whole tiles, and leaves the rows that are in no group unwritten.
        padded = functools.partial(jnp.pad, pad_width=((0, -len(left) % self.height), (0, 0)))
        if self.form is Form.KERNELS:
            return tgmm(padded(left).T, padded(right), sizes, **options)
        results = gmm(padded(left), right, sizes, transpose_rhs=self.form is Form.ROWS, **options)
        return tiles.only_grouped(results[: len(left)], sizes)


def choose(
    platform: str | None, form: Form, left: jax.Array, right: Operand, sizes: jax.Array, dtype: Any
) -> Kernel | None:
    """The kernel for this product, if the chip has one that takes it and passes the check."""
    rows = left.shape[0]
    if platform not in ("cuda", "tpu") or jax.export.is_symbolic_dim(rows):
        return None
    if are_few(rows, len(sizes)):
        return None
    target = Target.for_array(left, None, None)
    if target.device not in jax.local_devices():  # An absent chip may be made the default device.
        target = target._replace(device=None)
    chip = _chip(target) if target.platform == platform and _is_whole(left, target) else None
    if chip is None or not _takes(chip, form, left, right, dtype):
        return None
    kernel = Kernel(chip, form, dtype, tile_height(chip, rows, len(sizes)))
    if target.device is None:  # The program is only being compiled, for a chip that is absent.
        return kernel
    lengths = (left.shape[1], right.shape[1]) if form is Form.KERNELS else right.shape[1:]
    sample = kernel, tuple(map(_shortened, lengths)), _narrow_dtype(left), target.device
    if fault := trials.fault(sample, functools.partial(compare, *sample)):
        warnings.warn(
            f"the grouped matmul's kernel was checked on {target.device.device_kind}, and {fault}; "
            "using a loop over tiles",
            KernelWarning,
            stacklevel=1,
        )
        return None
    return kernel


def tile_height(chip: str, rows: int, groups: int) -> int:
    """The greatest height that is at most an eighth of a mean group, or else the least."""
    heights = HEIGHTS[chip]
    return max([heights[0], *(height for height in heights if 8 * height * groups <= rows)])


def compare(kernel: Kernel, lengths: tuple[int, ...], dtype: Any, device: Any) -> str | None:
    """How `kernel` differs from the loop on groups of awkward sizes, or None."""
    height, (k, n), rng = kernel.height, lengths, np.random.default_rng(0)
    sizes = np.array([0, height + 3, 1, 0, height - 4, 6 * height, 7, 0], np.int32)
    rows, grouped = 9 * height + 9, sizes.sum()
    shapes = {Form.ROWS: (rows, k), Form.KERNELS: (len(sizes), k, n), Form.RESULTS: (rows, n)}
    operands = [rng.standard_normal(shapes[x], "f").astype(dtype) for x in kernel.form.operands]
    for operand in operands:
        if operand.ndim == 2:
            operand[grouped:] = np.nan
    loop = Loop(kernel.form, jnp.dtype("float32"), None, device.platform == "cpu")
    with jax.default_device(device):
        found, expected = (np.float32(jax.jit(run)(*operands, sizes)) for run in (kernel, loop))
    # Each row must agree by itself, so one that should be zero must be exactly that.
    errors, norms = (np.linalg.norm(x, axis=-1) for x in (found - expected, expected))
    return None if np.all(errors <= _MAX_ERROR * norms) else "its values differ from the loop's"


def _shortened(length: int) -> int:
    """A length for the check's sample, which is cut into the same blocks and takes less memory."""
    period = math.lcm(*_TPU_BLOCKS)
    return min(length, period + length % period)


def _chip(target: Target) -> str | None:
    if target.platform == "tpu":
        return "tpu"
    if jax.__version_info__ < (0, 12):  # We have compiled the GPUs' kernels with no older release.
        return None
    if target.device is None:  # Mosaic writes the kernels of an absent card for a Hopper.
        return "hopper" if _ABSENT_HOPPER.search(target.kind) else None
    return _FAMILIES.get(target.device.compute_capability.partition(".")[0])


def _is_whole(array: jax.Array, target: Target) -> bool:
    """Whether one device has all of the product. XLA can't split a kernel among several."""
    mesh = jax.typeof(array).sharding.mesh
    return bool(mesh.are_all_axes_manual or (target.devices <= 1 and not target.may_be_split))


def _takes(chip: str, form: Form, left: jax.Array, right: Operand, dtype: Any) -> bool:
    narrow, lengths = _narrow_dtype(left), (left.shape[1], *right.shape[1:])
    # A float32 product needs the precision that was asked for, and an integer one exact sums.
    if narrow not in (jnp.bfloat16, jnp.float16) or _narrow_dtype(right) != narrow:
        return False
    if dtype not in (narrow, jnp.float32) or min(lengths) < _LEAST_LENGTH:
        return False
    if chip == "tpu":  # megablox doesn't say how its result varies, as `check_vma` requires.
        return narrow == jnp.bfloat16 and not manual.varying_axes(manual.varying(jnp.zeros(())))
    if chip == "blackwell" and form is Form.KERNELS and left.shape[1] % 128:
        return False  # Its blocks would have 64 rows, which tensor memory lays out in another way.
    return not any(length % 64 for length in lengths)


def _narrow_dtype(operand: Operand) -> Any:
    """What a kernel reads `operand` as. bfloat16 holds any 8-bit element exactly."""
    if isinstance(operand, Quantized) or operand.dtype.itemsize == 1:
        return jnp.dtype(jnp.bfloat16)
    return operand.dtype


def _in_16_bits(operand: Operand) -> jax.Array:
    if isinstance(operand, Quantized):
        return decoded(operand, jnp.bfloat16)
    return widen(operand).astype(jnp.bfloat16) if operand.dtype.itemsize == 1 else operand


def _tpu_block(length: int) -> int:
    """A length that divides `length` if any does. megablox masks the end of a last, partial one."""
    blocks = [block for block in _TPU_BLOCKS if block <= length]
    return next((block for block in blocks if length % block == 0), min(blocks[0], 512))
