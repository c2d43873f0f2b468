"""A run that can't fit in memory gets one line, and no workdir."""

import re
import types

import jax
import pytest

from tests.zoo import runs
from zoo import config
from zoo.errors import UserError
from zoo.runs import capacity, setup
from zoo.runtime import memory


@pytest.mark.parametrize(
    ("changes", "what"),
    [
        ({"model__layers": 10**6, "model__width": 1024}, "the state of [\\d,]+ parameters"),
        ({"batch_size": 2**40}, "a batch of token ids"),
        pytest.param({"batch_size": 2**25}, "a step", marks=pytest.mark.slow),
    ],
)
def test_too_large_a_run_is_refused_with_both_sizes(changes, what, text, tmp_path, capsys):
    assert runs.train(tmp_path / "run", text, **runs.CHEAPEST | changes) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert re.search(rf"{what} needs [\d,.]+ GiB on each device, which has [\d,.]+ GiB", line)
    assert not (tmp_path / "run").exists()


def test_a_state_counts_by_its_shards_and_may_fill_the_memory(text, monkeypatch):
    def set_up(**changes):
        return setup.set_up(
            config.resolve("gpt_collage", runs.overrides(text, **runs.CHEAPEST | changes))
        )

    whole = 8 * set_up()[0].memory.parameters  # float32 weights and momentum
    monkeypatch.setattr(capacity, "per_device", lambda _: whole // 2 + 100)
    assert capacity.state_bytes(set_up(mesh__fsdp=2)[0]) == pytest.approx(whole / 2, abs=100)
    with pytest.raises(UserError, match=r"mesh\.fsdp"):
        set_up()


@pytest.mark.parametrize(("stats", "expected"), [({"bytes_limit": 80}, 80), (None, None)])
def test_an_accelerator_has_its_own_memory(stats, expected):
    device = types.SimpleNamespace(platform="gpu", memory_stats=lambda: stats)
    assert capacity.per_device(types.SimpleNamespace(local_devices=[device])) == expected


def test_cpu_devices_share_a_containers_limit(tmp_path, monkeypatch):
    (tmp_path / "none").write_text("max\n")
    (tmp_path / "some").write_text("1000\n")
    monkeypatch.setattr(memory, "_CGROUP_LIMITS", [tmp_path / n for n in ("none", "some", "no")])
    monkeypatch.setattr(memory.psutil, "swap_memory", lambda: types.SimpleNamespace(total=200))
    assert capacity.per_device(jax.sharding.Mesh(jax.devices(), "x")) == 600


def test_an_allocation_that_fails_is_one_line():
    message = r"^the run is out of memory \(it asked for 4,194,304.00 GiB more\); raise microb"
    with pytest.raises(UserError, match=message), capacity.as_user_error():
        jax.numpy.zeros((2**25, 2**25)).block_until_ready()  # past any address space
