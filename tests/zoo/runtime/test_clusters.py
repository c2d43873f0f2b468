"""Slurm and TPU pods, with made-up environments. Only this test's own servers are contacted."""

import contextlib
import functools
import http.server
import json
import os
import subprocess
import sys
import threading

import pytest

from tests.zoo.runs import ROOT
from tests.zoo.runtime.test_hosts import free_port
from zoo.errors import UserError
from zoo.runtime import cluster


def task(index, per_node, visible=None, nodes=1, **more):
    """What srun gives a task. `more` are further variables, without their `SLURM_`."""
    tasks = per_node * nodes
    slurm = {
        "JOB_ID": 7,
        "STEP_NODELIST": "127.0.0.[1-2]" if nodes > 1 else "127.0.0.1",
        "NTASKS": tasks,
        "STEP_NUM_TASKS": tasks,
        "STEP_TASKS_PER_NODE": f"{per_node}(x{nodes})" if nodes > 1 else per_node,
        "PROCID": index,
        "NODEID": index // per_node,
        "LOCALID": index % per_node,
        **more,
    }
    gpus = {"CUDA_VISIBLE_DEVICES": ",".join(map(str, range(visible)))} if visible else {}
    return {f"SLURM_{name}": str(value) for name, value in slurm.items()} | gpus


def share(environment, platforms=""):
    return cluster.arguments(cluster.Address(), environment, platforms)["local_device_ids"]


@pytest.mark.parametrize(
    ("environment", "expected"),
    [
        (task(3, 1, 8, nodes=4, GPUS_ON_NODE=8), []),
        (task(3, 1, nodes=4), []),
        (task(13, 8, 8, nodes=4, GPUS_ON_NODE=8), [5]),
        (task(13, 8, 1, nodes=4, GPUS_ON_NODE=8, GPUS_PER_TASK=1), []),
        (task(13, 8, 8, nodes=4, GPUS_ON_NODE=8, GPUS_PER_TASK=1, GPU_BIND="none"), [5]),
        (task(5, 8, 1), []),
        (task(1, 2, 4, GPUS_PER_TASK="h100:4"), []),
        (task(1, 2, 4, GPUS_ON_NODE=8, GPU_BIND="closest"), []),
        (task(1, 2, GPUS_ON_NODE=8), [4, 5, 6, 7]),
        (task(1, 2) | {"ROCR_VISIBLE_DEVICES": "2,3,4,5"}, [2, 3]),
        (task(1, 2, 8, STEP_TASKS_PER_NODE="8(x2),2,1", NODEID=2), [4, 5, 6, 7]),
        (task(1, 2), None),
    ],
)
def test_a_slurm_task_takes_its_share_of_the_gpus(environment, expected):
    assert share(environment) == expected


@pytest.mark.parametrize(
    "environment", [task(1, 3, 8), task(1, 8, 4), task(1, 4, 4, GPUS_ON_NODE=8, GPU_BIND="closest")]
)
def test_gpus_that_cant_be_shared_are_refused_with_a_remedy_that_works(environment):
    with pytest.raises(UserError, match=r"can't evenly share the \d GPUs .* JAX_LOCAL_DEVICE_IDS"):
        share(environment)
    assert share(environment | {"JAX_LOCAL_DEVICE_IDS": "1"}) is None
    assert share(environment, "cpu") is None


def on_two_hosts(folder, environments, **shared):
    """What each host reports for each of `environments(index)`, under `JAX_PLATFORMS=''`."""
    kept = {k: v for k, v in os.environ.items() if not k.startswith(("TPU_", "SLURM_", "CUDA_"))}
    (library := folder / "libtpu.so").touch()  # a real one must never load
    shared.update(JAX_PLATFORMS="", TPU_LIBRARY_PATH=str(library), no_proxy="127.0.0.1")
    ports = [free_port() for _ in environments(0)]
    with contextlib.ExitStack() as stack:
        hosts = []
        for index in range(2):
            each = [
                {"JAX_COORDINATOR_PORT": str(port), **environment}
                | {"JAX_COORDINATOR_BIND_ADDRESS": f"127.0.0.1:{port}"}
                for environment, port in zip(environments(index), ports, strict=True)
            ]
            command = [sys.executable, "-m", "tests.zoo.runtime.joining", folder, json.dumps(each)]
            host = subprocess.Popen(
                command, cwd=ROOT, env=kept | shared, stdout=subprocess.PIPE, text=True
            )
            stack.callback(stack.enter_context(host).kill)
            hosts.append(host)
        said = [host.communicate(timeout=90)[0].splitlines() for host in hosts]
    results = [[line[8:] for line in lines if line.startswith("result: ")] for lines in said]
    return list(zip(*results, strict=True))


@pytest.mark.slow
def test_jax_gives_slurms_tasks_every_gpu_once(tmp_path):
    def environments(index):
        return [
            task(index, 1, 8, nodes=2, GPUS_ON_NODE=8),
            task(index, 2, 1, GPUS_ON_NODE=2, GPUS_PER_TASK=1),
            task(index, 2, 2, GPUS_ON_NODE=2),
            task(index, 2, 4, GPUS_ON_NODE=4),
            task(index, 2, 4) | {"JAX_LOCAL_DEVICE_IDS": str(3 - index)},
            task(index, 1, nodes=2),
        ]

    assert on_two_hosts(tmp_path, environments) == [
        ("all", "all"),
        ("all", "all"),
        ("0", "1"),
        ("0,1", "2,3"),
        ("3", "2"),
        ("0 of 2", "1 of 2"),
    ]


@contextlib.contextmanager
def metadata_server(folder, attributes):
    """Serves a TPU VM's metadata on loopback, and gives the address."""
    (place := folder / "computeMetadata/v1/instance/attributes").mkdir(parents=True)
    for name, value in attributes.items():
        (place / name).write_text(value)
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=folder)
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield f"127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


@pytest.mark.slow
def test_a_pods_hosts_join_when_jax_platforms_is_empty(tmp_path):
    (chip := tmp_path / "devices/0000:00:04.0").mkdir(parents=True)
    (chip / "vendor").write_text("0x1ae0")
    (chip / "device").write_text("0x005e")  # a TPU v4
    pod = {"tpu-env": "", "worker-network-endpoints": "a:1:127.0.0.1,b:2:127.0.0.1"}
    with contextlib.ExitStack() as stack:
        servers = [
            stack.enter_context(metadata_server(tmp_path / n, {**pod, "agent-worker-number": n}))
            for n in "01"
        ]

        def environments(index):
            vm = {"GCE_METADATA_IP": servers[index]}
            gke = vm | {"TPU_SKIP_MDS_QUERY": "true"}
            one = {"TPU_WORKER_HOSTNAMES": "127.0.0.1,127.0.0.1", "TPU_WORKER_ID": str(index)}
            slices = {"TPU_WORKER_HOSTNAMES": "127.0.0.1", "TPU_WORKER_ID": "0"}
            slices.update(MEGASCALE_NUM_SLICES="2", MEGASCALE_SLICE_ID=str(index))
            return [gke | one, gke | slices, vm]

        found = on_two_hosts(tmp_path, environments, GCE_METADATA_IP=servers[0])
    assert found == [("all", "all"), ("all", "all"), ("0 of 2", "1 of 2")]
