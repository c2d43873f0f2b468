"""One host of a made-up cluster. JAX's own detection reads the environment, and joins on loopback.

python -m tests.zoo.runtime.joining PCI_FOLDER ENVIRONMENTS_AS_JSON
"""

import glob
import json
import os
import sys
from unittest import mock


def only_loopback(event, arguments):
    if event in ("socket.getaddrinfo", "socket.gethostbyname") and arguments[0] != "127.0.0.1":
        raise SystemExit(f"looked up {arguments[0]}")


def main(pci, environments):
    sys.addaudithook(only_loopback)
    real = glob.glob
    with mock.patch("glob.glob", lambda path, **k: real(path.replace("/sys/bus/pci", pci), **k)):
        import jax  # noqa: PLC0415 (it looks for TPU chips as it loads)
    from zoo.runtime import cluster  # noqa: PLC0415

    jax.config.update("jax_enable_preemption_service", False)
    *trials, last = json.loads(environments)
    for environment in trials:
        with mock.patch.dict(os.environ, environment):
            jax.config.update("jax_cuda_visible_devices", "all")
            found = cluster.arguments(cluster.Address(), os.environ, jax.config.jax_platforms)
            jax.distributed.initialize(**found)  # returns once the other host has come
            print("result:", jax.config.values["jax_cuda_visible_devices"])
            jax.distributed.shutdown()

    # Devices start only once in a process, and must be CPUs whatever the environment claims.
    def initialize(join=jax.distributed.initialize, **found):
        join(**found)
        jax.config.update("jax_platforms", "cpu")

    os.environ.update(last)
    with mock.patch("jax.distributed.initialize", initialize), cluster.joined(cluster.Address()):
        assert jax.distributed.is_initialized()
        print(f"result: {jax.process_index()} of {jax.process_count()}")


if __name__ == "__main__":
    main(*sys.argv[1:])
