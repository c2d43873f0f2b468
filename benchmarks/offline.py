"""Devices to compile for that aren't there."""

import importlib
import mmap
import os
import pathlib
import re

import jax
from jax.experimental import topologies


def tpu(topology: str) -> jax.Device:
    """The first chip of a topology such as `v5e:2x2`. Needs the `tpu` extra."""
    # Without these, libtpu asks a cloud metadata server where it is running.
    os.environ.update(
        TPU_SKIP_MDS_QUERY="1",
        ENABLE_RUNTIME_UPTIME_TELEMETRY="0",
        TPU_LOG_DIR="disabled",
        TPU_ACCELERATOR_TYPE="v5litepod-4",
        TPU_WORKER_HOSTNAMES="localhost",
        ALLOW_MULTIPLE_LIBTPU_LOAD="1",
    )
    jax.config.update("jax_platforms", "cpu")
    return topologies.get_topology_desc(topology, platform="tpu").devices[0]


def h100() -> jax.Device:
    """One H100. Needs the `cuda` extra, whose plugin holds a description of the chip."""
    jax.config.update("jax_platforms", "cpu")
    plugins = importlib.import_module("jax_plugins").__path__
    (library,) = (
        path for folder in plugins for path in pathlib.Path(folder).glob("xla_cuda*/*.so")
    )
    with (
        library.open("rb") as file,
        mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content,
    ):
        chips = re.findall(rb"gpu_device_info \{[^\0]*", content)
    description = next(text.decode() for text in chips if b"NVIDIA H100 80GB HBM3" in text)
    topology = topologies.get_topology_desc(
        "h100", "cuda", target_config=description, topology="1x1x1"
    )
    return topology.devices[0]
