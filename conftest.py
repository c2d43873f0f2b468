"""Set before JAX loads: tests run on two CPU devices, and nothing reaches for a cloud host."""

import gc
import importlib.metadata
import os
import tempfile

os.environ.update(
    JAX_PLATFORMS="cpu",
    JAX_NUM_CPU_DEVICES="2",
    # This gives XLA two threads for each device, in place of one for each core. On JAX 0.10 a
    # launch that waits for a device's queue holds a thread, and a collective that waits for its
    # peer holds another. With none left for the peer, XLA aborts the process after 40 seconds.
    PJRT_NPROC="4",
    TPU_SKIP_MDS_QUERY="1",
    ENABLE_RUNTIME_UPTIME_TELEMETRY="0",
    TPU_LOG_DIR="disabled",
    TPU_ACCELERATOR_TYPE="v5litepod-4",
    TPU_WORKER_HOSTNAMES="localhost",
    ALLOW_MULTIPLE_LIBTPU_LOAD="1",
    NO_GCE_CHECK="true",
    # Tests spend their time compiling. This spares LLVM its work, and leaves XLA's passes on.
    XLA_FLAGS="--xla_backend_optimization_level=0 --xla_llvm_disable_expensive_passes=true",
)
if importlib.metadata.version("jaxlib").startswith("0.10."):
    # Its older emitters compile in half the time. The newest XLA has no such flag.
    os.environ["XLA_FLAGS"] += " --xla_cpu_use_fusion_emitters=false"

gc.set_threshold(100_000)  # tracing makes many small objects

# Workers and the commands that tests start share what they compile, for this run only.
if "JAX_COMPILATION_CACHE_DIR" not in os.environ:
    _cache = tempfile.TemporaryDirectory()
    os.environ["JAX_COMPILATION_CACHE_DIR"] = _cache.name
os.environ["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0"


def pytest_configure(config):
    # If these filters were in pyproject.toml, pytest would import JAX before it read this file.
    config.addinivalue_line("filterwarnings", "error::policies.errors.EscapedMatmulWarning")
    config.addinivalue_line("filterwarnings", "ignore::policies.errors.EmulationWarning")
    config.addinivalue_line("filterwarnings", "ignore::DeprecationWarning:orbax")
