"""Model FLOPs utilization (MFU): the share of the devices' peak that the model's matmuls use."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

from jax.sharding import Mesh

from zoo.models import weights

if TYPE_CHECKING:  # benchmarks.accelerator runs without the packages that this imports
    from zoo.config.run import Run

# The makers' dense bf16 figures for one JAX device, by `device_kind`.
PEAK_TFLOPS = {
    "TPU v4": 275.0,
    "TPU v5 lite": 197.0,
    "TPU v5e": 197.0,
    "TPU v5": 459.0,
    "TPU v5p": 459.0,
    "TPU v6 lite": 918.0,
    "TPU v6e": 918.0,
    "TPU7x": 1153.5,  # half a chip
    "NVIDIA A100-SXM4-40GB": 312.0,
    "NVIDIA A100-SXM4-80GB": 312.0,
    "NVIDIA H100 80GB HBM3": 989.0,
    "NVIDIA H200": 989.0,
}
_ONCE_A_SEQUENCE = ("pooler/", "classifier/", "next_sentence/")


def flops_per_token(run: Run) -> int:
    """Forward and backward, with all of attention's square and without recomputation."""
    model = run.model
    multiplied = sum(
        math.prod(shape)
        for name, shape in weights.shapes(model).items()
        if name.endswith("/kernel") and not name.startswith(_ONCE_A_SEQUENCE)
    )
    if model.tied_head and not model.labels:
        multiplied += model.vocabulary * model.width
    return 6 * multiplied + 12 * model.layers * model.width * run.seq_len


def peak_tokens_per_second(run: Run, mesh: Mesh, peak_tflops: float = 0) -> float:
    """The speed at an MFU of 1; 0 if the devices' peak is neither given nor known."""
    peak = peak_tflops or PEAK_TFLOPS.get(mesh.devices.flat[0].device_kind, 0)
    return peak and peak * 1e12 * mesh.size / flops_per_token(run)
