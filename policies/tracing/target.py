"""Works out, while tracing, the device and the sharding that an array will have at run time."""

import re
from typing import Any, NamedTuple

import jax
from jax.sharding import AxisType, NamedSharding

from policies.numerics.placement import default_device

_AMPERE, _HOPPER, _BLACKWELL = 8.0, 9.0, 10.0


class Target(NamedTuple):
    """The chip that a kernel is traced for, and how its array is split.

    Attributes:
      platform: such as "tpu", "cuda" or "cpu".
      device: one such chip of this host; None if the program is compiled for absent ones.
      devices: how many the array is spread over; 0 if the trace doesn't say.
      sharding: how it is spread over several; None if that isn't known.
      is_manual: whether the trace is inside `shard_map` or `pmap`.
      kind: the chip's name, such as "NVIDIA H200".
    """

    platform: str
    device: Any
    devices: int
    sharding: NamedSharding | None
    is_manual: bool = False
    kind: str = ""

    @classmethod
    def for_array(
        cls, array: jax.Array, given: NamedSharding | None, seen: NamedSharding | None
    ) -> "Target":
        """The target of `array`, whose sharding the user has `given` or `init` has `seen`."""
        sharding = jax.typeof(array).sharding
        mesh, types = sharding.mesh, set(sharding.mesh.axis_types)
        known = given or seen
        if known and (mesh == known.mesh.abstract_mesh or (given and mesh.empty)):
            sharding, mesh = known, known.mesh.abstract_mesh
        elif types != {AxisType.Explicit}:
            sharding = None
        devices = 0 if mesh.empty else mesh.size

        device = default_device()
        chip = mesh.abstract_device or device
        return cls(
            "cuda" if chip.device_kind.startswith(("NVIDIA", "Tesla")) else chip.platform,
            device if device.device_kind == chip.device_kind else None,
            devices,
            sharding if devices > 1 else None,
            bool(jax.sharding.get_abstract_mesh().manual_axes),
            chip.device_kind,
        )

    @property
    def is_interpreted(self) -> bool:
        return self.platform not in ("tpu", "cuda")

    @property
    def missing(self) -> str | None:
        """What this GPU needs for the update's kernel and doesn't have."""
        if self.platform != "cuda":
            return None
        capability = _HOPPER if self.device is None else float(self.device.compute_capability)
        if capability < _AMPERE:
            return f"an Ampere GPU or later, not {self.device.device_kind}"
        # If Mosaic used an instruction of Hopper's there, LLVM would abort the process, which no
        # check could catch. So we take no release older than the one that we have compiled with.
        if capability < _HOPPER and jax.__version_info__ < (0, 12, 1):
            return f"JAX 0.12.1 or later on {self.device.device_kind}"
        return "JAX 0.11 or later on a GPU" if jax.__version_info__ < (0, 11) else None

    @property
    def has_nvfp4(self) -> bool:
        """Whether the chip multiplies NVFP4 natively, as Blackwell and later GPUs do."""
        if self.platform == "cuda" and self.device is not None:
            return float(self.device.compute_capability) >= _BLACKWELL
        return bool(re.search(r"\bG?B[123]00\b|RTX 50[5-9]0|Blackwell", self.kind))

    @property
    def fuses_no_reshape(self) -> bool:
        """Whether the compiler stops fusing at a reshape, and so stores a scale per element."""
        return self.platform == "tpu" and jax.__version_info__ < (0, 12)

    @property
    def may_be_split(self) -> bool:
        """With no mesh in the trace, `jit`'s own `in_shardings` may still split the array."""
        return self.devices == 0 and jax.device_count() > 1
