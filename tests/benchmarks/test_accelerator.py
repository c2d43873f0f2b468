"""`python -m benchmarks.accelerator` at toy size, and what it does when a row goes wrong."""

import contextlib
import functools
import json
import os
import pathlib
import signal
import subprocess
import sys
import time
import types

import pytest

from benchmarks.accelerator import command, parts, runner
from benchmarks.accelerator.parts import Part, Row
from benchmarks.accelerator.results import Outcome, Results, Status
from benchmarks.accelerator.worker import Worker
from zoo import config

ROOT = pathlib.Path(__file__).parents[2]
# What the project needs, or may find, and JAX, Flax and Optax don't bring.
ABSENT = """grain ml_collections tensorflow_datasets tensorboardX google_crc32c safetensors
tokenizers huggingface_hub matplotlib gcsfs torch transformers""".split()
SETTING = {"device": "none", "toy": True, "versions": {}}


@pytest.mark.slow
def test_the_toy_run_needs_only_jax_flax_and_optax(tmp_path):
    for name in ABSENT:  # on the path, so that the workers lack them too
        (tmp_path / f"{name}.py").write_text(f"raise ModuleNotFoundError({name!r})")
    path = os.pathsep.join(filter(None, [str(tmp_path), os.environ.get("PYTHONPATH")]))
    done = subprocess.run(
        [sys.executable, "-m", "benchmarks.accelerator", "--toy", f"--output={tmp_path}/out"],
        cwd=ROOT,
        env={**os.environ, "PYTHONPATH": path},
        capture_output=True,
        text=True,
        check=False,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    found = json.loads((tmp_path / "out/results.json").read_text())["parts"]
    table = (tmp_path / "out/results.md").read_text()
    assert list(found) == list(command.PARTS)
    for name, rows in found.items():
        assert rows and command.PARTS[name].title in table
        for label, row in rows.items():
            assert row["status"] == ("unsupported" if "PyTorch" in label else "ok")
            assert f"| {label} | {row['status']} |" in table
            assert f"{label}: {row['status']}" in done.stdout

    assert found["kernel"]["collage_6byte"]["figures"]["kernel taken"]
    assert 0 < found["attention"]["causal"]["figures"]["key gradient error"] < 0.01
    fp8 = found["fp8"]["terms of mean 0"]["figures"]
    assert fp8["accumulation error"] < 1e-5 < 0.03 < fp8["quantization error"] < 0.1
    assert fp8["total error"] == pytest.approx(fp8["quantization error"], rel=1e-3)
    int8, e4m3, e2m1 = (row["figures"]["result error"] for row in found["matmuls"].values())
    assert 0 < int8 < e4m3 / 2 < e2m1 / 4
    (experts,) = (row["figures"] for row in found["experts"].values())
    assert 0 < experts["weights' gradient error"] < 0.02 and experts["time over dense"] > 0
    for kernel in ("pallas", "xla"):
        assert None not in found["update"][f"collage_6byte, {kernel}"]["figures"].values()
    _, stock, ours = (row["figures"] for row in found["step"].values())
    assert ours["speed over stock"] == pytest.approx(ours["tokens/s"] / stock["tokens/s"])
    (adapted,) = (row["figures"] for row in found["options"].values())
    long = found["long_context"]["64 tokens"]["figures"]
    assert all(row["last loss"] <= row["first loss"] for row in (stock, ours, adapted, long))
    assert long["peak GiB, compiler"] > 0
    assert found["generation"]["batch of 1"]["figures"]["tokens/s"] > 0


def test_the_model_is_the_zoos_1b3():
    run = config.resolve("gpt_1b3", {"model.tied_head": "true"})
    assert run.model.completed(0, run.seq_len) == parts.FULL.model


def passes(earlier):
    return {"pid": os.getpid(), "earlier": list(earlier)}


def disagrees(_):
    return {"passed": False, "error": float("nan")}


def raises(_):
    raise ValueError("no | such\nkernel")


def overflows(_):
    raise RuntimeError("RESOURCE_EXHAUSTED: Ran out of memory in memory space hbm")


def dies(_):
    os.kill(os.getpid(), signal.SIGKILL)


def hangs(_):
    time.sleep(600)


def part_of(*measures, share=1.0, **options):
    rows = [Row(f"{i} {measure.__name__}", measure) for i, measure in enumerate(measures)]
    return Part("A part", lambda _: rows, share, **options)


def run(folder, seconds, **chosen):
    results = Results(SETTING, chosen)
    with contextlib.closing(Worker()) as worker:
        runner.run(worker, results, parts.FULL, folder, time.monotonic() + seconds)
    found = json.loads((folder / "results.json").read_text(), parse_constant=pytest.fail)["parts"]
    return results.verdict()[0], {name: list(rows.values()) for name, rows in found.items()}


@pytest.mark.slow
def test_a_failing_part_doesnt_stop_the_rest(tmp_path):
    first = part_of(disagrees, raises, overflows, dies, is_check=True)
    status, found = run(tmp_path, 600, first=first, last=part_of(passes, passes, isolated=True))
    assert status == 1
    assert [r["status"] for r in found["first"]] == ["FAILED", "ERROR", "out of memory", "ERROR"]
    assert "in raises" in found["first"][1]["traceback"]
    assert (
        "| 1 raises | ERROR |  | ValueError: no / such |" in (tmp_path / "results.md").read_text()
    )
    one, two = (row["figures"] for row in found["last"])
    assert one["pid"] != two["pid"] and two["earlier"] == ["0 passes"]


class HangingWorker:
    """Runs rows in this process, on a clock that only a row that hangs moves."""

    def __init__(self):
        self.now, self.calls = 0.0, []

    def call(self, fn, seconds):
        self.calls.append((fn.func, seconds))
        if fn.func is not hangs:
            return Outcome(Status.OK, fn())
        self.now += seconds
        return Outcome(Status.NO_TIME, {})


def test_every_parts_leading_rows_run_first_and_the_rest_share_the_time(tmp_path, monkeypatch):
    worker = HangingWorker()
    monkeypatch.setattr(runner, "time", types.SimpleNamespace(monotonic=lambda: worker.now))
    chosen = {"slow": part_of(hangs, hangs, passes, is_check=True), "last": part_of(passes, passes)}
    runner.run(worker, results := Results(SETTING, chosen), parts.FULL, tmp_path, deadline=500)
    # The later rows halve the 380 seconds that are left, and one that has begun gets 30 more.
    assert worker.calls == [(hangs, 120), (passes, 120), (hangs, 190 + 30), (passes, 160)]
    assert results.outcomes["slow"]["2 passes"].status == Status.NO_TIME
    assert results.verdict()[0] == 3


def test_a_row_that_hangs_is_stopped():
    with contextlib.closing(Worker()) as worker:
        assert worker.call(functools.partial(time.sleep, 600), 0.1).status == Status.NO_TIME


@pytest.mark.parametrize("status", [Status.NO_MEMORY, Status.NO_TIME, Status.UNSUPPORTED])
def test_a_timing_that_is_left_out_is_no_failure(status):
    results = Results(SETTING, {"step": part_of()}, {"step": {"fp32": Outcome(status, {})}})
    assert results.verdict()[0] == 0


def test_a_cpu_is_refused_the_full_size(tmp_path, capsys):
    with pytest.raises(SystemExit, match="2"):
        command.main([f"--output={tmp_path}"])
    assert "pass --toy" in capsys.readouterr().err
