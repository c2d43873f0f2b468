"""Devices to compile for that aren't there."""

import os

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
