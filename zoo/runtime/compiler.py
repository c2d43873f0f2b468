"""The compiler's options for each chip. Training, evaluation, generation and `plan` share them.

On a GPU, collectives overlap with matmuls, and so do activations on their way to the host. The step
waits for most of offload's other copies.

Two runs on a GPU differ in their last bits, since some gradients are summed in any order, and XLA
picks kernels by timing them. The user's `--xla_gpu_deterministic_ops=true` turns both off.
"""

import os
import pathlib
import re
from typing import Any

import jax
from jax.sharding import AbstractMesh, Mesh

from zoo.runtime import chips

# On these generations, Hopper and the data-center Blackwell, XLA hides latency by itself.
_HIDE_LATENCY = (9, 10)

# A program for an absent GPU never runs, so its kernels' code needn't be optimized. These options
# leave its operations, their order and its buffers as they are.
_NEVER_RUN = {
    "xla_backend_optimization_level": 0,
    "xla_llvm_disable_expensive_passes": True,
    "xla_gpu_disable_gpuasm_optimizations": True,
    "xla_gpu_experimental_enable_fusion_autotuner": False,
}


def options(mesh: Mesh | AbstractMesh | None, offloads: bool = False) -> dict[str, Any]:
    """The `compiler_options` of `jax.jit` for a program on `mesh`, or on the default device.

    `offloads` says whether the program copies arrays to or from the host. An option that the user
    has set in `XLA_FLAGS` is left out, since it would override theirs.
    """
    if isinstance(mesh, AbstractMesh):
        return {}
    device = jax.local_devices()[0] if mesh is None else mesh.devices.flat[0]
    if (capability := chips.capability(device)) is None:
        return {}
    chosen: dict[str, Any] = {}
    has_transfers = offloads or (mesh is not None and mesh.size > 1)
    if has_transfers and capability[0] not in _HIDE_LATENCY:
        # This overlaps transfers with any work that needn't wait for them, if memory allows.
        chosen["xla_gpu_enable_latency_hiding_scheduler"] = True
    if offloads:
        # XLA counts the host's arrays against the device's memory. It would then warn that the step
        # can't fit, and compute values twice for nothing.
        chosen["xla_disable_hlo_passes"] = "rematerialization"
    if _is_absent(device):
        chosen |= _NEVER_RUN
    theirs = users_flags()
    return {name: value for name, value in chosen.items() if name not in theirs}


def for_inference(mesh: Mesh | AbstractMesh | None) -> dict[str, Any]:
    """As `options`, for a program that only runs a model forward."""
    chosen = options(mesh)
    if isinstance(mesh, Mesh) and mesh.devices.flat[0].platform == "cpu":
        # This pass would widen all bfloat16 weights before the loop over layers, at each call.
        chosen["xla_disable_hlo_passes"] = "while-loop-invariant-code-motion"
    return chosen


def users_flags() -> set[str]:
    """The names of the flags in `XLA_FLAGS`, which holds either flags or the path of their file."""
    text = os.environ.get("XLA_FLAGS", "")
    if os.path.isfile(text):
        text = pathlib.Path(text).read_text()
    return set(re.findall(r"--(\w+)", text))


def _is_absent(gpu: Any) -> bool:
    """Whether `gpu` is only compiled for. A real one needn't be among JAX's default devices."""
    try:
        return gpu not in jax.devices("gpu")
    except RuntimeError:  # JAX has opened no GPU.
        return True
