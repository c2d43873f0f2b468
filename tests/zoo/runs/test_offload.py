"""Runs with `offload`, against the same runs without it."""

import contextlib
import types

import numpy as np
import pytest

from tests.helpers import bits, mostly_slow
from tests.zoo import runs
from zoo.errors import UserError
from zoo.runs import capacity
from zoo.runtime import memory
from zoo.runtime.chips import GIB

# tests/policies/training/test_offload.py covers the formats. These cover the ways to take a step.
CASES = {
    "cheapest": runs.CHEAPEST | {"model__remat": "full", "mesh__fsdp": 2},
    "release": runs.CHEAPEST | {"model__layers": 2, "gradient_release": True},
}


@pytest.mark.parametrize("case", mostly_slow(CASES, "cheapest"))
def test_a_resume_may_turn_it_on_and_off_and_no_bit_changes(case, text, tmp_path, capsys):
    keys = CASES[case]
    assert runs.train(tmp_path / "plain", text, **keys) == 0
    for steps, offload in ((1, "both"), (2, "none"), (4, "both")):
        capsys.readouterr()
        assert runs.train(tmp_path / "run", text, **keys, steps=steps, offload=offload) == 0
    said = capsys.readouterr().out
    assert "offload=both (was none)" in said and "offload runs here and saves nothing" in said
    assert bits(runs.final_state(tmp_path / "run")) == bits(runs.final_state(tmp_path / "plain"))


def test_a_state_too_large_for_the_host_is_refused(text, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(capacity, "per_device", lambda _: 2**40)
    monkeypatch.setattr(capacity.memory, "host_bytes", lambda: 1000)
    assert runs.train(tmp_path / "run", text, **runs.CHEAPEST, offload="optimizer") == 1
    assert "offload needs" in capsys.readouterr().err and not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("gib", "cap", "message"),
    [
        (35, "200", None),
        (39, "200", "needs 78.00 GiB on this host, which can spare 76.00 GiB"),
        (35, "32", "35.00 GiB for each GPU, and XLA_PJRT_GPU_HOST_MEMORY_LIMIT_GB allows 32.00"),
    ],
)
def test_gpus_pin_only_what_is_free_and_never_swap(gib, cap, message, monkeypatch):
    """Two processes share a host of 512 GiB. Each has one GPU and holds 5, and 70 are free."""
    free = types.SimpleNamespace(total=512 * GIB, available=70 * GIB)
    monkeypatch.setattr(memory.psutil, "virtual_memory", lambda: free)
    monkeypatch.setattr(memory, "_CGROUP_LIMITS", [])
    monkeypatch.setattr(memory, "resident_bytes", lambda: 5 * GIB)
    monkeypatch.setattr(capacity.hosts, "gather", lambda x: [x, x, ["other", 8, 0]])
    monkeypatch.setattr(capacity.hosts, "together", contextlib.nullcontext)
    monkeypatch.setenv("XLA_PJRT_GPU_HOST_MEMORY_LIMIT_GB", cap)
    devices = [types.SimpleNamespace(platform="gpu", memory_stats=dict)]
    mesh = types.SimpleNamespace(local_devices=devices, devices=np.array(devices))
    with pytest.raises(UserError, match=message) if message else contextlib.nullcontext():
        capacity.check_step(capacity.Need(1, (gib - 1) * GIB, GIB), mesh)


@pytest.mark.parametrize("temporaries", [5, 0])
def test_a_compilers_peak_is_split_between_the_device_and_the_host(temporaries):
    sizes = {"argument": 10, "output": 10, "alias": 10, "temp": temporaries}
    sizes |= {"host_argument": 20, "host_temp": 0}
    fields = {f"{name}_size_in_bytes": size for name, size in sizes.items()}
    need = capacity.Need.from_analysis(types.SimpleNamespace(peak_memory_in_bytes=35, **fields))
    assert need == (15, 20, 0)
    need.check_offloaded("optimizer")
    with pytest.raises(UserError, match="offload=both has no effect"):
        need.check_offloaded("both")
